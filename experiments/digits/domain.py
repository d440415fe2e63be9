"""Refuses images that are unlike the training digits. `measure_domain.py` measures the errors.

The noise is exactly 0 or 255, and the networks treat every other value as part of the digit. Gray
pixels in the background therefore cause wrong labels, even if they are too faint to see.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acnn_jax.errors import UsageError

from .idx import IMAGE_SIZE

type Limits = Mapping[str, float]
"""The largest accepted value of each of `compute_statistics`."""

# Chosen on MNIST's validation digits. At a noise level of 0.8, 40% of a black background is light,
# and 60% of a white one.
MNIST_LIMITS: Limits = {
    "light_margin": 0.5,
    "gray_margin": 0.12,
    "stray_gray": 0.015,
    "rounded_noise": 0.008,
}

_MARGIN = np.hypot(*(np.indices((IMAGE_SIZE, IMAGE_SIZE)) - (IMAGE_SIZE - 1) / 2)) > 11
_MIN_INK_VALUE = 24
_HEAVY_NOISE_LIGHT_MARGIN = 0.2
_LIMIT_QUANTILE = 0.999
_GRAY_REMEDY = (
    "JPEG compression, resizing and gray paper cause this. The background must be exactly 0, and "
    "noise 0 or 255: use the original, as a PNG file."
)
_MESSAGES = {
    "light_margin": (
        "has a light or transparent background: {:.1%} of its margin is light, and the limit is "
        "{:.1%}. The digit must be light on opaque black: invert dark ink, or fill the canvas."
    ),
    "gray_margin": "is gray in {:.1%} of its margin, and the limit is {:.1%}. " + _GRAY_REMEDY,
    "stray_gray": "has {:.1%} stray gray pixels, and the limit is {:.1%}. " + _GRAY_REMEDY,
    "rounded_noise": "has {:.1%} pixels of value 1, and the limit is {:.1%}. " + _GRAY_REMEDY,
}


def compute_statistics(images: NDArray[np.uint8]) -> dict[str, NDArray[np.float64]]:
    """Returns fractions [N] of the pixels of `images` [N, 28, 28].

    The margin is more than 11 pixels from the center. A stray pixel is above 0 with no ink in its
    3x3 neighborhood, as in the ringing around a compressed digit. In heavy noise, every pixel is
    near ink, but even JPEG at quality 100 rounds some black pixels to 1.
    """
    is_ink = np.pad(images >= _MIN_INK_VALUE, [(0, 0), (1, 1), (1, 1)])
    is_ink = is_ink[:, :-2] | is_ink[:, 1:-1] | is_ink[:, 2:]
    is_near_ink = is_ink[..., :-2] | is_ink[..., 1:-1] | is_ink[..., 2:]
    margin = images[:, _MARGIN]
    light_margin = (margin > 127).mean(1)
    return {
        "light_margin": light_margin,
        "gray_margin": ((margin > 0) & (margin < 255)).mean(1),
        "stray_gray": ((images > 0) & ~is_near_ink).mean((1, 2)),
        "rounded_noise": (images == 1).mean((1, 2)) * (light_margin > _HEAVY_NOISE_LIGHT_MARGIN),
    }


def fit_limits(images: NDArray[np.uint8]) -> Limits:
    """Raises MNIST's limits as far as `images` require, for data such as Fashion-MNIST."""
    return {
        name: max(MNIST_LIMITS[name], float(np.quantile(values, _LIMIT_QUANTILE, method="higher")))
        for name, values in compute_statistics(images).items()
    }


def check_domain(image: NDArray[np.uint8], limits: Limits, path: Path) -> None:
    """Raises `UsageError` if `image` [28, 28], which was read from `path`, exceeds a limit."""
    for name, (value,) in compute_statistics(image[None]).items():
        if value > limits[name]:
            raise UsageError(f"{path} {_MESSAGES[name].format(value, limits[name])}")
