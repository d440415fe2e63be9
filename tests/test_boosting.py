import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import datasets
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from acnn_jax import StumpBoostClassifier
from acnn_jax.boosting import rounds
from acnn_jax.boosting.bins import compute_quantile_bins

EXHAUSTIVE_SEARCH = {"max_features": None, "max_thresholds": None, "max_bins": 256}
ALGORITHMS = ["real", "discrete", "samme"]


def make_blobs(class_count=3, sample_count=60, feature_count=5, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(sample_count) % class_count
    centers = rng.normal(size=(class_count, feature_count))
    return centers[y] + rng.normal(size=(sample_count, feature_count)), y


def fit_reference_stumps(x, indicators, prior, algorithm, learning_rate, round_count):
    """Yields stumps in half log odds, by exhaustive search and the papers' weight updates."""
    sample_count, class_count = indicators.shape
    signs, epsilon, prior = np.where(indicators, 1, -1), 1 / indicators.size, prior / prior.sum()
    if algorithm == "samme":
        initial_scores, weights = 0, prior[:, None] * indicators
    else:
        pseudocount = 0.5 / sample_count
        odds = (prior @ indicators + pseudocount) / (prior @ ~indicators + pseudocount)
        initial_scores = np.log(odds) / 2
        weights = prior[:, None] * np.exp(-signs * initial_scores)

    def evaluate_real(is_above):
        positive, negative = (
            np.array([(weights * mask)[leaf].sum(0) for leaf in (~is_above, is_above)]) + epsilon
            for mask in (indicators, ~indicators)
        )
        return np.sqrt(positive * negative).sum(), np.log(positive / negative) / 2

    def evaluate_discrete(is_above):
        votes = np.sign((weights * signs)[is_above].sum(0) - (weights * signs)[~is_above].sum(0))
        error = weights[np.where(is_above[:, None], votes, -votes) != signs].sum()
        alpha = np.log((1 - error + epsilon) / (error + epsilon))
        return error, np.outer([-1, 1], votes) * alpha / 2

    def evaluate_samme(is_above):
        predicted = np.array([weights[leaf].sum(0).argmax() for leaf in (~is_above, is_above)])
        error = weights[predicted[is_above.astype(int)] != indicators.argmax(1)].sum()
        alpha = np.log((1 - error + epsilon) / (error + epsilon)) + np.log(class_count - 1)
        return error, np.eye(class_count)[predicted] * alpha / 2

    evaluators = {"real": evaluate_real, "discrete": evaluate_discrete, "samme": evaluate_samme}
    evaluate_split = evaluators[algorithm]
    candidates = [
        (feature, (low + high) / 2)
        for feature, column in enumerate(x.T)
        for low, high in itertools.pairwise(np.unique(column))
    ]
    for round_index in range(round_count):
        weights /= weights.sum()
        feature, threshold = min(
            candidates, key=lambda split: evaluate_split(x[:, split[0]] > split[1])[0]
        )
        is_above = x[:, feature] > threshold
        leaves = learning_rate * evaluate_split(is_above)[1]
        weights *= np.exp(
            -signs * leaves[is_above.astype(int)] * (2 if algorithm == "samme" else 1)
        )
        yield feature, threshold, (leaves + initial_scores if round_index == 0 else leaves)


@pytest.mark.parametrize(
    ("algorithm", "labels"),
    [*itertools.product(["real", "discrete"], [2, 4, "multilabel"]), ("samme", 4)],
)
def test_exhaustive_search_matches_reference_stumps(algorithm, labels, monkeypatch):
    monkeypatch.setattr(rounds, "_ROUNDS_PER_DISPATCH", 5)
    monkeypatch.setattr(rounds, "_COMPARISONS_PER_CHUNK", 8000)  # Forces uneven feature chunks.
    x, y = make_blobs(2 if labels == 2 else 4)
    indicators, rng = y[:, None] == np.unique(y), np.random.default_rng(1)
    if labels == "multilabel":
        y = indicators = indicators | (rng.random(indicators.shape) < 0.2)
    prior = rng.uniform(0.5, 2, len(x))
    model = StumpBoostClassifier(12, algorithm=algorithm, learning_rate=0.7, **EXHAUSTIVE_SEARCH)
    actual = model.fit(x, y, prior).stumps_
    if labels == 2:  # Binary classification scores only the second class.
        indicators = indicators[:, 1:]
    expected = fit_reference_stumps(
        x, indicators, prior, algorithm, learning_rate=0.7, round_count=12
    )
    features, thresholds, leaves = map(np.array, zip(*expected, strict=True))
    np.testing.assert_array_equal(actual.features, features)
    np.testing.assert_allclose(actual.thresholds, thresholds)
    np.testing.assert_allclose(actual.leaves, 2 * leaves, atol=1e-4)


@settings(max_examples=60)
@given(
    arrays(
        np.float32, (23, 3), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
    ),
    arrays(np.int64, 23, elements=st.integers(1, 4)),
    st.integers(2, 30),
)
def test_bins_match_thresholds_and_weights_match_repetition(x, weights, max_bins):
    bins, thresholds = compute_quantile_bins(x, weights.astype(float), max_bins)
    np.testing.assert_array_equal(bins, (x.T[..., None] > thresholds[:, None]).sum(-1))
    for column, column_bins in zip(x.T, bins, strict=True):
        if len(np.unique(column)) <= max_bins:
            assert len(np.unique(column_bins)) == len(np.unique(column))
    repeated = compute_quantile_bins(x.repeat(weights, 0), np.ones(weights.sum()), max_bins)
    np.testing.assert_array_equal(repeated.thresholds, thresholds)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", ["real", *(pytest.param(name, marks=pytest.mark.slow) for name in ALGORITHMS[1:])]
)
def test_estimator_passes_scikit_learn_checks(algorithm):
    results = check_estimator(StumpBoostClassifier(30, algorithm=algorithm), on_fail=None)
    assert len(results) > 50
    failures = [result for result in results if result["status"] == "failed"]
    assert [(failure["check_name"], failure["exception"]) for failure in failures] == []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_long_fit_on_separable_classes_stays_finite_and_has_no_training_error(algorithm):
    y = np.arange(120) % 40
    x = np.c_[np.ones(120), np.eye(40)[y]]
    model = StumpBoostClassifier(3000, algorithm=algorithm, learning_rate=1, random_state=0)
    probabilities = model.fit(x, y).predict_proba(x)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(model.predict(x), probabilities.argmax(1))
    assert model.score(x, y) == 1
    assert model.feature_importances_[0] == 0


