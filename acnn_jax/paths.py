"""Paths on a local disk or in a Cloud Storage bucket."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from .errors import UsageError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

type AnyPath = Path | epath.Path
"""A local `pathlib.Path`, or an `epath.Path` for a `gs://` URL."""

# One slash also matches a URL that pathlib has normalized. One letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_BUCKET_URL = re.compile(r"gs://[a-z0-9][a-z0-9._-]+(/[^#?*\[\]]*)?")


def is_url(path: str | AnyPath) -> bool:
    return _URL.match(os.fspath(path)) is not None


def parse_path(path: str | AnyPath, parameter: str) -> AnyPath:
    """Returns a local path or a `gs://` path. Any other URL is an error that names `parameter`."""
    if not is_url(path):
        return Path(path)
    if not _BUCKET_URL.fullmatch(url := os.fspath(path)) or ".." in url.split("/"):
        raise UsageError(
            f"{parameter} must be a local path, or gs://BUCKET/PATH without '..' or any of "
            f"#?*[], got {url}."
        )
    return epath.Path(url)


def parse_local_path(path: str | AnyPath, parameter: str) -> Path:
    """Returns a local path. A URL is an error that names `parameter`."""
    if is_url(path):
        raise UsageError(f"{parameter} must be a local path, got the URL {path}.")
    return Path(path)


def resolve_path(path: AnyPath) -> AnyPath:
    """Returns `path` as an absolute path. A URL already is one."""
    return path.resolve() if isinstance(path, Path) else path


def query_exists(path: AnyPath) -> bool:
    """Returns whether `path` exists now. For a bucket, it also discards the cached listings."""
    with contextlib.nullcontext() if isinstance(path, Path) else access_bucket(path):
        return bool(path.exists())


@contextlib.contextmanager
def access_bucket(path: epath.Path) -> Iterator[AbstractFileSystem]:
    """Yields gcsfs with no cached listings, and turns its errors on `path` into `UsageError`."""
    import aiohttp  # These are slow to import.
    import gcsfs

    # With epath's arguments this is epath's instance, which never sees other processes' writes
    # to a directory that it has listed.
    filesystem = gcsfs.GCSFileSystem(finalize_on_close=True)
    filesystem.invalidate_cache()
    try:
        yield filesystem
    except (OSError, aiohttp.ClientError, gcsfs.retry.HttpError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
