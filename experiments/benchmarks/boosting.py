"""Boosted stumps against XGBoost's, on a dataset's VGG16 features or on synthetic features."""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.datasets import make_classification

from acnn_jax.backbones import FeatureExtractor
from acnn_jax.boosting import StumpBoostClassifier
from acnn_jax.errors import UsageError

from ..transfer.readers import read_dataset
from .timing import Timings

_XGBOOST_ROUNDS = 100  # Each round fits one stump per class.
_ROUND_COUNT_STEP = 50  # The resolution of the search for the rounds that match XGBoost's accuracy.


class _Split(NamedTuple):
    x: NDArray[np.floating]
    y: NDArray[np.integer]


def time_fits(source: str) -> tuple[str, Timings, dict[str, float]]:
    """Returns the dataset's name, and each classifier's fit times and test accuracy in percent."""
    data_name, train, test = _load_image_features(source) if source else _create_synthetic_data()
    timings: Timings = {}
    accuracies = {}

    def fit_and_time(label: str, create_classifier: Callable[[], BaseEstimator]) -> BaseEstimator:
        jax.clear_caches()
        timings[label] = {}
        for fit_name in ("first fit", "second fit"):
            classifier, start_time = create_classifier(), time.perf_counter()
            classifier.fit(train.x, train.y)
            timings[label][fit_name] = 1000 * (time.perf_counter() - start_time)
        accuracies[label] = 100 * float(classifier.score(test.x, test.y))
        return classifier

    create_stumps = functools.partial(StumpBoostClassifier, random_state=0)
    default_label = f"ours, the default {create_stumps().n_estimators:,} rounds"
    default_classifier = fit_and_time(default_label, create_stumps)
    if importlib.util.find_spec("xgboost"):
        xgboost, label = importlib.import_module("xgboost"), f"XGBoost, {_XGBOOST_ROUNDS} rounds"
        create_xgboost = functools.partial(
            xgboost.XGBClassifier, n_estimators=_XGBOOST_ROUNDS, max_depth=1, max_bin=16
        )
        fit_and_time(label, create_xgboost)
        staged_accuracies = [
            100 * np.mean(labels == test.y) for labels in default_classifier.staged_predict(test.x)
        ]
        for round_count in range(_ROUND_COUNT_STEP, len(staged_accuracies), _ROUND_COUNT_STEP):
            if staged_accuracies[round_count - 1] >= accuracies[label]:
                create_matched = functools.partial(create_stumps, n_estimators=round_count)
                fit_and_time(f"ours, {round_count} rounds", create_matched)
                break
    return data_name, timings, accuracies


def _load_image_features(source: str) -> tuple[str, _Split, _Split]:
    data, extractor = read_dataset(source, "", seed=0), FeatureExtractor()
    if data.multilabel:
        raise UsageError(f"--data must have one class per image, but {source} is multi-label.")
    train, test = (
        _Split(extractor.extract(split.images), split.labels.argmax(1))
        for split in (data.train, data.test)
    )
    return f"VGG16's features of {data.name}", train, test


def _create_synthetic_data() -> tuple[str, _Split, _Split]:
    x, y = make_classification(
        n_samples=1500,
        n_features=9192,
        n_informative=20,
        n_redundant=1000,
        n_classes=15,
        n_clusters_per_class=1,
        class_sep=2,
        random_state=0,
    )
    train, test = (_Split(x[offset::2].astype(np.float32), y[offset::2]) for offset in range(2))
    return "synthetic features", train, test
