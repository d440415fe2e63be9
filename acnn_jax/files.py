"""The cache directory, atomic file writes and directory locks."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from .paths import AnyPath

_log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "acnn-jax"


def write_json(path: AnyPath, content: object) -> None:
    write_atomically(path, (json.dumps(content, indent=1) + "\n").encode())


def write_atomically(path: AnyPath, content: bytes) -> None:
    """Writes `content` so that a killed or concurrent process never leaves a partial file."""
    if not isinstance(path, Path):  # An upload replaces an object atomically.
        path.write_bytes(content)
        return
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def localize_file(path: AnyPath) -> Iterator[Path]:
    """Yields a local `path`, or a temporary copy of an object in a bucket."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        (local_path := Path(directory, path.name)).write_bytes(path.read_bytes())
        yield local_path


def remove_directory(directory: AnyPath) -> None:
    """Removes `directory` and its content, if it exists."""
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
    else:
        directory.rmtree(missing_ok=True)


@contextlib.contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Creates `directory`, and waits until no other process or thread writes outputs to it."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".outputs.lock")
    try:
        acquired_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        _log.info("Waiting for another process that writes to %s.", directory)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield
