import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from acnn_jax.experiments.studies import false_positives, verdict
from acnn_jax.experiments.studies.intervals import PairedScores, SampleScores
from acnn_jax.experiments.studies.measurements import Measurements
from ml_collections import ConfigDict
from scipy import stats

from acnn_jax import experiments

CONTROL = "ACNN, shuffled side"
LABELS = ("ACNN", "CNN", CONTROL, "CNN-X", "FiLM")
CONVERGED = {"first_training": 2.0, "training": 0.4, "validation": 0.5}


def create_runs(values, groups=None):
    return [SampleScores(x, np.arange(len(x)) if groups is None else groups) for x in values]


def compute_interval(differences, groups=None):
    scores = {"a": create_runs(differences, groups), "b": create_runs(0 * differences, groups)}
    interval = PairedScores(scores, True).estimate_improvement("a", "b").compute_interval()
    return interval["low"], interval["high"]


def create_scores(gains, groups=None, group_std=0.0, seed_std=0.01, seed=0):
    """Returns five seeds of each model, with a mean of 10 plus its gain."""
    rng, groups = np.random.default_rng(seed), np.arange(100) if groups is None else groups
    return {
        label: create_runs(
            (10 + gains.get(label, 0) + rng.normal(0, seed_std, (5, 1)))
            + rng.normal(0, group_std, groups.max() + 1)[groups],
            groups,
        )
        for label in LABELS
    }


def summarize(scores, maximize=True, losses=None, parameters=None, metric="score"):
    records = {
        label: [
            {
                "parameters": (parameters or {}).get(label, 1000),
                "macs": 123456.0,
                "losses": (losses or {}).get(label, CONVERGED),
                "training_samples": 64,
                "scores": {"data": "toy", "samples": 100},
            }
        ]
        * len(runs)
        for label, runs in scores.items()
    }
    result = verdict.summarize_comparison(records, scores, metric, maximize, "parameters")
    return json.loads(json.dumps(result, allow_nan=False))


def test_interval_is_a_t_interval_over_seeds_if_samples_agree():
    means = np.array([1.0, 0.2, 1.7, 0.9])
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert compute_interval(np.tile(means[:, None], 50)) == pytest.approx(expected)


def test_interval_is_a_t_interval_over_groups_if_seeds_agree():
    means, groups = np.array([1.0, 0.2, 1.7]), np.tile([7, 20, 3], 40)
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert compute_interval(np.tile(means, (5, 40)), groups) == pytest.approx(expected)


def test_variance_equals_the_two_way_anova_estimate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 30)) + rng.normal(size=(4, 1)) + rng.normal(size=30)
    paired = PairedScores({"a": create_runs(x), "b": create_runs(0 * x)}, True)
    difference = paired.estimate_improvement("a", "b")
    residuals = x - x.mean(0) - x.mean(1, keepdims=True) + x.mean()
    mean_squares = 30 * x.mean(1).var(ddof=1) + 4 * x.mean(0).var(ddof=1)
    expected = (mean_squares - (residuals**2).sum() / (3 * 29)) / x.size
    assert difference.seed_variance + difference.test_variance == pytest.approx(expected)


def test_disjoint_test_sets_add_no_covariance():
    x = np.random.default_rng(0).normal(size=(3, 20))
    runs = [SampleScores(values, np.arange(20) + 20 * seed) for seed, values in enumerate(x)]
    paired = PairedScores({"a": runs, "b": [SampleScores(0 * v, g) for v, g in runs]}, True)
    assert paired.estimate_improvement("a", "b").test_variance == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    "name", ["20 samples, accuracy", "3 groups", "1 of 5 groups for each seed"]
)
def test_false_positive_rate_is_at_most_five_percent(name):
    rates = false_positives.measure_false_positive_rates(false_positives.SCENARIOS[name], 5, 250)
    limit = stats.binom.ppf(0.99, 250, 0.05) / 250
    assert max(rates["verdict"], rates["interval"]) <= limit < rates["interval over seeds only"]


def test_detectable_difference_has_the_stated_power():
    def create_noisy_scores(gain, seed):
        return create_scores({"FiLM": gain}, group_std=1.0, seed_std=0.1, seed=seed)

    null_results = [summarize(create_noisy_scores(0, seed)) for seed in range(10)]
    gain = np.mean([result["detectable_difference"] for result in null_results])
    detections = [
        "FiLM" in verdict.find_helped_models(PairedScores(create_noisy_scores(gain, seed), True))
        for seed in range(150)
    ]
    assert np.mean(detections) == pytest.approx(0.8, abs=0.1)


def test_test_set_is_too_small_if_even_perfect_accuracy_is_undetectable():
    correct = np.full((5, 200), 100.0)
    scores = {label: create_runs(correct) for label in LABELS}
    scores["CNN"] = scores[CONTROL] = create_runs(correct * (np.arange(200) > 2))
    result = summarize(scores, metric="accuracy")
    assert not result["helps"]
    assert "too small to tell" in result["verdict"]


