"""The conclusion of `compare`, as a pure function of its runs' scores, and its Markdown."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence

from .intervals import CONFIDENCE_LEVEL, PairedScores, SampleScores
from .markdown import format_table
from .records import Json
from .variants import ACNN, CNN, CONDITIONED_BASELINES, CONTROL, COST_NAMES, Cost

_MODES = {ACNN: "adaptive"} | CONDITIONED_BASELINES
_REFERENCES = (CNN, CONTROL)
# Bonferroni corrections. A model must outperform both references, which needs no correction.
_HELP_SIGNIFICANCE = (1 - CONFIDENCE_LEVEL) / len(_MODES)
_RANK_SIGNIFICANCE = (1 - CONFIDENCE_LEVEL) / math.perm(len(_MODES), 2)
_POWER = 0.8
_POWER_PER_REFERENCE = 1 - (1 - _POWER) / len(_REFERENCES)  # Both tests must succeed.
_RELEVANT_FRACTION = 0.05  # Of the CNN's score. A comparison should detect this improvement.
_MIN_GROUP_COUNT = 10
_COST_TOLERANCE = 0.1


def summarize_comparison(
    records: Mapping[str, Sequence[Json]],
    scores: Mapping[str, Sequence[SampleScores]],
    metric: str,
    maximize: bool,
    match: Cost,
) -> Json:
    """Compares the models on `metric`. Each has its `records` and `scores` in one seed order."""
    paired = PairedScores(scores, maximize)
    helped_models = find_helped_models(paired)
    choose_best = max if maximize else min
    candidates = helped_models[::-1] or [CNN]  # An exact tie goes to a baseline, which is simpler.
    best_model = choose_best(candidates, key=lambda x: paired.seed_means[x].mean())
    losses = {label: _average_losses(runs) for label, runs in records.items()}
    overfit_losses = {label: x for label, x in losses.items() if x and _is_overfitting(x)}
    detectable_difference, sensitivity = _assess_sensitivity(paired, metric, bool(helped_models))
    sentences = [
        _describe_benefit(paired, helped_models),
        _describe_choice(paired, best_model),
        sensitivity,
        _describe_overfitting(overfit_losses),
    ]
    rows = [
        {
            "label": label,
            "mean": float(means.mean()),
            "spread": float(means.std(ddof=1)),
            "acnn_lead": paired.estimate_improvement(ACNN, label).compute_interval(),
            "runs": list(records[label]),
        }
        for label, means in paired.seed_means.items()
    ]
    return {
        "metric": metric,
        "maximise": maximize,
        "match": match,
        "test_group_count": paired.group_count,
        "helps": bool(helped_models),
        "helped_models": helped_models,
        "conditioning": _MODES.get(best_model, "none"),
        "detectable_difference": detectable_difference,
        "overfitting_models": list(overfit_losses),
        "verdict": " ".join(filter(None, sentences)),
        "note": _describe_method(records, match, paired.group_count),
        "rows": rows,
    }


def find_helped_models(paired: PairedScores) -> list[str]:
    """Returns the conditioned models that outperform both the CNN and the control.

    If none truly does, the list is empty with a nominal probability of `CONFIDENCE_LEVEL` or more.
    """
    return [
        label
        for label in _MODES
        if all(_outperforms(paired, label, other, _HELP_SIGNIFICANCE) for other in _REFERENCES)
    ]


def to_markdown(result: Json) -> str:
    """Formats the result of `compare`: a caption, the tables and the verdict."""
    metric, runs = result["metric"], result["rows"][0]["runs"]
    has_few_groups = result.get("test_group_count", math.inf) < _MIN_GROUP_COUNT
    rows = [_format_row(row, metric, has_few_groups) for row in result["rows"]]
    paragraphs = [
        f"{runs[0]['scores']['data']}, {runs[0]['scores']['samples']:,} test samples, "
        f"{len(runs)} seeds, {runs[0]['training_samples']:,} training samples per run. "
        f"{'Higher' if result['maximise'] else 'Lower'} {metric} is better. The ACNN's improvement "
        f"is paired by seed, with its {CONFIDENCE_LEVEL:.0%} confidence interval. "
        f"{result.get('note', '')}".strip(),
        format_table([heading for heading, _ in rows[0]], [[x for _, x in row] for row in rows]),
    ]
    if noisy_scores := result.get("wrong_side"):
        header = ["side noise, in training standard deviations", *noisy_scores]
        row = [f"ACNN's {metric}", *(f"{score:.4g}" for score in noisy_scores.values())]
        paragraphs.append(format_table(header, [row]))
    return "\n\n".join([*paragraphs, f"**{result['verdict']}**"])


def _outperforms(paired: PairedScores, label: str, reference: str, significance: float) -> bool:
    improvement = paired.estimate_improvement(label, reference)
    return paired.group_count > 1 and improvement.is_positive(significance)


def _describe_benefit(paired: PairedScores, helped_models: Sequence[str]) -> str:
    if helped_models:
        verb = "outperforms" if len(helped_models) == 1 else "outperform"
        return (
            f"The side information helps: {_join_labels(helped_models)} {verb} both the CNN and "
            "the control."
        )
    sentence = (
        "There is no evidence that it helps: no conditioned model is significantly better than "
        "both the CNN and the control."
    )
    if _outperforms(paired, ACNN, CONTROL, _HELP_SIGNIFICANCE):
        return f"{sentence} The ACNN does outperform the control, so it uses the side values."
    return sentence


def _describe_choice(paired: PairedScores, best_model: str) -> str:
    if best_model == CNN:
        return "On this evidence, use the CNN (conditioning none)."
    others = [label for label in _MODES if label != best_model]
    worse = [x for x in others if _outperforms(paired, best_model, x, _RANK_SIGNIFICANCE)]
    tied = [label for label in others if label not in worse]
    sentences = [f"Use {best_model} (conditioning {_MODES[best_model]})."]
    if worse:
        sentences.append(f"It is significantly better than {_join_labels(worse)}.")
    if tied:
        sentences.append(
            f"It is not significantly better than {_join_labels(tied, 'or')}, so cost can decide."
        )
    return " ".join(sentences)


def _assess_sensitivity(paired: PairedScores, metric: str, helps: bool) -> tuple[float | None, str]:
    """Returns the minimum detectable improvement over a reference, and sentences about it."""
    if paired.group_count == 1:
        return None, "The test set is too small to tell: all its samples are in one group."
    differences = [paired.estimate_improvement(x, other) for x in _MODES for other in _REFERENCES]
    pooled = dataclasses.replace(
        differences[0],
        seed_variance=statistics.fmean(x.seed_variance for x in differences),
        test_variance=statistics.fmean(x.test_variance for x in differences),
    )
    seed_term, test_term = pooled.compute_margins(1 - _HELP_SIGNIFICANCE, _POWER_PER_REFERENCE)
    if not (detectable := math.hypot(seed_term, test_term)) and not helps:
        return None, "The test set cannot tell the models apart: their differences never vary."
    sentence = (
        f"The smallest difference in {metric} that this comparison detects with {_POWER:.0%} "
        f"power is {detectable:.2g}."
    )
    cnn_score = paired.seed_means[CNN].mean()
    relevant = _RELEVANT_FRACTION * abs(cnn_score)
    if metric == "accuracy":  # A percentage. Near 100, halving the error is the most to expect.
        relevant = min(relevant, (100 - cnn_score) / 2)
    if helps or detectable <= relevant:
        return detectable, sentence
    if test_term > relevant:
        advice = "The test set is too small to tell, and more seeds would not be enough."
    else:
        advice = "There are too few seeds or test samples to tell."
    return detectable, f"{advice} {sentence}"


def _average_losses(runs: Sequence[Json]) -> dict[str, float]:
    """Returns the mean of each loss over the runs that have a validation split."""
    losses = [run["losses"] for run in runs if run["losses"]]
    return {key: statistics.fmean(x[key] for x in losses) for key in (losses[0] if losses else ())}


def _is_overfitting(losses: Mapping[str, float]) -> bool:
    """Returns whether the generalization gap exceeds the training loss, and is not negligible."""
    gap = losses["validation"] - losses["training"]
    return gap > max(abs(losses["training"]), abs(losses["first_training"]) / 10)


def _describe_overfitting(losses: Mapping[str, Mapping[str, float]]) -> str:
    if not losses:
        return ""
    training, validation = (
        statistics.fmean(x[key] for x in losses.values()) for key in ("training", "validation")
    )
    return (
        f"There is overfitting in {_join_labels(list(losses))}: the final "
        f"loss averages {training:.2g} in training and {validation:.2g} in validation. More data "
        "or regularization may change the result."
    )


def _describe_method(records: Mapping[str, Sequence[Json]], match: Cost, group_count: int) -> str:
    costs = {label: runs[0][match] for label, runs in records.items()}
    unmatched = [x for x, cost in costs.items() if abs(cost / costs[ACNN] - 1) > _COST_TOLERANCE]
    exception = ""
    if unmatched:
        labels = _join_labels(unmatched, "or")
        exception = f", but no width brings {labels} within {_COST_TOLERANCE:.0%}"
    coverage = f"the seeds and of {group_count:,} independent test samples or groups"
    return (
        f"It covers the variance of {coverage if group_count > 1 else 'the seeds only'}. The "
        "verdict, unlike the intervals, is corrected for multiple comparisons. The models are "
        f"matched in {COST_NAMES[match]}{exception}. MACs are the "
        "multiply-accumulates for one test sample."
    )


def _join_labels(labels: Sequence[str], conjunction: str = "and") -> str:
    *others, last = ("the control" if label == CONTROL else label for label in labels)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _format_row(row: Json, metric: str, has_few_groups: bool) -> list[tuple[str, str]]:
    """Returns each heading and cell. With few groups, the seeds' interval is also informative."""
    run, lead = row["runs"][0], row["acnn_lead"]
    margins = {"ACNN's improvement": lead["high"] - lead["mean"]}
    if has_few_groups:
        margins["over seeds only"] = lead["seed_margin"]
    return [
        ("model", row["label"]),
        *((name, _format_cost(run[key])) for key, name in COST_NAMES.items() if key in run),
        (metric, f"{row['mean']:.4g} ± {row['spread']:.2g}"),
        *(
            (heading, "" if row["label"] == ACNN else _format_interval(lead["mean"], margin))
            for heading, margin in margins.items()
        ),
    ]


def _format_cost(cost: float | None) -> str:
    return "variable" if cost is None else f"{cost:,.0f}"


def _format_interval(mean: float, margin: float) -> str:
    return f"{mean:+.3g} ({mean - margin:+.3g} to {mean + margin:+.3g})"
