"""`acnn sweep`: a grid search that selects on validation and never scores the test split.

A trial is a point of the grid, with one run for each seed. A run's score is stored in its own
directory, and the result is rebuilt from those, so concurrent processes lose nothing.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import re
import statistics
from collections.abc import Iterable, Mapping

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from acnn_jax.errors import DivergenceError, UsageError
from acnn_jax.files import write_json
from acnn_jax.paths import AnyPath, parse_path
from acnn_jax.storage import run_config
from acnn_jax.storage.run_directory import RunDirectory

from ..commands.configs import Overrides, apply_overrides, resolve_config
from ..commands.runs import train
from .markdown import format_table
from .records import Json, read_result, write_result
from .tasks import load_study_task

type Grid = Mapping[str, Iterable[object]]
"""The values to try, by dotted config key."""

RESULT_NAME = "sweep"

_RECORD_NAME = "validation_score"
_MAX_LABEL_LENGTH = 60
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Trial:
    overrides: Json
    configs: dict[str, ConfigDict]  # By run directory, relative to the sweep's.


def sweep(
    config: str | ConfigDict,
    workdir: str | AnyPath,
    grid: Grid,
    overrides: Overrides | None = None,
    *,
    seeds: int = 1,
    index: int | None = None,
    count: int | None = None,
) -> Json:
    """Trains every combination of the values in `grid`, and selects the best on validation.

    Calling it again resumes, also with more values or more seeds. Estimators are not trained.

    Args:
      config: a config, or a name as in `load_config`.
      workdir: the output directory, for the runs, `sweep.json` and `sweep.md`.
      grid: the values to try, by dotted config key. Text is parsed as the key's type.
      overrides: values by dotted config key, for all the runs.
      seeds: the number of runs of each combination. Their seeds count from `config.seed`.
      index: trains only the run with this index, from 0, as one task of a job array does.
      count: the number of tasks. Each then trains every `count`-th run, starting at `index`.

    Returns:
      The content of `sweep.json`. "trials" has each combination's "overrides", "runs", "status"
      and mean validation "score". "best" is the selected trial, or None while there is none.

    Example:
      >>> grid = {"optimizer.learning_rate": [1e-3, 3e-3], "optimizer.ema_decay": [0, 0.99]}
      >>> sweep("digits:acnn_2conv", "runs/sweep", grid)["best"]["overrides"]  # doctest: +SKIP
    """
    if conflicts := grid.keys() & (overrides or {}).keys():
        raise UsageError(f"{min(conflicts)} is in both the grid and the overrides. Remove one.")
    config_name, directory = (
        config if isinstance(config, str) else None,
        parse_path(workdir, "workdir"),
    )
    trials = _create_trials(resolve_config(config, overrides), grid, seeds)
    runs = [(directory / name, x) for trial in trials for name, x in trial.configs.items()]
    selected_runs = runs[_get_run_slice(len(runs), index, count)]
    for run_directory, requested in runs:
        _check_stored_config(RunDirectory(run_directory), requested)
    for run_directory, requested in selected_runs:
        _train_and_score(requested, config_name, run_directory)
        _update_result(directory, trials)
    return _update_result(directory, trials)


def to_markdown(result: Json) -> str:
    """Formats the result of `sweep` as a table of its trials, and a conclusion."""
    trials, best = result["trials"], result["best"]
    rows = [
        [
            *map(str, trial["overrides"].values()),
            trial["status"] if trial["score"] is None else f"{trial['score']:.4g}",
            "selected" if trial == best else "",
        ]
        for trial in trials
    ]
    table = format_table([*trials[0]["overrides"], format_metric(result), ""], rows)
    if best:
        conclusion = (
            f"The selected trial is in {', '.join(best['runs'])}. Selection makes its validation "
            "score optimistic, so score it on the test split with acnn evaluate."
        )
    elif unfinished_count := sum(trial["status"] == "unfinished" for trial in trials):
        conclusion = f"Unfinished trials: {unfinished_count} of {len(trials)}. None is selected."
    else:
        conclusion = "Every trial diverged. Try lower learning rates."
    return f"{table}\n\n{conclusion}"


def format_metric(result: Json) -> str:
    seed_count = len(result["trials"][0]["runs"])
    suffix = f", mean of {seed_count} seeds" if seed_count > 1 else ""
    return f"validation {result['metric'] or 'score'}{suffix}"


def _create_trials(base_config: ConfigDict, grid: Grid, seed_count: int) -> list[_Trial]:
    """Returns the trials, with the last key varying fastest. It validates every config."""
    if seed_count < 1:
        raise UsageError(f"seeds must be at least 1, got {seed_count}.")
    if not grid:
        raise UsageError("grid must have at least one key, got none.")
    if "seed" in grid:
        raise UsageError("The grid cannot have the key seed. Set seeds to average over several.")
    axes = [_parse_values(base_config, key, values) for key, values in grid.items()]
    seeds, trials = range(base_config.seed, base_config.seed + seed_count), []
    for values in itertools.product(*axes):
        overrides = dict(zip(grid, values, strict=True))
        run_config.validate_config(config := apply_overrides(base_config, overrides))
        name = _format_directory_name(overrides)
        configs = {f"{name}/seed{seed}": apply_overrides(config, {"seed": seed}) for seed in seeds}
        trials.append(_Trial(overrides, configs))
    return trials


def _parse_values(config: ConfigDict, key: str, values: Iterable[object]) -> list[object]:
    """Returns `values` with the type of the config's `key`, as JSON values."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UsageError(f"grid[{key!r}] must be a list of values, got {values!r}.")
    configs = (apply_overrides(config, {key: value}) for value in values)
    parsed = [flatten_dict(run_config.serialize_config(x), sep=".")[key] for x in configs]
    if not parsed or any(parsed.count(value) > 1 for value in parsed):
        raise UsageError(f"grid[{key!r}] must have one or more distinct values, got {parsed}.")
    return parsed


