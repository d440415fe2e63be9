"""Reads the side maps that are passed as arrays or as paths of `.npy` files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float64
from numpy.typing import NDArray

from ..errors import UsageError
from ..side import SideEncoding
from ..side_parsing import Transform, parse_float


def is_side_map(value: Any) -> bool:
    """Returns whether `value` is an array or a `.npy` path, as opposed to a scalar."""
    return _is_npy_path(value) or np.ndim(value) > 0


def read_side_value(name: str, value: Any, transform: Transform = "") -> NDArray[np.float64]:
    """Converts a scalar, an array or a `.npy` path to an array of finite numbers."""
    if _is_npy_path(value):
        try:
            value = np.load(value, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"Cannot read the {name} map {value}: {error}") from None
    if np.ndim(value) == 0:
        return np.asarray(parse_float(name, value, transform))
    values = np.asarray(value)
    requirement = f"The {name} map needs a finite number in each element"
    if values.dtype.kind not in "fiu":
        raise UsageError(f"{requirement}, got dtype {values.dtype}.")
    if not values.size:
        raise UsageError(f"The {name} map must not be empty, got shape {values.shape}.")
    if not (is_finite := np.isfinite(values)).all():
        raise UsageError(f"{requirement}, got {values[~is_finite][0]}.")
    return values.astype(np.float64)


def read_side_map(
    side: Mapping[str, Any], encoding: SideEncoding
) -> Float64[np.ndarray, "rows columns Z"]:
    """Broadcasts and stacks the scalars and 2-D maps in `side`, without standardizing them."""
    encoding.check_names(side)
    arrays = {
        column.name: read_side_value(column.name, side[column.name], column.transform)
        for column in encoding.columns
    }
    for name, array in arrays.items():
        if array.ndim not in (0, 2):
            raise UsageError(
                f"The {name} map must have the shape [rows, columns], got {array.shape}. "
                "For one value in each band of rows, use [rows, 1]."
            )
    try:
        maps = np.broadcast_arrays(*arrays.values())
    except ValueError:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise UsageError(f"The side maps' shapes must broadcast together, got {shapes}.") from None
    columns = zip(encoding.columns, maps, strict=True)
    wrapped = [values % column.period if column.period else values for column, values in columns]
    return np.stack([np.atleast_2d(values) for values in wrapped], -1)


def check_map_size(side: NDArray[Any], image_shape: tuple[int, ...], image_name: str) -> None:
    """Raises `UsageError` if `side` has more rows or columns than the image, as if transposed."""
    if side.ndim == 3 and np.greater(side.shape[:2], image_shape[:2]).any():
        raise UsageError(
            f"The side map has {side.shape[0]} rows and {side.shape[1]} columns, but {image_name} "
            f"has only {image_shape[0]} and {image_shape[1]} after EXIF orientation."
        )


def _is_npy_path(value: Any) -> bool:
    return isinstance(value, str | Path) and Path(value).suffix.lower() == ".npy"
