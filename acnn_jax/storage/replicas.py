"""Sends a run's files from the primary process to the others, so hosts need no shared disk."""

import atexit
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jax

from ..runtime.distributed import broadcast_bytes, is_primary_process
from .run_directory import RunDirectory, serialize_weights


def replicate_run(run: RunDirectory, *, include_model: bool) -> RunDirectory:
    """Returns `run` on the primary process, and a temporary copy of it on the others.

    Every process must call this. The copy has the manifest and the splits, and with
    `include_model` also the weights, the metrics, the scores and the estimator.
    """
    if jax.process_count() == 1:
        return run
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in _read_files(run, include_model) if is_primary_process() else ():
            archive.writestr(name, content)
    received = broadcast_bytes(buffer.getvalue())
    if is_primary_process():
        return run
    directory = Path(tempfile.mkdtemp(prefix="acnn-replica-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    zipfile.ZipFile(io.BytesIO(received)).extractall(directory)
    return RunDirectory(directory)


def _read_files(run: RunDirectory, include_model: bool) -> Iterator[tuple[str, bytes]]:
    if not run.exists():
        return
    paths = [run.manifest_file, run.assignment_file]
    if include_model:
        paths += [run.metrics_file, run.test_scores_file]
        yield run.weights_file.name, serialize_weights(run.read_weights())
        if run.estimator.weights_file.exists():
            for name, content in _read_files(run.estimator, include_model):
                yield f"{run.estimator.path.name}/{name}", content
    yield from ((path.name, path.read_bytes()) for path in paths if path.exists())