def test_constant_features_predict_majority_class():
    model = StumpBoostClassifier(5).fit(np.ones((5, 2)), [1, 2, 2, 2, 3])
    assert model.predict([[0, 9]]) == [2]
    assert not model.feature_importances_.any()


def test_staged_predictions_match_shorter_fit():
    x, y = make_blobs()
    long_model, short_model = (
        StumpBoostClassifier(round_count, max_features=0.4, random_state=3).fit(x, y)
        for round_count in (70, 55)
    )
    np.testing.assert_allclose(
        list(long_model.staged_predict_proba(x))[54], short_model.predict_proba(x)
    )
    np.testing.assert_array_equal(list(long_model.staged_predict(x))[-1], long_model.predict(x))


def test_early_stopping_keeps_rounds_up_to_first_with_no_error():
    y = np.arange(90) % 3
    x = np.eye(3)[y]
    model = StumpBoostClassifier(10**9, n_iter_no_change=60, random_state=0).fit(x, y)
    is_correct = [(labels == y).all() for labels in model.staged_predict(x)]
    assert is_correct.index(True) + 1 == model.n_estimators_ == 2


def test_pipeline_selects_informative_features():
    x = np.random.default_rng(0).normal(size=(300, 40))
    y = x[:, 3] + x[:, 17] > 0
    selector = SelectFromModel(StumpBoostClassifier(50, random_state=0), max_features=2)
    assert make_pipeline(selector, LogisticRegression()).fit(x, y).score(x, y) > 0.97
    assert selector.get_support(indices=True).tolist() == [3, 17]


@pytest.mark.parametrize("label_dtype", [str, object, float])
def test_save_and_load_preserve_model(tmp_path, label_dtype):
    x, y = make_blobs()
    x, y = pd.DataFrame(x, columns=list("abcdé")), y.astype(str).astype(label_dtype)
    model = StumpBoostClassifier(np.int64(9), random_state=4).fit(x, y)
    model.save(tmp_path / "model")
    loaded = StumpBoostClassifier.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(x[list("édcba")])
    (tmp_path / "model").write_bytes(b"\x80\x04N.")
    with pytest.raises(ValueError, match="not a saved StumpBoostClassifier"):
        StumpBoostClassifier.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("hyperparameters", "fit_overrides", "message"),
    [
        ({}, {"y": [1, 1, 1]}, "only one class"),
        ({}, {"X": [[0], [np.nan], [1]]}, "NaN"),
        ({}, {"sample_weight": [1, -1, 1]}, "Negative"),
        ({"algorithm": "samme"}, {"y": np.eye(3)}, "algorithm .* multilabel y, got 'samme'"),
        ({"algorithm": "gentle"}, {}, "algorithm must be one of .* got 'gentle'"),
        ({"max_bins": 257}, {}, "max_bins"),
        ({"max_features": 0}, {}, "max_features"),
        ({"learning_rate": np.nan}, {}, "learning_rate"),
    ],
)
def test_invalid_argument_raises_value_error(hyperparameters, fit_overrides, message):
    with pytest.raises(ValueError, match=message):
        StumpBoostClassifier(**hyperparameters).fit(
            **{"X": [[0], [1], [2]], "y": [0, 1, 1]} | fit_overrides
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["breast_cancer", "wine", "digits"])
def test_tabular_accuracy_matches_xgboost_stumps(name):
    xgboost = pytest.importorskip("xgboost", reason="XGBoost is in the peers extra")
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = KFold(shuffle=True, random_state=0)
    accuracy = cross_val_score(StumpBoostClassifier(random_state=0), x, y, cv=folds).mean()
    baseline = xgboost.XGBClassifier(n_estimators=300, max_depth=1, n_jobs=1)
    baseline_accuracy = cross_val_score(baseline, x, y, cv=folds).mean()
    assert accuracy > baseline_accuracy - 0.01
