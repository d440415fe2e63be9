"""Stores feature vectors on disk, keyed by digests of all inputs that they depend on."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError

_FILE_NAME = "features-1.sqlite"  # The number is the format version.
_TIMEOUT_SECONDS = 60  # The maximum wait for another process's write lock.


class FeatureCache:
    """A key-value store. Each `put` is one transaction, so a crash loses at most one batch."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, vector BLOB)")

    def get(self, key: str) -> NDArray[np.float32] | None:
        row = self._database.execute("SELECT vector FROM features WHERE key = ?", [key]).fetchone()
        return np.frombuffer(row[0], "<f4") if row else None

    def put(self, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        rows = [(key, vector.astype("<f4").tobytes()) for key, vector in vectors.items()]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)


@contextlib.contextmanager
def open_cache(directory: Path) -> Iterator[FeatureCache]:
    """Opens the cache in `directory`, and creates it if it does not exist."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / _FILE_NAME
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_TIMEOUT_SECONDS)) as database:
            yield FeatureCache(database)
    except sqlite3.DatabaseError as error:
        raise UsageError(
            f"Cannot use the feature cache {path}: {error}. It is safe to delete."
        ) from None
