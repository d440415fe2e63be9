"""The JSON that studies store: a record of each run, and the study's result."""

import json
from typing import Any

from acnn_jax.files import write_atomically, write_json
from acnn_jax.inference.model import TrainedModel
from acnn_jax.paths import AnyPath, query_exists
from acnn_jax.runtime.distributed import is_primary_process
from acnn_jax.variables import count_parameters

type Json = dict[str, Any]


def create_run_record(model: TrainedModel) -> Json:
    """Returns a finished run's test scores and training cost.

    The scores are cached in the run directory, so that a resumed study does not evaluate again.
    """
    scores_file, config = model.run.test_scores_file, model.config
    if not scores_file.exists():
        write_json(scores_file, model.evaluate())
    return {
        "seed": config.seed,
        "parameters": count_parameters(model.variables),
        "training_samples": 0 if model.task.fit else config.steps * config.batch_size,
        "training_seconds": model.run.read_training_seconds(),
        "hardware": model.run.read_manifest()["hardware"],
        "scores": json.loads(scores_file.read_bytes()),
    }


def write_result(directory: AnyPath, name: str, result: Json, markdown: str) -> None:
    """Writes `result` to NAME.json and `markdown` to NAME.md."""
    if is_primary_process():
        write_json(directory / f"{name}.json", result)
        write_atomically(directory / f"{name}.md", f"{markdown}\n".encode())


def read_result(directory: AnyPath, name: str) -> Json | None:
    """Returns the content of NAME.json, or None if `directory` has no such file."""
    path = directory / f"{name}.json"
    return json.loads(path.read_bytes()) if query_exists(path) and path.is_file() else None
