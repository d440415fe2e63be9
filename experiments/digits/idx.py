"""Reads MNIST's idx files, with or without gzip compression."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from acnn_jax.errors import UsageError

IMAGE_SIZE, CLASS_COUNT = 28, 10
FILE_NAMES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}

_GZIP_MAGIC, _IDX_UINT8_MAGIC = b"\x1f\x8b", b"\0\0\x08"


class Digits(NamedTuple):
    images: NDArray[np.uint8]  # [N, 28, 28]
    labels: NDArray[np.uint8]  # [N]

    def select(self, samples: slice) -> Digits:
        return Digits(self.images[samples], self.labels[samples])


def read_idx_directory(directory: Path) -> dict[str, Digits]:
    """Returns the train and test splits of a directory with MNIST's four files."""
    if not directory.is_dir():
        raise UsageError(f"The data source {directory} is not a directory.")
    return {
        split: Digits(
            images=read_idx(_find_file(directory, images_name)),
            labels=read_idx(_find_file(directory, labels_name)),
        )
        for split, (images_name, labels_name) in FILE_NAMES.items()
    }


def read_idx(path: Path) -> NDArray[np.uint8]:
    content = path.read_bytes()
    try:
        # Check the content, not the suffix: browsers decompress these files and keep ".gz".
        content = gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content
    except (EOFError, OSError, zlib.error) as error:
        raise UsageError(f"{path} is corrupt: {error}.") from None
    # The header is the magic number, one byte for the rank, and four bytes for each dimension.
    has_header = len(content) >= 4 and len(content) >= 4 + 4 * content[3]
    if not content.startswith(_IDX_UINT8_MAGIC) or not has_header:
        raise UsageError(f"{path} is not an idx file of unsigned bytes.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if values.size != math.prod(shape):
        raise UsageError(f"{path} is corrupt: it declares shape {shape}, got {values.size} bytes.")
    return values.reshape(shape)


def _find_file(directory: Path, name: str) -> Path:
    # Decompressing on Windows produces names such as train-images.idx3-ubyte.
    for stem in (name, name.replace("-idx", ".idx")):
        for path in (directory / stem, directory / f"{stem}.gz"):
            if path.is_file():
                return path
    raise UsageError(f"{directory} contains neither {name} nor {name}.gz.")
