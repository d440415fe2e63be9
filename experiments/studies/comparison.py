"""`acnn compare`: tests whether side information helps, and which conditioning mode is best."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np
from ml_collections import ConfigDict

from acnn_jax.data.sources import Batch
from acnn_jax.errors import UsageError
from acnn_jax.inference.model import TrainedModel
from acnn_jax.paths import AnyPath, parse_path
from acnn_jax.storage.run_config import describe_differences, serialize_config
from acnn_jax.storage.run_directory import RunDirectory
from acnn_jax.task import Task

from ..commands.configs import Overrides, apply_overrides, resolve_config
from ..commands.runs import train
from . import verdict
from .intervals import SampleScores
from .measurements import measure_run, read_losses
from .records import Json, create_run_record, write_result
from .tasks import load_study_task
from .variants import ACNN, CONTROL, Cost, Variant, create_variants

RESULT_NAME = "compare"

_DEFAULT_SEED_COUNT = 5
_SIDE_NOISE_STDS = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0)  # In units of the standardized side values.


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One run of a comparison: `train(run.config, run.directory, task=run.task)` trains it.

    Attributes:
      label: the model's name in the result.
      variant: the model's overrides of the compared config.
      config: the complete config, with the run's seed.
      directory: the run directory.
      task: the task, without a side estimator.
    """

    label: str
    variant: Variant
    config: ConfigDict
    directory: AnyPath
    task: Task


def plan_comparison(
    config: str | ConfigDict,
    workdir: str | AnyPath,
    overrides: Overrides | None = None,
    *,
    seeds: int = _DEFAULT_SEED_COUNT,
    match: Cost = "parameters",
    sweep_layers: bool = False,
) -> list[PlannedRun]:
    """Lists the runs of `compare`, so that several processes can train them beforehand.

    Args:
      config, workdir, overrides, seeds, match, sweep_layers: as in `compare`.

    Returns:
      The runs, by model and then by seed. Nothing is written.

    Example:
      >>> for run in plan_comparison("digits", "runs/compare")[0::2]:  # doctest: +SKIP
      ...     train(run.config, run.directory, task=run.task)
    """
    if seeds < 2:
        raise UsageError(
            f"seeds must be at least 2, got {seeds}: a confidence interval needs two seeds."
        )
    config_name = config if isinstance(config, str) else None
    workdir = parse_path(workdir, "workdir")
    base_config = resolve_config(config, overrides)

    def create_task(run_config: ConfigDict) -> Task:
        return load_study_task(run_config, config_name)

    runs = []
    for label, variant in create_variants(base_config, create_task, sweep_layers, match).items():
        name = re.sub(r"\W+", "_", label.lower())
        if match == "macs" and label not in (ACNN, CONTROL):  # Those two serve either match.
            name += "_macs"
        for seed in range(base_config.seed, base_config.seed + seeds):
            run_config = apply_overrides(base_config, variant | {"seed": seed})
            directory = workdir / name / f"seed{seed}"
            runs.append(PlannedRun(label, variant, run_config, directory, create_task(run_config)))
    return runs


