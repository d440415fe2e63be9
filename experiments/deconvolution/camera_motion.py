"""Renders the blur of a camera that rotates or zooms about the image's center."""

import cmath
from typing import Literal

import numpy as np
import scipy
from numpy.typing import NDArray

type CameraMotion = Literal["rotation", "zoom"]

# A position is the complex number x + iy, with y upward. Its velocity is this multiple of it.
_VELOCITY_FACTORS = {"rotation": 1j, "zoom": 1 + 0j}
_EXPOSURE_SAMPLES = 24


def compute_side_maps(
    motion: CameraMotion, shape: tuple[int, ...], rate: float
) -> dict[str, NDArray[np.float64]]:
    """Computes each pixel's motion blur, as side maps for a compact network.

    Args:
      motion: "rotation" or "zoom", about the image's center.
      shape: the image's shape, (height, width, ...).
      rate: the blur length per pixel of distance from the center.

    Returns:
      The maps [height, width] of "length", in pixels, and "angle", in degrees from 0 to 180.

    Example:
      >>> maps = compute_side_maps("rotation", (101, 101), rate=0.1)
      >>> float(maps["length"][50, 100]), float(maps["angle"][50, 100])
      (5.0, 90.0)
    """
    velocity = rate * _VELOCITY_FACTORS[motion] * _get_positions(shape)
    return {"length": abs(velocity), "angle": np.angle(velocity, deg=True) % 180}


def render_blur(
    image: NDArray[np.float32], motion: CameraMotion, rate: float
) -> NDArray[np.float32]:
    """Averages warped copies of `image` [H, W, 3] over the exposure. It uses no PSF."""
    positions, total = _get_positions(image.shape), np.zeros_like(image)
    for time in (np.arange(_EXPOSURE_SAMPLES) + 0.5) / _EXPOSURE_SAMPLES - 0.5:
        offsets = positions * cmath.exp(time * rate * _VELOCITY_FACTORS[motion]) - positions[0, 0]
        for channel in range(image.shape[-1]):
            total[..., channel] += scipy.ndimage.map_coordinates(
                image[..., channel], [-offsets.imag, offsets.real], order=1, mode="nearest"
            )
    return total / np.float32(_EXPOSURE_SAMPLES)


def _get_positions(shape: tuple[int, ...]) -> NDArray[np.complex128]:
    rows, columns = (np.arange(size) - (size - 1) / 2 for size in shape[:2])
    return np.asarray(columns - 1j * rows[:, None])
