"""Salt-and-pepper noise, and the affine augmentation of `digits:best`."""

import functools

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .idx import IMAGE_SIZE

_WARP_COUNT = 4096


def add_salt_and_pepper(
    images: NDArray[np.uint8], levels: ArrayLike, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Corrupts each pixel of `images` [N, H, W] with the probability in `levels` [N] or [1].

    A corrupted pixel is 0 or 255 with equal probability.
    """
    # Each pixel draws 16 bits: 15 decide whether it is corrupted, and one selects 0 or 255.
    bits = rng.integers(2**64, size=-(-images.size // 4), dtype=np.uint64).view("<u2")
    bits = bits[: images.size].reshape(images.shape)
    thresholds = np.round(np.asarray(levels) * 2**15).astype(np.uint16)[:, None, None]
    is_corrupted, is_salt = (bits >> 1) < thresholds, bits.astype(np.uint8) & 1
    # np.where is several times slower than this arithmetic on a random condition.
    noisy: NDArray[np.uint8] = images * ~is_corrupted + is_salt * is_corrupted * np.uint8(255)
    return noisy


def warp_images(
    images: NDArray[np.uint8], strength: float, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Applies a random affine transform near the identity to each image.

    Nearest-neighbor sampling preserves the gray values of real digits.
    """
    if not strength:
        return images
    indices = _compute_source_indices(strength)[rng.integers(_WARP_COUNT, size=len(images))]
    return images.take(indices + IMAGE_SIZE**2 * np.arange(len(images))[:, None, None])


@functools.cache
def _compute_source_indices(strength: float) -> NDArray[np.int16]:
    """Returns the flat index of each output pixel's source, for a fixed set of transforms."""
    rng = np.random.default_rng(0)
    linear = np.eye(2) + rng.normal(0, 0.06 * strength, (_WARP_COUNT, 2, 2))
    shift = rng.normal(0, 0.4 * strength, (_WARP_COUNT, 2, 1))
    center = (IMAGE_SIZE - 1) / 2
    grid = np.indices((IMAGE_SIZE, IMAGE_SIZE)).reshape(2, -1)
    points = linear @ (grid - center) + center + shift
    rows, columns = np.clip(points.round(), 0, IMAGE_SIZE - 1).astype(np.int16).swapaxes(0, 1)
    indices: NDArray[np.int16] = rows * IMAGE_SIZE + columns
    return indices.reshape(_WARP_COUNT, IMAGE_SIZE, IMAGE_SIZE)
