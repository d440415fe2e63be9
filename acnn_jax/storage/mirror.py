"""Mirrors data from a bucket into the local cache, so that every reader opens local files."""

import concurrent.futures
import json
import logging
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from ..errors import UsageError
from ..files import get_cache_directory, lock_output_directory, write_json
from ..paths import access_bucket, parse_path

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_CONCURRENT_DOWNLOADS = 32
_INDEX_NAME = ".versions.json"  # No bucket's name starts with a period.
_log = logging.getLogger(__name__)


def localize_source(source: str) -> str:
    """Returns `source` or, for a `gs://` URL, the path of its up-to-date mirror.

    The whole directory of a file is mirrored, because a table names images relative to itself.
    """
    url = parse_path(source, "The data source")
    if isinstance(url, Path):
        return source
    root = get_cache_directory() / "buckets"
    with lock_output_directory(root), access_bucket(url) as filesystem:
        if not url.exists():
            raise UsageError(f"The data source {source} does not exist.")
        _update_mirror(filesystem, url if url.is_dir() else url.parent, root)
    return str(root / _get_object_name(url))


def _update_mirror(filesystem: AbstractFileSystem, directory: epath.Path, root: Path) -> None:
    """Downloads new and changed objects, and deletes the files of removed ones.

    Other processes may be reading the mirror, so a current file is never absent or incomplete. An
    index has each file's version, because some file systems round modification times.
    """
    versions = {
        name: f"{info['size']} {info['mtime'].isoformat()}"
        for name, info in filesystem.find(str(directory), detail=True).items()
        # Skip directory placeholders, and names that would leave the mirror.
        if info["type"] == "file" and not {"", ".."} & {*name.replace("\\", "/").split("/")}
    }
    _delete_other_files(root / _get_object_name(directory), {root / name for name in versions})
    index_file = root / _INDEX_NAME
    index = json.loads(index_file.read_bytes()) if index_file.exists() else {}
    names = [x for x in versions if index.get(x) != versions[x] or not (root / x).exists()]
    if not names:
        return

    def download_object(name: str) -> None:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(uuid.uuid4().hex)
        filesystem.get_file(name, str(temporary_path))
        temporary_path.replace(path)
        index[name] = versions[name]

    _log.info("Copying %d files from %s to %s.", len(names), directory, root)
    try:
        with concurrent.futures.ThreadPoolExecutor(_CONCURRENT_DOWNLOADS) as pool:
            list(pool.map(download_object, names))
    finally:
        write_json(index_file, index)


def _delete_other_files(directory: Path, kept_files: set[Path]) -> None:
    for parent, _, names in directory.walk(top_down=False):
        for path in {parent / name for name in names} - kept_files:
            path.unlink()
        if not any(parent.iterdir()):
            parent.rmdir()


def _get_object_name(url: epath.Path) -> str:
    return str(url).removeprefix("gs://")
