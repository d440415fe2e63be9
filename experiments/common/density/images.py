"""Resizing and padding of the images that density networks take."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.decoding import Pixels
from acnn_jax.data.images import to_unit_range

from .maps import Floats

PAD_VALUE = 0.5  # The pixel value outside an image.

_MIN_BUCKET_STEP = 64
_ASPECT_RATIO_TOLERANCE = 0.01  # Relative.


def scale_shape(shape: Sequence[int], scale: float) -> tuple[int, int]:
    """Returns (height, width) times `scale`, rounded and at least 1."""
    height, width = (max(round(size * scale), 1) for size in shape[:2])
    return height, width


def resize_image(pixels: NDArray[np.uint8], shape: tuple[int, int], mode: str) -> Image.Image:
    """Converts `pixels` to Pillow's `mode`, and resizes them to `shape` (height, width)."""
    return Image.fromarray(pixels).convert(mode).resize(shape[::-1], Image.Resampling.HAMMING)


def to_float_image(image: Image.Image | Pixels) -> Floats:
    """Returns float32 [H, W, C] in [0, 1]."""
    return np.atleast_3d(to_unit_range(np.asarray(image)))


def pad_to_bucket(image: Floats) -> Floats:
    """Pads `image` to one of a few sizes, so that images of mixed sizes share compilations."""
    steps = (max(2 ** (size.bit_length() - 2), _MIN_BUCKET_STEP) for size in image.shape[:2])
    pad_widths = [(0, -size % step) for size, step in zip(image.shape, steps, strict=False)]
    return np.pad(image, [*pad_widths, (0, 0)], constant_values=PAD_VALUE)


def has_same_aspect_ratio(first: Sequence[int], second: Sequence[int]) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < _ASPECT_RATIO_TOLERANCE


def format_size(shape: Sequence[int]) -> str:
    """Returns "WIDTHxHEIGHT" for an array's `shape`."""
    return f"{shape[1]}x{shape[0]}"
