"""Writes a run's metrics to `metrics.jsonl` and to TensorBoard events."""

import contextlib
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from tensorboard.summary import Writer

from ..errors import UsageError
from ..files import remove_directory, write_atomically
from .run_directory import RunDirectory

_UPLOAD_INTERVAL_SECONDS = 30


class MetricWriter:
    """Appends after `step`. It drops later rows: they are from steps that no checkpoint covers.

    An object in a bucket cannot be appended to, so for a bucket the files are written in a
    temporary directory, and uploaded whole.
    """

    def __init__(self, run: RunDirectory, step: int) -> None:
        self._run, self._upload_time = run, time.monotonic()
        self.rows = [row for row in run.read_metrics() if row["step"] <= step]
        directory = run.path if isinstance(run.path, Path) else Path(tempfile.mkdtemp())
        self._directory, self._is_staged = directory, directory is not run.path
        self._path = directory / run.metrics_file.name
        self._events_directory = directory / run.events_directory.name
        write_atomically(self._path, "".join(json.dumps(row) + "\n" for row in self.rows).encode())
        remove_directory(run.events_directory)
        self._events = Writer(str(self._events_directory))
        for row in self.rows:
            self._add_events(row)

    def write(self, row: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self.rows.append(row)
        self._add_events(row)
        self._events.flush()
        if time.monotonic() - self._upload_time >= _UPLOAD_INTERVAL_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Makes sure that the run directory holds every row so far."""
        if self._is_staged:
            self._run.lock.verify()
            for path in (self._path, *self._events_directory.iterdir()):
                target = self._run.path / path.relative_to(self._directory).as_posix()
                write_atomically(target, path.read_bytes())
            self._upload_time = time.monotonic()

    def close(self) -> None:
        self._events.close()
        with contextlib.suppress(UsageError):  # Without the lock, nothing may be written.
            self.commit()
        if self._is_staged:
            shutil.rmtree(self._directory)

    def _add_events(self, row: dict[str, Any]) -> None:
        for name in row.keys() - {"step"}:
            self._events.add_scalar(name, row[name], row["step"])
