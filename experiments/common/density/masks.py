"""Masks of the region of interest, in which people are counted."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from acnn_jax.data.images import read_pixels
from acnn_jax.errors import UsageError

from .images import format_size, has_same_aspect_ratio
from .maps import Floats, resize_by_area

type Mask = NDArray[np.bool_]
type MaskLike = ArrayLike | str | Path

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def read_mask(region: MaskLike) -> Mask:
    """Thresholds an array or an image file at half its maximum.

    Masks are saved as 0 and 1 or as 0 and 255, possibly with JPEG artifacts.
    """
    if isinstance(region, str | Path):
        region = read_pixels(Path(region)) @ _LUMA_WEIGHTS
    values = np.asarray(region)
    if values.ndim != 2:
        raise UsageError(f"region must have the shape [rows, columns], got {values.shape}.")
    if not values.any():
        raise UsageError("region must be white where people are counted, got an all-zero mask.")
    return np.asarray(values > values.max() / 2)


def check_mask_shape(mask: Mask, image_shape: Sequence[int]) -> None:
    """Raises `UsageError` unless `mask` has the aspect ratio of `image_shape`."""
    if not has_same_aspect_ratio(mask.shape, image_shape):
        raise UsageError(
            f"region must have the aspect ratio of {format_size(image_shape)}, "
            f"got a {format_size(mask.shape)} mask."
        )


def resize_mask(mask: Mask, shape: Sequence[int]) -> Floats:
    """Returns the fraction of each output pixel that `mask` covers."""
    return resize_by_area(mask.astype(np.float32), shape).clip(0, 1).astype(np.float32)
