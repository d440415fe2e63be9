import numpy as np
import pytest

from acnn_jax import EvaluationHooks, SideEncoding
from acnn_jax.training.evaluator import summarize_metrics


def summarize_values(values, transform=""):
    """Returns the scores of a model whose loss is the side value."""
    values = np.asarray(values, np.float64)
    encoding = SideEncoding.fit({"x": values}, transforms={"x": transform})
    return summarize_metrics({"loss": values}, encoding.encode(values), encoding, EvaluationHooks())


@pytest.mark.parametrize(("sample_count", "bin_count"), [(20, 2), (50, 5), (400, 8)])
def test_continuous_values_are_scored_in_quantile_bins(sample_count, bin_count):
    values = np.random.default_rng(0).normal(size=sample_count)
    ranges = summarize_values(values)["by_side_range"]["x"]
    expected_bins = np.sort(values).reshape(bin_count, -1)
    assert [scores["loss"] for scores in ranges.values()] == pytest.approx(expected_bins.mean(1))
    bounds = [list(map(float, label.split(" to "))) for label in ranges]
    np.testing.assert_allclose(bounds, expected_bins[:, [0, -1]], rtol=0.01)


def test_range_labels_are_distinct_at_large_offset():
    ranges = summarize_values(2000 + np.arange(40))["by_side_range"]["x"]
    assert len(ranges) == 4


def test_dominant_value_has_own_bin():
    ranges = summarize_values([*range(1, 11), *[50] * 60, *range(91, 101)])["by_side_range"]["x"]
    assert list(ranges) == ["1 to 10", "50", "91 to 100"]


def test_levels_on_log_scale_keep_small_values_distinct():
    scores = summarize_values(np.repeat([1 / 8000, 1 / 4000, 1 / 250, 30], 10), "log")
    assert list(scores["by_side"]["x"]) == ["0.000125", "0.00025", "0.004", "30"]
    assert scores["by_side_range"] == {}