def compare(
    config: str | ConfigDict,
    workdir: str | AnyPath,
    overrides: Overrides | None = None,
    *,
    seeds: int = _DEFAULT_SEED_COUNT,
    match: Cost = "parameters",
    sweep_layers: bool = False,
    wrong_side: bool = False,
) -> Json:
    """Compares the ACNN with the CNN, CNN-X and FiLM baselines and a shuffled-side control.

    All models have matched costs and the same training hyperparameters. Calling it again resumes.

    Args:
      config: a config, or a name as in `load_config`. Its model must be trained by gradients and
        have `model.conditioning`.
      workdir: the output directory, for the runs, `compare.json` and `compare.md`.
      overrides: values by dotted config key.
      seeds: the number of runs of each model, at least 2. Their seeds count from `config.seed`.
      match: the ACNN's cost to which the baselines are resized: "parameters", or "macs" for the
        multiply-accumulates on one test sample.
      sweep_layers: whether to add an ablation for each layer, in which only it is adaptive.
      wrong_side: whether to also score the ACNN with Gaussian noise in its side values.

    Returns:
      The content of `compare.json`. "verdict" is the conclusion as text, and "helps",
      "helped_models", "conditioning", "detectable_difference" and "overfitting_models" are its
      parts. "rows" has each model's scores, and under "acnn_lead" the ACNN's paired improvement
      over it, with a 95% confidence interval.

    Example:
      >>> result = compare("digits:acnn_2conv", "runs/compare", seeds=3)  # doctest: +SKIP
      >>> print(result["verdict"])  # doctest: +SKIP
    """
    runs = plan_comparison(
        config, workdir, overrides, seeds=seeds, match=match, sweep_layers=sweep_layers
    )
    records: dict[str, list[Json]] = {run.label: [] for run in runs}
    scores: dict[str, list[SampleScores]] = {run.label: [] for run in runs}
    noisy_scores = []
    for run, model in zip(runs, _train_runs(runs), strict=True):
        record, (sample_scores, macs) = create_run_record(model), measure_run(model)
        records[run.label].append(record | {"macs": macs, "losses": read_losses(model.run)})
        scores[run.label].append(sample_scores)
        if wrong_side and run.label == ACNN:
            noisy_scores.append(_evaluate_with_side_noise(model))

    task = model.task
    result = verdict.summarize_comparison(records, scores, task.objective, task.maximise, match)
    result["overrides"] = {run.label: run.variant for run in runs}
    if wrong_side:
        means = np.mean(noisy_scores, 0).tolist()
        result["wrong_side"] = {
            f"{std:g}": mean for std, mean in zip(_SIDE_NOISE_STDS, means, strict=True)
        }
    write_result(parse_path(workdir, "workdir"), RESULT_NAME, result, verdict.to_markdown(result))
    return result


def _train_runs(runs: Iterable[PlannedRun]) -> Iterator[TrainedModel]:
    """Trains or resumes each run.

    `train` loads the data to check that it is unchanged, which is slow. A finished run skips that
    if an earlier run has passed the check with the same data.
    """
    verified_data = set[tuple[str, str]]()
    for run in runs:
        stored = RunDirectory(run.directory)
        if _is_finished(stored, run.config) and _identify_data(stored) in verified_data:
            yield TrainedModel(run.task, stored)
        else:
            yield train(run.config, run.directory, task=run.task)
            verified_data.add(_identify_data(stored))


def _is_finished(run: RunDirectory, config: ConfigDict) -> bool:
    return run.weights_file.exists() and not describe_differences(
        serialize_config(run.read_config()), serialize_config(config)
    )


def _identify_data(run: RunDirectory) -> tuple[str, str]:
    return run.read_config().data.source, run.read_manifest()["data"]["fingerprint"]


def _evaluate_with_side_noise(model: TrainedModel) -> list[float]:
    """Returns the mean test objective for each of `_SIDE_NOISE_STDS`.

    Each sample gets one Gaussian offset per standardized side value. The result is clipped to the
    training range, which is extended to include the true value.
    """
    test_split, encoding = model.load_data().test, model.side

    def compute_score(noise_std: float) -> float:
        rng = np.random.default_rng(model.config.seed)

        def add_side_noise(batch: Batch) -> Batch:
            side = batch["side"]
            noise = rng.normal(0, noise_std, (len(side), *(1,) * (side.ndim - 2), side.shape[-1]))
            noisy_values, true_values = encoding.decode(side + noise), encoding.decode(side)
            clipped = encoding.clip(noisy_values)
            low, high = np.minimum(clipped, true_values), np.maximum(clipped, true_values)
            return batch | {"side": encoding.encode(noisy_values.clip(low, high))}

        metrics, _ = model.evaluator(model.variables, test_split, add_side_noise)
        return float(metrics[model.task.objective].mean(dtype=np.float64))

    return [compute_score(noise_std) for noise_std in _SIDE_NOISE_STDS]
