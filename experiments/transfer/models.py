"""Classifiers of backbone features, fitted by scikit-learn estimators and applied as Flax modules.

Each returns scores [B, classes]. A positive score predicts that the class is present.
"""

from typing import cast

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike
from ml_collections import ConfigDict
from numpy.typing import NDArray
from sklearn.model_selection import KFold
from sklearn.svm import LinearSVC

from acnn_jax.boosting import StumpBoostClassifier
from acnn_jax.boosting.rounds import Stumps
from acnn_jax.data.sources import Dataset
from acnn_jax.errors import UsageError
from acnn_jax.variables import Variables

from .dataset import PRESENT
from .features import FeatureSource, TransferFacts
from .metrics import compute_objective

_SVM_COSTS = (0.1, 1.0, 10.0)
_FOLD_COUNT = 3


class BoostedStumps(nn.Module):
    def __call__(self, features: Array, side: Array, train: bool = False) -> Array:
        scores: Array = Stumps(**self.variables["params"]).compute_scores(features)
        return scores

    @nn.nowrap
    def fit(self, config: ConfigDict, data: Dataset[TransferFacts]) -> Variables:
        options = {key: value for key, value in config.model.items() if key != "classifier"}
        options |= {key: options[key] or None for key in ("max_features", "max_thresholds")}
        booster = StumpBoostClassifier(config.steps, random_state=config.seed, **options)
        features, labels = _get_training_arrays(data)
        is_present = labels == PRESENT
        try:
            booster.fit(features, is_present if data.facts["multilabel"] else is_present.argmax(1))
        except ValueError as error:
            raise UsageError(f"Boosting failed with this config.model: {error}") from None
        feature_indices, thresholds, leaves = booster.stumps_
        if leaves.shape[-1] < labels.shape[1]:  # A binary classifier scores only the second class.
            leaves = np.concatenate([-leaves, leaves], -1)
        return {"params": Stumps(feature_indices, thresholds, leaves.astype(np.float32))._asdict()}


class LinearSVM(nn.Module):
    """One-versus-rest linear SVMs, on features that are L2-normalized within each layer."""

    layer_widths: tuple[int, ...]

    def __call__(self, features: Array, side: Array, train: bool = False) -> Array:
        params = self.variables["params"]
        normalized = self._normalize_layers(features)
        return jnp.asarray(normalized @ params["kernel"] + params["bias"][None])

    @nn.nowrap
    def fit(self, config: ConfigDict, data: Dataset[TransferFacts]) -> Variables:
        """Selects the cost C by cross-validation on the training split, and fits on all of it."""
        features, labels = _get_training_arrays(data)
        basis, coordinates = _project_to_row_space(np.asarray(self._normalize_layers(features)))
        folds = KFold(min(_FOLD_COUNT, len(labels)), shuffle=True, random_state=0)

        def cross_validate(cost: float) -> float:
            scores = np.empty(labels.shape)
            for train_rows, validation_rows in folds.split(coordinates):
                kernel, bias = _fit_svms(coordinates[train_rows], labels[train_rows], cost)
                scores[validation_rows] = coordinates[validation_rows] @ kernel + bias
            return compute_objective(scores, labels, data.facts["multilabel"])

        kernel, bias = _fit_svms(coordinates, labels, max(_SVM_COSTS, key=cross_validate))
        if basis is not None:
            kernel = basis @ kernel
        return {"params": {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}}

    @nn.nowrap
    def _normalize_layers(self, features: ArrayLike) -> Array:
        layers = jnp.split(features, np.cumsum(self.layer_widths[:-1]), 1)
        norms = [jnp.linalg.norm(layer, axis=1, keepdims=True) + 1e-12 for layer in layers]
        return jnp.concatenate([layer / norm for layer, norm in zip(layers, norms, strict=True)], 1)


def _get_training_arrays(
    data: Dataset[TransferFacts],
) -> tuple[NDArray[np.float32], NDArray[np.int8]]:
    source = cast(FeatureSource, data.train)
    return source.features, source.split.labels


def _project_to_row_space(
    features: NDArray[np.floating],
) -> tuple[NDArray[np.floating] | None, NDArray[np.float64]]:
    """Returns an orthonormal basis of the samples' span, and their coordinates in it.

    An SVM's weights lie in that span. With at least as many samples as features, the projection
    saves nothing: the basis is None, and the coordinates are the features.
    """
    if len(features) >= features.shape[1]:
        return None, features.astype(np.float64)
    basis, coordinates = np.linalg.qr(features.T)
    return basis, np.ascontiguousarray(coordinates.T, np.float64)


def _fit_svms(
    features: NDArray[np.float64], labels: NDArray[np.int8], cost: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns `(kernel, bias)`. A class whose label is constant gets a constant score."""
    class_count = labels.shape[1]
    kernel, bias = np.zeros((features.shape[1], class_count)), np.full(class_count, -1.0)
    for class_index, is_present in enumerate((labels == PRESENT).T):
        if is_present.all():
            bias[class_index] = 1
        elif is_present.any():
            svm = LinearSVC(C=cost, dual=True, tol=0.01, random_state=0).fit(features, is_present)
            kernel[:, class_index], bias[class_index] = svm.coef_[0], svm.intercept_[0]
    return kernel, bias
