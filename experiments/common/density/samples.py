"""Whole-frame and crop samples, from an image and the density of its points in a region.

Each sample has "density", the target in people per pixel for each output cell, and "weight", the
fraction of that cell that is supervised.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from acnn_jax.data.sources import Batch

from .images import PAD_VALUE
from .maps import Floats, GaussianDensity, sum_cells


def create_frame_sample(
    image: Floats,
    density: GaussianDensity,
    counts: Sequence[int],
    *,
    shape: tuple[int, int],
    stride: int,
    bands: Iterable[Floats] = (),
) -> Batch:
    """Creates an evaluation sample from a whole image.

    Args:
      image: [H, W, C].
      density: the image's points and region of interest.
      counts: the ground-truth count of the region, and then of each band.
      shape: the (height, width) to pad to.
      stride: the side of an output cell, in pixels.
      bands: for each band that is scored separately, the fraction [H] of each row in it.

    Returns:
      "image", "density", "weight", "counts" and "areas": the number of pixels in each cell that
      belong to the region, and then to each band.
    """
    regions = density.region, *(density.region * band[:, None] for band in bands)
    areas = sum_cells(np.stack([extract_window(region, 0, 0, shape) for region in regions]), stride)
    return {
        "image": extract_window(image, 0, 0, shape, PAD_VALUE),
        "areas": areas,
        "counts": np.array(counts),
        **_create_targets(extract_window(density.render_map(), 0, 0, shape), areas[0], stride),
    }


def draw_crop_sample(
    image: Floats,
    density: GaussianDensity,
    rng: np.random.Generator,
    *,
    shape: tuple[int, int],
    stride: int,
    jitter: float = 0.0,
    row_weights: Floats | None = None,
    side_map: Floats | None = None,
) -> Batch:
    """Draws a training sample from a random crop.

    Args:
      image: [H, W, C].
      density: the image's points and region of interest.
      rng: draws the position and the augmentation.
      shape: the (height, width) of the crop.
      stride: the side of an output cell, in pixels.
      jitter: the standard deviation of the log exposure. If nonzero, half the crops are mirrored.
      row_weights: [H], the fraction of each row that is supervised; by default 1.
      side_map: [H or 1, 1, Z], to crop with the image.

    Returns:
      "image", "density", "weight" and, given `side_map`, "side".
    """
    top, left = (
        draw_window_start(size, crop_size, rng, margin=crop_size // 4)
        for size, crop_size in zip(density.region.shape, shape, strict=True)
    )
    column_step = rng.choice([1, -1]) if jitter else 1

    def extract_crop(values: Floats, fill_value: float = 0) -> Floats:
        return extract_window(values, top, left, shape, fill_value)[:, ::column_step]

    weights = 1 if row_weights is None else row_weights[:, None]
    areas = sum_cells(extract_crop(density.region * weights), stride)
    sample = {
        "image": extract_crop(jitter_exposure(image, jitter, rng), PAD_VALUE),
        **_create_targets(extract_crop(density.render_map() * weights), areas, stride),
    }
    if side_map is not None:
        sample["side"] = extract_side_rows(side_map, top, shape[0])
    return sample


def jitter_exposure(image: Floats, jitter: float, rng: np.random.Generator) -> Floats:
    """Multiplies `image` by a log-normal gain, which varies a third as much between channels."""
    gains = np.exp(jitter * (rng.normal() + rng.normal(size=image.shape[-1]) / 3))
    return np.minimum(image * gains.astype(np.float32), 1)


def draw_window_start(size: int, window_size: int, rng: np.random.Generator, margin: int) -> int:
    """Draws a window's offset along an axis of `size` pixels.

    Offsets up to `margin` out of range are clipped, as the borders would otherwise be undersampled.
    """
    low, high = sorted((0, size - window_size))
    return int(np.clip(rng.integers(low - margin, high + margin + 1), low, high))


def extract_window(
    values: Floats, top: int, left: int, shape: Sequence[int], fill_value: float = 0
) -> Floats:
    """Returns a float32 window of `values`, with `fill_value` where it is out of bounds."""
    window = np.full((*shape, *values.shape[2:]), fill_value, np.float32)
    inside = values[max(top, 0) : max(top + shape[0], 0), max(left, 0) : max(left + shape[1], 0)]
    window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return window


def extract_side_rows(side_map: Floats, top: int, height: int) -> Floats:
    """Returns `height` rows from `top`, with edge padding. A single row stays a single row."""
    rows = top + np.arange(height if len(side_map) > 1 else 1)
    return side_map.take(rows, 0, mode="clip")


def _create_targets(density: Floats, areas: Floats, stride: int) -> Batch:
    cell_counts = sum_cells(density, stride).astype(np.float32)
    return {"density": cell_counts / np.maximum(areas, 1e-6), "weight": areas / stride**2}
