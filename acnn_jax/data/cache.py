"""Memory-bounded caches of decoded images, and of what is computed from them."""

import functools
from collections.abc import Callable, Hashable
from pathlib import Path

CACHE_BYTES = 3 * 2**29

_MAX_CACHED_FILES = 2**17


def cache_images[Key: Hashable, Image](
    read: Callable[[Key], Image], max_image_bytes: int, cache_bytes: int = CACHE_BYTES
) -> Callable[[Key], Image]:
    """Keeps the most recently read images, up to `cache_bytes` in total."""
    return functools.lru_cache(cache_bytes // int(max_image_bytes))(read)


def cache_by_file_status[Result](read: Callable[[Path], Result]) -> Callable[[Path], Result]:
    """Keeps a small result for each existing file, until the file is modified or replaced.

    The runs of a comparison load the same files many times in one process.
    """

    @functools.lru_cache(_MAX_CACHED_FILES)
    def read_version(path: Path, version: tuple[int, ...]) -> Result:
        return read(path)

    def read_cached(path: Path) -> Result:
        stat = path.stat()
        return read_version(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    return read_cached
