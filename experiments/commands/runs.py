"""Trains, opens, evaluates and applies a model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from acnn_jax.data.images import find_images
from acnn_jax.errors import UsageError
from acnn_jax.inference.model import TrainedModel
from acnn_jax.inference.table import PREDICTIONS_FILE
from acnn_jax.inference.writers import write_predictions
from acnn_jax.paths import AnyPath, parse_local_path, parse_path
from acnn_jax.predictor import SideValues
from acnn_jax.storage.replicas import replicate_run
from acnn_jax.storage.run_directory import RunDirectory
from acnn_jax.task import Task

from .. import bundled
from .configs import Overrides, load_task, resolve_config

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")


def train(
    config: str | ConfigDict | None,
    workdir: str | AnyPath,
    overrides: Overrides | None = None,
    *,
    task: Task | None = None,
) -> TrainedModel:
    """Trains a model. Calling it again resumes.

    Args:
      config: a config, a name as in `load_config`, or None for the one stored in `workdir`.
      workdir: the run directory: a local path or a `gs://` URL.
      overrides: values by dotted config key.
      task: the task, for a `ConfigDict` that names no built-in experiment.

    Returns:
      The trained model.

    Example:
      >>> model = train("digits:acnn_2conv", "runs/digits", {"steps": 500})  # doctest: +SKIP
    """
    from acnn_jax.training.loop import train_task  # Imports Orbax, which prediction does not need.

    name = config if isinstance(config, str) else None
    workdir = parse_path(workdir, "workdir")
    if config is None:
        run = replicate_run(RunDirectory(workdir), include_model=False)
        if not run.exists():
            raise UsageError(f"{workdir} holds no run to resume. Start one with --config.")
        config = run.read_config()
    resolved = resolve_config(config, overrides)
    source = parse_path(resolved.data.source, "config.data.source")
    if resolved.data.source and isinstance(source, Path) and source.expanduser().exists():
        resolved.data.source = str(source.expanduser().resolve())  # Valid in any directory.
    task = task or load_task(resolved, name)
    run = train_task(task, resolved, workdir)
    return TrainedModel(task, replicate_run(run, include_model=True))


def load_model(model: str | AnyPath, config: str | None = None) -> TrainedModel:
    """Opens a trained model. It runs no code from the run directory.

    Args:
      model: a run directory, which may be a `gs://` URL, or the name of a bundled model.
      config: for a run of your own task, the file that defines its `get_task`.

    Returns:
      The trained model.

    Example:
      >>> load_model("digits").side.names
      ['noise']
    """
    return _open_model(RunDirectory(parse_path(model, "model")), str(model), config)


def evaluate(
    model: str | AnyPath,
    data: str | AnyPath | None = None,
    config: str | None = None,
    split: str = "test",
) -> dict[str, Any]:
    """Scores a model. In a cluster, every process must call it.

    Args:
      model, config: as in `load_model`.
      data: the data source; by default the one that the model was trained on.
      split: "test" or "validation".

    Returns:
      The scores, as `acnn evaluate --json` prints them.

    Example:
      >>> evaluate("runs/digits")["error_percent"]  # doctest: +SKIP
    """
    run = replicate_run(RunDirectory(parse_path(model, "model")), include_model=True)
    return _open_model(run, str(model), config).evaluate(None if data is None else str(data), split)


def predict(
    model: str | AnyPath,
    inputs: Iterable[str | Path],
    out: str | Path,
    side: SideValues | None = None,
    config: str | None = None,
    region: ArrayLike | str | Path | None = None,
) -> Path:
    """Applies a model to images, and writes `predictions.csv` and any output images.

    Args:
      model, config: as in `load_model`.
      inputs: images and directories, or one table whose rows give files and their side values.
      out: the output directory. Earlier outputs of other inputs are kept.
      side: the side values of all the inputs. Without any, they are estimated.
      region: for a counting model, a mask of where people count, or the path of one.

    Returns:
      The path of `predictions.csv`.

    Example:
      >>> predict("deblur", ["photos"], "restored", {"radius": 5})  # doctest: +SKIP
    """
    out = parse_local_path(out, "out")
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    paths = [parse_local_path(path, "Each input") for path in inputs]
    trained = load_model(model, config)
    side_by_file: Mapping[str, SideValues] = {}
    if any(path.suffix.lower() in _TABLE_SUFFIXES for path in paths):
        if len(paths) > 1:
            raise UsageError(f"A table must be the only input, got {len(paths)} inputs.")
        if paths[0].resolve() == (out / PREDICTIONS_FILE).resolve():
            raise UsageError(f"{paths[0]} is the file that predict writes. Choose another --out.")
        from .table_inputs import read_table_inputs  # Imports pandas, which is slow.

        files, side_by_file = read_table_inputs(paths[0], trained, side or {})
    else:
        files = find_images(paths)
    predictions = trained.predict(files, side, region, side_by_file)
    return write_predictions(trained.predictor, predictions, files, out)


def _open_model(run: RunDirectory, name: str, config: str | None) -> TrainedModel:
    """Opens `run` or, if it does not exist, the bundled model `name`."""
    default_source = None
    if not run.exists():
        if name not in bundled.list_models():
            names = ", ".join(bundled.list_models())
            raise UsageError(f"{name} is neither a run directory nor a bundled model ({names}).")
        # The empty source selects the experiment's default data.
        run, default_source = RunDirectory(bundled.DIRECTORY / name), ""
    return TrainedModel(load_task(run.read_config(), config), run, default_source)