def test_real_runs_are_assigned_disjointly(monkeypatch, tmp_path, capsys):
    runs = create_runs(np.random.default_rng(0).normal(size=(10, 20)))
    run, task = SimpleNamespace(weights_file=tmp_path), SimpleNamespace(maximise=True)

    def load_model(path):
        return SimpleNamespace(config=ConfigDict({"seed": int(str(path))}), run=run, task=task)

    monkeypatch.setattr(false_positives, "load_model", load_model)
    monkeypatch.setattr(
        false_positives, "measure_run", lambda model: Measurements(runs[model.config.seed], 1.0)
    )
    scores = false_positives.create_run_sampler(range(10))(np.random.default_rng(0), 2)
    first_values = [x.values[0] for model_runs in scores.values() for x in model_runs]
    assert sorted(first_values) == sorted(x.values[0] for x in runs)
    false_positives.main([*map(str, range(10)), "--seeds=2", "--trials=5"])
    assert "| 10 runs" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        false_positives.main(["1", "1"])
    assert "distinct seeds, got [1, 1]" in capsys.readouterr().err


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("gains", "helped_models", "conditioning", "phrase"),
    [
        ({}, [], "none", "no evidence that it helps"),
        ({"FiLM": 1}, ["FiLM"], "film", "significantly better than ACNN and CNN-X."),
        ({"ACNN": 2, "FiLM": 1}, ["ACNN", "FiLM"], "adaptive", "ACNN and FiLM outperform both"),
        ({"ACNN": 1, CONTROL: 1}, [], "none", "use the CNN"),
        ({"CNN": 1, "ACNN": 0.5}, [], "none", "so it uses the side values"),
    ],
)
def test_verdict_separates_benefit_from_choice(gains, helped_models, conditioning, phrase, sign):
    scores = create_scores({label: sign * gain for label, gain in gains.items()})
    result = summarize(scores, maximize=sign > 0)
    assert (result["helps"], result["helped_models"]) == (bool(helped_models), helped_models)
    assert result["conditioning"] == conditioning
    assert phrase in result["verdict"]
    assert "to tell" not in result["verdict"]
    for row in result["rows"]:
        expected = gains.get("ACNN", 0) - gains.get(row["label"], 0)
        assert row["acnn_lead"]["mean"] == pytest.approx(expected, abs=0.03)


def test_verdict_reports_a_tie():
    text = summarize(create_scores({"ACNN": 1, "FiLM": 1}))["verdict"]
    assert "is significantly better than CNN-X. It is not significantly better than" in text
    exact_tie = create_scores({"ACNN": 1, "FiLM": 1}, seed_std=0)
    assert summarize(exact_tie)["conditioning"] == "film"


def test_verdict_corrects_for_multiple_comparisons():
    scores = create_scores({}, seed_std=0)
    noise = stats.zscore(np.arange(5), ddof=1) * math.sqrt(5)  # Its standard error is 1.
    scores["ACNN"] = create_runs(np.tile(10 + 3 + noise[:, None], 100))  # p = 0.02, one-sided.
    result = summarize(scores)
    assert result["rows"][1]["acnn_lead"]["low"] > 0
    assert not result["helps"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"groups": np.arange(90) % 3, "group_std": 1.0}, "more seeds would not be enough"),
        ({"seed_std": 1.0}, "too few seeds"),
        ({"groups": np.zeros(90, int), "group_std": 1.0}, "in one group"),
        ({"seed_std": 0.0}, "cannot tell the models apart"),
    ],
)
def test_verdict_reports_insufficient_data(options, phrase):
    result = summarize(create_scores({}, **options))
    assert not result["helps"]
    assert phrase in result["verdict"]
    assert ("over seeds only" in verdict.to_markdown(result)) == ("groups" in options)


def test_verdict_names_overfitting_models():
    losses = {
        "ACNN": {"first_training": 2.0, "training": 0.001, "validation": 2.5},
        "FiLM": {"first_training": 2.0, "training": 0.001, "validation": 0.02},
        "CNN-X": {"first_training": -5.0, "training": -6.0, "validation": -5.9},
        "CNN": None,
    }
    result = summarize(create_scores({}), losses=losses)
    assert result["overfitting_models"] == ["ACNN"]
    assert "0.001 in training and 2.5 in validation" in result["verdict"]


def test_markdown_shows_both_costs_and_a_failed_match():
    text = verdict.to_markdown(summarize(create_scores({}), parameters={"FiLM": 1200}))
    assert "| 1,200 | 123,456 |" in " ".join(text.split())
    assert "no width brings FiLM within 10%" in text


def test_report_opens_a_released_comparison(tmp_path):
    run = {"parameters": 1000, "training_samples": 64, "scores": {"data": "toy", "samples": 9}}
    row = {"mean": 2.0, "spread": 0.1, "acnn_lead": {"mean": 1.0, "low": 0.5, "high": 1.5}}
    rows = [row | {"label": label, "runs": [run, run]} for label in LABELS]
    result = {"metric": "mae", "maximise": False, "helps": True, "verdict": "Stored.", "rows": rows}
    (tmp_path / "compare.json").write_text(json.dumps(result))
    page = experiments.report(tmp_path, tmp_path / "report.html").read_text("utf-8")
    assert "+1 (+0.5 to +1.5)" in page
    assert "Stored." in page
    assert "MACs" not in page
