import os
from pathlib import Path
from unittest import mock

from acnn_jax.data.cache import cache_by_file_status


def test_file_is_read_again_only_after_replacement(tmp_path):
    path, replacement = tmp_path / "file", tmp_path / "replacement"
    path.write_bytes(b"old")
    read = mock.Mock(wraps=Path.read_bytes)
    read_cached = cache_by_file_status(read)
    assert (read_cached(path), read_cached(path), read.call_count) == (b"old", b"old", 1)

    replacement.write_bytes(b"new")  # The same size and modification time.
    os.utime(replacement, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    replacement.replace(path)
    assert read_cached(path) == b"new"
