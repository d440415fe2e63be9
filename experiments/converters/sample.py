"""SAMPLE (Lewis et al., 2019): measured radar images of ten vehicles, with the viewing direction.

The source directory contains `png_images/qpm/real`. The columns are `vehicle`, `azimuth` and
`elevation` in degrees, and `split`. Images are cropped to the central 64x64 pixels. As in the
literature, those at an elevation of 17 degrees are for testing. A random eighth of each vehicle's
other images is for validation.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from acnn_jax.errors import UsageError

from .image_dataset import Record, find_files

_CROP_SIZE = 64
_TEST_ELEVATION = 17
_VALIDATION_FRACTION = 1 / 8


def read_sample(source_directory: Path, seed: int) -> Iterator[Record]:
    """Yields every measured image. `seed` selects the validation images."""
    rng = np.random.default_rng(seed)
    paths = find_files(source_directory, "png_images/qpm/real/*/*.png")
    for vehicle, vehicle_paths in itertools.groupby(paths, key=lambda path: path.parent.name):
        angles = {path: _parse_angles(path) for path in vehicle_paths}
        remaining = [path for path in angles if angles[path]["elevation"] != _TEST_ELEVATION]
        is_validation = rng.permutation(len(remaining)) < _VALIDATION_FRACTION * len(remaining)
        splits = dict(zip(remaining, np.where(is_validation, "validation", "train"), strict=True))
        for path in angles:
            columns = {"vehicle": vehicle, **angles[path], "split": splits.get(path, "test")}
            yield Record(f"{vehicle}/{path.name}", _read_central_crop(path), columns)


def _parse_angles(path: Path) -> dict[str, float]:
    if not (match := re.search(r"elevDeg_(\d+)_azCenter_(\d+)_(\d+)", path.name)):
        raise UsageError(f"The name of {path} must contain elevDeg_015_azCenter_010_22 or similar.")
    return {"azimuth": float(f"{match[2]}.{match[3]}"), "elevation": int(match[1])}


def _read_central_crop(path: Path) -> Image.Image:
    with Image.open(path) as image:
        left, top = ((size - _CROP_SIZE) // 2 for size in image.size)
        return image.crop((left, top, left + _CROP_SIZE, top + _CROP_SIZE))
