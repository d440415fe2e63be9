"""The files of a run. They are JSON, safetensors and Orbax arrays: opening them runs no code."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
from collections.abc import Iterator
from typing import Any

import safetensors.numpy
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from ..data.sources import Dataset, DatasetInfo, SplitAssignment
from ..errors import UsageError
from ..files import localize_file, write_atomically, write_json
from ..paths import AnyPath, query_exists
from ..side import SideEncoding
from ..variables import Variables, flatten_variables
from .locks import DirectoryLock, create_lock
from .run_config import describe_differences, deserialize_config, serialize_config
from .version import FORMAT_VERSION

type Manifest = dict[str, Any]
"""The content of `run.json`."""

_LIBRARIES = ("acnn-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: AnyPath

    @property
    def manifest_file(self) -> AnyPath:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> AnyPath:
        return self.path / "metrics.jsonl"

    @property
    def weights_file(self) -> AnyPath:
        """The best weights. It is written last, so it also marks the training as finished."""
        return self.path / "weights.safetensors"

    @property
    def assignment_file(self) -> AnyPath:
        """The split of each image of this run and of its `init_from` ancestors."""
        return self.path / "splits.safetensors"

    @property
    def test_scores_file(self) -> AnyPath:
        """The test scores, cached by `reproduce` and `compare`."""
        return self.path / "test_scores.json"

    @property
    def events_directory(self) -> AnyPath:
        return self.path / "tensorboard"

    @property
    def checkpoints_directory(self) -> AnyPath:
        return self.path / "checkpoints"

    @property
    def estimator(self) -> RunDirectory:
        """The nested run that trains the side estimator."""
        return RunDirectory(self.path / "estimator")

    @functools.cached_property
    def lock(self) -> DirectoryLock:
        return create_lock(self.path)

    def exists(self) -> bool:
        """Returns whether a run has started here. Later reads see everything written until now."""
        return query_exists(self.manifest_file)

    def has_progress(self) -> bool:
        """Returns whether training has finished, or has a checkpoint to resume from."""
        from .checkpoints import list_checkpoint_steps  # Orbax is slow to import.

        latest_directory = self.checkpoints_directory / "latest"
        return self.weights_file.exists() or bool(list_checkpoint_steps(latest_directory))

    def read_manifest(self) -> Manifest:
        try:
            manifest: Manifest = json.loads(self.manifest_file.read_bytes())
            version = manifest["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self.path} is not a run directory: invalid run.json ({error})."
            ) from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UsageError(
                f"{self.path} has format version {version}, and this acnn-jax reads versions "
                f"1 to {FORMAT_VERSION}. Upgrade acnn-jax."
            )
        return manifest

    def read_config(self) -> ConfigDict:
        manifest = self.read_manifest()
        return deserialize_config(manifest["config"], manifest["format_version"])

    def read_dataset_info(self) -> DatasetInfo:
        manifest = self.read_manifest()
        return DatasetInfo(manifest.get("facts", {}), SideEncoding.from_json(manifest["side"]))

    def read_assignment(self) -> SplitAssignment | None:
        """Returns the stored splits, or None if the run stored none."""
        if not self.read_manifest()["data"].get("has_assignment"):
            return None
        try:
            return SplitAssignment(**safetensors.numpy.load(self.assignment_file.read_bytes()))
        except (OSError, TypeError, safetensors.SafetensorError) as error:
            raise UsageError(f"{self.assignment_file} is missing or damaged: {error}") from None

    def read_metrics(self) -> list[dict[str, float]]:
        """Returns the valid rows of `metrics_file`. A killed process can truncate the last one."""
        lines = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        rows = [row for line in lines if (row := _parse_metrics_row(line))]
        if skipped_count := len(lines) - len(rows):
            _log.warning("Skipped %d damaged rows of %s.", skipped_count, self.metrics_file)
        return rows

    def read_training_seconds(self) -> float:
        if not (rows := self.read_metrics()):
            raise UsageError(
                f"{self.metrics_file} is missing or has no valid rows. Restore it, or train again "
                "in another workdir. evaluate and predict do not need it."
            )
        return rows[-1]["seconds"]

    def read_weights(self) -> Variables:
        """Returns the final variables or, for an unfinished run, the best so far."""
        if self.weights_file.exists():
            try:
                with localize_file(self.weights_file) as path:
                    return dict(unflatten_dict(safetensors.numpy.load_file(path), sep="/"))
            except safetensors.SafetensorError as error:
                raise UsageError(f"{self.weights_file} is damaged: {error}") from None
        from .checkpoints import read_latest_checkpoint  # Orbax is slow to import.

        best = read_latest_checkpoint(self.checkpoints_directory / "best")
        if best is None:
            raise UsageError(f"{self.path} has no weights yet. Run its training command again.")
        _log.warning("%s has not finished training. Using its best weights so far.", self.path)
        return dict(best["variables"])

    def save_weights(self, variables: Variables) -> None:
        self.lock.verify()
        write_atomically(self.weights_file, serialize_weights(variables))

    @contextlib.contextmanager
    def lock_and_initialize(
        self,
        config: ConfigDict,
        data: Dataset[Any],
        hardware: str,
        has_custom_optimizer: bool = False,
    ) -> Iterator[None]:
        """Locks the directory, and writes its manifest or checks that it holds the same run."""
        with self.lock.hold():
            manifest = {
                "format_version": FORMAT_VERSION,
                "config": serialize_config(config),
                "data": {
                    "name": data.name,
                    "fingerprint": data.fingerprint,
                    "has_assignment": data.assignment is not None,
                },
                "facts": dict(data.facts),
                "side": data.side.to_json(),
                "hardware": hardware,
                "has_custom_optimizer": has_custom_optimizer,
                "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
            }
            if self.exists():
                manifest = self._merge_with_stored_manifest(manifest)
            else:
                self._check_no_foreign_files()
                if data.assignment:
                    content = safetensors.numpy.save(data.assignment._asdict())
                    write_atomically(self.assignment_file, content)
            write_json(self.manifest_file, manifest)
            yield

    def _merge_with_stored_manifest(self, requested: Manifest) -> Manifest:
        stored = self.read_manifest()
        changes = describe_differences(serialize_config(self.read_config()), requested["config"])
        if stored["data"]["fingerprint"] != requested["data"]["fingerprint"]:
            changes.append(f"the data differs from the {stored['data']['name']} it started on")
        if changes:
            raise UsageError(
                f"{self.path} holds a different run: {'; '.join(changes)}. To resume it with its "
                "stored config, leave out --config. To start a new run from its weights, use "
                f"another workdir and add --config.init_from={self.path}."
            )
        stored["config"] = requested["config"]
        if self.weights_file.exists():
            return stored
        had_custom_optimizer = stored.get("has_custom_optimizer", False)
        if had_custom_optimizer != requested["has_custom_optimizer"]:
            raise UsageError(
                f"{self.path} was started {'with' if had_custom_optimizer else 'without'} "
                "TrainingHooks.create_optimizer. Resume it with the same task, by passing the same "
                "--config."
            )
        # Its next checkpoints have the current format.
        return stored | {"format_version": FORMAT_VERSION}

    def _check_no_foreign_files(self) -> None:
        for path in (
            self.metrics_file,
            self.weights_file,
            self.events_directory,
            self.checkpoints_directory,
        ):
            if path.exists():
                raise UsageError(f"{path} is not from an acnn run. Use another workdir.")


def serialize_weights(variables: Variables) -> bytes:
    return safetensors.numpy.save(flatten_variables(variables))


def _parse_metrics_row(line: bytes) -> dict[str, float] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_valid = (
        isinstance(row, dict)
        and isinstance(row.get("step"), int)
        and "seconds" in row
        and all(isinstance(value, int | float) for value in row.values())
    )
    return row if is_valid else None
