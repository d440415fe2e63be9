"""Boosted stumps as a scikit-learn estimator."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import train_test_split
from sklearn.utils import (
    Tags,
    check_array,
    check_consistent_length,
    check_random_state,
    check_scalar,
)
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ..files import write_atomically
from ..paths import parse_local_path
from .algorithms import ALGORITHMS
from .bins import MAX_BINS
from .rounds import Hyperparameters, Stumps, fit_stumps

FORMAT_VERSION = 1

type FloatArray = NDArray[np.floating]

_AUTO_CANDIDATE_COUNT = 256
_DTYPES = [np.float64, np.float32]
_COMPARISONS_PER_CHUNK = 2**22


class StumpBoostClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """AdaBoost with decision stumps, fitted on JAX's default device.

    >>> x = np.arange(12.0).reshape(6, 2)
    >>> StumpBoostClassifier(20, random_state=0).fit(x, list("aabbcc")).predict(x[::2]).tolist()
    ['a', 'b', 'c']

    Args:
      n_estimators: the number of boosting rounds, each of which adds one stump.
      algorithm: AdaBoost.MH (Schapire and Singer, 1999) with "real" or "discrete" votes, or
        "samme" (Zhu et al., 2009), whose stumps predict one class in each leaf.
      learning_rate: the shrinkage factor of each stump's votes, in (0, 1].
      max_features: the number of features sampled per round. A float is a fraction of the
        features, and None selects all.
      max_thresholds: the number of evenly spaced thresholds sampled per feature and round. None
        selects all. "auto" is 256 divided by the number of features, and at least 1.
      max_bins: the number of quantile bins per feature, at most 256. Thresholds lie between bins.
      n_iter_no_change: enables early stopping when the validation accuracy has not improved for
        this many rounds. The rounds after the best one are discarded. None disables it.
      validation_fraction: the fraction of the samples that is held out for early stopping.
      random_state: the seed of the validation split and of the feature and threshold sampling.

    Attributes:
      classes_: the class labels, or the column indices of a multilabel indicator matrix.
      stumps_: each round's `features`, `thresholds` and `leaves`, the last in log odds.
      n_estimators_: the number of stumps after early stopping.
      feature_importances_: each feature's fraction of the total vote magnitude. It is zero for a
        feature that no stump selected.
    """

    def __init__(
        self,
        n_estimators: int = 2000,
        *,
        algorithm: str = "real",
        learning_rate: float = 0.2,
        max_features: int | float | None = 32,
        max_thresholds: int | Literal["auto"] | None = "auto",
        max_bins: int = 64,
        n_iter_no_change: int | None = None,
        validation_fraction: float = 0.1,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.algorithm = algorithm
        self.learning_rate = learning_rate
        self.max_features = max_features
        self.max_thresholds = max_thresholds
        self.max_bins = max_bins
        self.n_iter_no_change = n_iter_no_change
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits the stumps.

        Args:
          X: the features [N, F].
          y: the class labels [N], or a multilabel indicator matrix [N, K] of 0 and 1.
          sample_weight: non-negative weights [N]. By default, all samples have equal weight.

        Returns:
          This estimator.
        """
        x, y = validate_data(self, X, y, dtype=_DTYPES, multi_output=True)
        hyperparameters = self._resolve_hyperparameters()
        weights = _validate_sample_weight(sample_weight, x)
        if not weights.all():
            x, y, weights = (array[weights > 0] for array in (x, np.asarray(y), weights))
        labels = self._encode_labels(y)
        if self.algorithm == "samme" and self.multilabel_:
            raise ValueError(
                "algorithm must be 'real' or 'discrete' for multilabel y, got 'samme'."
            )
        if self.algorithm == "samme" and labels.shape[1] == 1:
            # The two algorithms are equivalent for binary classification.
            hyperparameters = hyperparameters._replace(algorithm="discrete")

        seed = check_random_state(self.random_state).randint(2**31 - 1)
        if self.n_iter_no_change is not None:
            x, validation_x, labels, validation_labels, weights, validation_weights = (
                train_test_split(
                    x,
                    labels,
                    weights,
                    test_size=self.validation_fraction,
                    random_state=seed,
                    stratify=None if self.multilabel_ else self._select_label_indices(labels),
                )
            )
        rng = np.random.default_rng(seed)
        chunks = fit_stumps(x, labels, weights, int(self.n_estimators), hyperparameters, rng)
        if self.n_iter_no_change is None:
            self.stumps_ = _concatenate_stumps(chunks)
        else:
            self.stumps_ = self._apply_early_stopping(
                chunks, validation_x, validation_labels, validation_weights
            )
        return self

    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Returns log odds [N, K], or those of the second class [N] in binary classification."""
        x = self._validate_features(X)
        chunk_count = math.ceil(len(x) * self.n_estimators_ / _COMPARISONS_PER_CHUNK)
        scores = [self.stumps_.compute_scores(chunk) for chunk in np.array_split(x, chunk_count)]
        return _squeeze_binary_scores(np.concatenate(scores))

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Returns probabilities [N, K]. They are overconfident: calibrate them if values matter."""
        return self._compute_probabilities(self.decision_function(X))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Returns class labels [N], or a multilabel indicator matrix [N, K]."""
        return self._predict_labels(self.decision_function(X))

    def staged_decision_function(self, X: ArrayLike) -> Iterator[FloatArray]:
        """Yields the result of `decision_function` after each round."""
        x = self._validate_features(X)
        return map(_squeeze_binary_scores, itertools.accumulate(self.stumps_.iterate_outputs(x)))

    def staged_predict_proba(self, X: ArrayLike) -> Iterator[FloatArray]:
        """Yields the result of `predict_proba` after each round."""
        return map(self._compute_probabilities, self.staged_decision_function(X))

    def staged_predict(self, X: ArrayLike) -> Iterator[NDArray[Any]]:
        """Yields the result of `predict` after each round."""
        return map(self._predict_labels, self.staged_decision_function(X))

    @property
    def n_estimators_(self) -> int:
        return len(self.stumps_.features)

    @property
    def feature_importances_(self) -> FloatArray:
        check_is_fitted(self)
        features, thresholds, leaves = self.stumps_
        magnitudes = abs(leaves[:, 1] - leaves[:, 0]).sum(1) * np.isfinite(thresholds)
        importances = np.bincount(features, magnitudes, self.n_features_in_)
        return np.asarray(importances / (magnitudes.sum() or 1))

    def save(self, path: str | Path) -> None:
        """Writes the safetensors file `path`. A non-integer `random_state` is saved as None."""
        check_is_fitted(self)
        parameters = self.get_params()
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        header = {
            "format_version": FORMAT_VERSION,
            "parameters": parameters,
            "classes": self.classes_.tolist(),
            "classes_dtype": self.classes_.dtype.str,
            "multilabel": self.multilabel_,
            "features": self.n_features_in_,
            "feature_names": list(getattr(self, "feature_names_in_", [])),
        }
        metadata = {"stump_boost": json.dumps(header, default=np.generic.item)}
        content = safetensors.numpy.save(self.stumps_._asdict(), metadata)
        write_atomically(parse_local_path(path, "path"), content)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Returns the estimator that `save` wrote to `path`. No code in the file is executed."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = json.loads((file.metadata() or {})["stump_boost"])
                stumps = Stumps(*map(file.get_tensor, Stumps._fields))
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is not a saved {cls.__name__}: {error}") from None
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"The format_version of {path} must be {FORMAT_VERSION}, "
                f"got {header['format_version']}. Upgrade acnn-jax."
            )
        model = cls(**header["parameters"])
        model.stumps_, model.multilabel_ = stumps, header["multilabel"]
        model.classes_ = np.array(header["classes"], header["classes_dtype"])
        model.n_features_in_ = header["features"]
        if header["feature_names"]:
            model.feature_names_in_ = np.array(header["feature_names"], object)
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.algorithm != "samme"
        return tags

    def _resolve_hyperparameters(self) -> Hyperparameters:
        """Validates the hyperparameters, and converts fractions and "auto" to counts."""
        if self.algorithm not in ALGORITHMS:
            raise ValueError(
                f"algorithm must be one of {list(ALGORITHMS)}, got {self.algorithm!r}."
            )
        check_scalar(self.n_estimators, "n_estimators", Integral, min_val=1)
        check_scalar(self.max_bins, "max_bins", Integral, min_val=2, max_val=MAX_BINS)
        max_features = self.max_features
        if isinstance(max_features, float):
            fraction = _validate_fraction(max_features, "max_features")
            max_features = math.ceil(fraction * self.n_features_in_)
        auto_thresholds = max(_AUTO_CANDIDATE_COUNT // self.n_features_in_, 1)
        max_thresholds = auto_thresholds if self.max_thresholds == "auto" else self.max_thresholds
        optional_counts = {
            "max_thresholds": max_thresholds,
            "n_iter_no_change": self.n_iter_no_change,
            "max_features": max_features,
        }
        for name, value in optional_counts.items():
            if value is not None:
                check_scalar(value, name, Integral, min_val=1)
        return Hyperparameters(
            algorithm=self.algorithm,
            learning_rate=_validate_fraction(self.learning_rate, "learning_rate"),
            max_bins=int(self.max_bins),
            max_features=max_features,
            max_thresholds=max_thresholds,
        )

    def _encode_labels(self, y: Any) -> NDArray[np.bool_]:
        """Sets `classes_` and returns indicators [N, K], or the second class's [N, 1] if K is 2."""
        check_classification_targets(y)
        self.multilabel_ = type_of_target(y) == "multilabel-indicator"
        if self.multilabel_:
            self.classes_ = np.arange(y.shape[1])
            return np.asarray(check_array(y) > 0)
        self.classes_, indices = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        class_count = len(self.classes_)
        if class_count < 2:
            raise ValueError(
                f"y must have at least 2 classes, got only one class: {self.classes_[0]}."
            )
        first_class = 1 if class_count == 2 else 0
        return np.asarray(indices[:, None] == np.arange(first_class, class_count))

    def _apply_early_stopping(
        self,
        chunks: Iterable[Stumps],
        x: FloatArray,
        labels: NDArray[np.bool_],
        weights: FloatArray,
    ) -> Stumps:
        """Returns the stumps up to the round with the best accuracy on the given validation set."""
        fitted_chunks, accuracies = [], []
        scores, ground_truth = np.zeros(labels.shape), self._select_label_indices(labels)
        for chunk in chunks:
            fitted_chunks.append(chunk)
            for output in chunk.iterate_outputs(x):
                scores += output
                is_correct = self._select_label_indices(scores) == ground_truth
                accuracies.append(np.sum(weights @ is_correct))
                best_round_count = int(np.argmax(accuracies)) + 1
                if len(accuracies) - best_round_count == self.n_iter_no_change:
                    return _concatenate_stumps(fitted_chunks, best_round_count)
        return _concatenate_stumps(fitted_chunks, best_round_count)

    def _validate_features(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, dtype=_DTYPES, reset=False))

    def _select_label_indices(self, scores: NDArray[np.floating | np.bool_]) -> NDArray[np.intp]:
        if self.multilabel_ or scores.shape[1] == 1:
            return _squeeze_binary_scores(scores > 0).astype(np.intp)
        return np.asarray(scores.argmax(1))

    def _compute_probabilities(self, scores: FloatArray) -> FloatArray:
        if scores.ndim == 1:
            scores = np.stack([np.zeros_like(scores), scores], 1)
        return np.asarray(special.expit(scores) if self.multilabel_ else special.softmax(scores, 1))

    def _predict_labels(self, scores: FloatArray) -> NDArray[Any]:
        if self.multilabel_:
            return self._select_label_indices(scores)
        return np.asarray(self.classes_[self._compute_probabilities(scores).argmax(1)])


def _squeeze_binary_scores[T: np.generic](scores: NDArray[T]) -> NDArray[T]:
    return scores[:, 0] if scores.shape[1] == 1 else scores


def _concatenate_stumps(chunks: Iterable[Stumps], round_count: int | None = None) -> Stumps:
    return Stumps(*(np.concatenate(arrays)[:round_count] for arrays in zip(*chunks, strict=True)))


def _validate_fraction(value: float, name: str) -> float:
    if not isinstance(value, Real) or not 0 < value <= 1:
        raise ValueError(f"{name} must be in (0, 1], got {value!r}.")
    return float(value)


def _validate_sample_weight(sample_weight: ArrayLike | None, x: FloatArray) -> FloatArray:
    if sample_weight is None:
        return np.ones(len(x))
    weights: FloatArray = column_or_1d(
        check_array(
            sample_weight,
            dtype=np.float64,
            ensure_2d=False,
            ensure_non_negative=True,
            input_name="sample_weight",
        )
    )
    check_consistent_length(x, weights)
    if not weights.any():
        raise ValueError("sample_weight must have a nonzero element, got all zeros.")
    return weights