def _format_directory_name(overrides: Json) -> str:
    """Returns a name that is unique to `overrides`, whatever the rest of the grid is."""
    items = sorted(overrides.items())
    label = "-".join(f"{key.rpartition('.')[2]}_{value}" for key, value in items)
    digest = hashlib.sha256(json.dumps(items).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^\w.-]+', '_', label, flags=re.ASCII)[:_MAX_LABEL_LENGTH]}-{digest}"


def _get_run_slice(run_count: int, index: int | None, count: int | None) -> slice:
    if index is None:
        if count is not None:
            raise UsageError(f"count={count} needs an index.")
        return slice(None)
    limit, name = (run_count, "the number of runs") if count is None else (count, "count")
    if not 0 <= index < limit:
        raise UsageError(f"index must be at least 0 and below {name}, {limit}, got {index}.")
    return slice(index, None, limit)


def _check_stored_config(run: RunDirectory, config: ConfigDict) -> None:
    """Refuses a run of another base config, whose score would be compared with the new ones."""
    if not run.manifest_file.exists():
        return
    stored, requested = map(run_config.serialize_config, (run.read_config(), config))
    if changes := run_config.describe_differences(stored, requested):
        raise UsageError(
            f"{run.path} is from a different sweep: {'; '.join(changes)}. Use another workdir."
        )


def _train_and_score(config: ConfigDict, config_name: str | None, directory: AnyPath) -> None:
    """Trains a run, and stores its validation score, which is None if it diverged."""
    stored = read_result(directory, _RECORD_NAME)
    if stored and stored["score"] is None:
        return
    task = load_study_task(config, config_name)
    record: Json = {"score": None}
    try:
        model = train(config, directory, task=task)  # For a finished run, it checks the data.
    except DivergenceError as error:
        _log.warning("%s diverged. %s", directory, error)
    else:
        if stored:
            return
        metric = model.task.objective
        if math.isfinite(score := model.evaluate(split="validation")[metric]):
            record = {"score": score, "metric": metric, "maximise": model.task.maximise}
    write_json(directory / f"{_RECORD_NAME}.json", record)


def _update_result(directory: AnyPath, trials: list[_Trial]) -> Json:
    """Rewrites the result from the records of all the runs, including other processes'.

    Object stores have no file locks. Instead, it reads the records again after each write and
    repeats if they changed, so the last write of any process has every record.
    """
    directory.mkdir(parents=True, exist_ok=True)
    names, written = [name for trial in trials for name in trial.configs], None
    while True:
        records = {name: read_result(directory / name, _RECORD_NAME) for name in names}
        result = _summarize_sweep(trials, records)
        if result == written:
            return result
        write_result(directory, RESULT_NAME, result, to_markdown(result))
        written = result


def _summarize_sweep(trials: list[_Trial], records: Mapping[str, Json | None]) -> Json:
    objectives = {(x["metric"], x["maximise"]) for x in records.values() if x and "metric" in x}
    if len(objectives) > 1:
        raise UsageError(f"All trials must have one objective, got {sorted(objectives)}.")
    metric, maximise = objectives.pop() if objectives else (None, False)
    rows = [_summarize_trial(trial, records) for trial in trials]
    is_complete = all(row["status"] != "unfinished" for row in rows)
    candidates = [row for row in rows if is_complete and row["status"] == "finished"]
    best = (max if maximise else min)(candidates, key=lambda row: row["score"], default=None)
    return {"metric": metric, "maximise": maximise, "trials": rows, "best": best}


def _summarize_trial(trial: _Trial, records: Mapping[str, Json | None]) -> Json:
    scores = [record["score"] for name in trial.configs if (record := records[name])]
    is_finished = len(scores) == len(trial.configs)
    status = "diverged" if None in scores else "finished" if is_finished else "unfinished"
    return {
        "overrides": trial.overrides,
        "runs": list(trial.configs),
        "status": status,
        "scores": scores,
        "score": statistics.fmean(scores) if status == "finished" else None,
    }
