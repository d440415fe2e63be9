"""The trained models that ship with the package. Each is a run directory without checkpoints."""

import shutil
from pathlib import Path

from acnn_jax.files import write_json
from acnn_jax.storage.run_directory import RunDirectory

DIRECTORY = Path(__file__).parent


def list_models() -> list[str]:
    return sorted(path.parent.name for path in DIRECTORY.glob("*/run.json"))


def bundle(run: RunDirectory, target: RunDirectory) -> None:
    """Copies a finished run's weights, metrics, scores and manifest, without the config's paths."""
    target.path.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run.weights_file, target.weights_file)
    shutil.copyfile(run.metrics_file, target.metrics_file)
    if run.test_scores_file.exists():
        shutil.copyfile(run.test_scores_file, target.test_scores_file)
    manifest = run.read_manifest()
    manifest["config"]["data"]["source"] = manifest["config"]["init_from"] = ""
    manifest["data"].pop("has_assignment", None)
    write_json(target.manifest_file, manifest)
    if run.estimator.weights_file.exists():
        bundle(run.estimator, target.estimator)
