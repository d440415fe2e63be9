"""Recognizes a fixed camera's scene.

A signature holds, for each pair of adjacent cells of a coarse grid, the mean sign of their
difference in brightness. Signs do not depend on the exposure, and they average to about zero where
people move, so the static background has the most weight. `measure_scene.py` measures the errors.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .frames import Frame

# Midway between validation frames (0.50 or more, when overexposed) and other photos (0.21 or less).
MIN_SIMILARITY = 0.35

_GRID_SIZE = (20, 15)  # Width and height.
_MAX_FRAME_COUNT = 32


def compute_signature(frames: Sequence[Frame]) -> list[int]:
    """Returns the mean gradient signs, in percent, of evenly spaced `frames`."""
    step = -(-len(frames) // _MAX_FRAME_COUNT)
    signs = [_compute_gradient_signs(frame.read_pixels()) for frame in frames[::step]]
    return [round(100 * mean) for mean in np.mean(signs, 0).tolist()]


def compute_similarity(signature: Sequence[int], pixels: NDArray[np.uint8]) -> float:
    """Returns 1 if all the gradient signs of `pixels` agree, and about 0 for an unrelated image."""
    return float(_compute_gradient_signs(pixels) @ signature / max(np.abs(signature).sum(), 1))


def _compute_gradient_signs(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    cells = np.asarray(
        Image.fromarray(pixels).convert("F").resize(_GRID_SIZE, Image.Resampling.BOX)
    )
    differences = np.concatenate([np.diff(cells, axis=axis).ravel() for axis in (0, 1)])
    signs: NDArray[np.float32] = np.sign(differences)
    return signs
