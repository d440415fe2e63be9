"""Reads point annotations, and checks that their coordinates are pixels of their images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from acnn_jax.data.metadata import FILE_NAME, MetadataTable, read_table
from acnn_jax.errors import UsageError

from ..common.density.maps import Floats

# Annotators mark objects that the border cuts off slightly outside, by this fraction of the size.
_BORDER_TOLERANCE = 0.05
_UPPER_BOUND_BY_UNIT = {"fractions": 1, "percentages": 100}
# Below this ratio of image size to upper bound, pixel coordinates can also be within the bound.
_MIN_SIZE_RATIO = 1.5


def read_points(
    metadata: MetadataTable, name: str, files: Sequence[Path], sizes: NDArray[np.integer]
) -> list[Floats]:
    """Returns the (x, y) points [N, 2] of each of `files`, whose (height, width) are `sizes`.

    The table `name` is in the dataset's root directory, or else beside each metadata file. An
    image that it does not list has no points.
    """
    directories = [metadata.directory]
    if not (metadata.directory / name).exists():
        directories = [path.parent for path in dict.fromkeys(metadata.row_paths)]
    extent_by_file = dict(zip(files, sizes[:, ::-1], strict=True))
    points_by_file: dict[str, Floats] = {}
    for directory in directories:
        table = read_table(directory / name)
        if not len(table):
            continue
        points = np.c_[table.get_numbers("x"), table.get_numbers("y")]
        point_files = table.get_paths(directory=directory)
        is_unlisted = [file not in extent_by_file for file in point_files]
        table.raise_on_invalid_rows(FILE_NAME, is_unlisted, f"is not in {metadata.path.name}")
        _check_coordinates(table, points, np.array([extent_by_file[file] for file in point_files]))
        groups = pd.Series(np.arange(len(points))).groupby(np.array(point_files, str)).indices
        points_by_file |= {str(file): points[indices] for file, indices in groups.items()}
    return [points_by_file.get(str(file), np.empty((0, 2))) for file in files]


def _check_coordinates(table: MetadataTable, points: Floats, extents: NDArray[np.integer]) -> None:
    """Validates `points` against `extents`, the (width, height) of each point's image."""
    is_outside = abs(points / extents - 0.5) > 0.5 + _BORDER_TOLERANCE
    if is_outside.any():
        index, axis = np.argwhere(is_outside)[0]
        width, height = extents[index]
        table.raise_on_invalid_rows(
            "xy"[axis],
            is_outside[:, axis],
            f"is outside the image, which is {width} pixels wide and {height} high. x and y must "
            "be pixels from the top left corner of the upright image",
        )
    size = np.median(extents.max(1))
    for unit, bound in _UPPER_BOUND_BY_UNIT.items():
        if points.max() <= bound * (1 + _BORDER_TOLERANCE) and size >= _MIN_SIZE_RATIO * bound:
            raise UsageError(
                f"{table.path}: x and y must be pixels, but are at most {points.max():g} in images "
                f"of {size:g} pixels. Convert {unit} of the width and height to pixels."
            )
