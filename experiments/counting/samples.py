"""The splits that the training loop reads: whole frames, strips of patches, and crops.

`common/density/samples.py` describes the targets.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.cache import cache_images
from acnn_jax.data.sources import Batch, stack_samples

from ..common.density.images import PAD_VALUE, to_float_image
from ..common.density.maps import Floats
from ..common.density.samples import (
    create_frame_sample,
    draw_crop_sample,
    draw_window_start,
    extract_side_rows,
    extract_window,
    jitter_exposure,
)
from .patch_layers import COUNT_CLASSES, PatchLayout
from .patches import TRAINING_STRIDE, resample_window
from .preprocessing import ScaledFrame


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The random choices of a training sample, apart from its position.

    Attributes:
      zooms: the magnifications to draw from.
      zoom_frame: returns a frame at a magnification.
      jitter: the standard deviation of the log exposure. If nonzero, half the samples are mirrored.
    """

    zooms: Sequence[float]
    zoom_frame: Callable[[ScaledFrame, float], ScaledFrame]
    jitter: float

    def apply_random_zoom(self, frame: ScaledFrame, rng: np.random.Generator) -> ScaledFrame:
        return self.zoom_frame(frame, rng.choice(self.zooms))


@dataclasses.dataclass(frozen=True)
class _FrameSource(abc.ABC):
    frames: Sequence[ScaledFrame]

    def __len__(self) -> int:
        return len(self.frames)

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        return stack_samples([self._create_sample(self.frames[index], rng) for index in indices])

    @abc.abstractmethod
    def _create_sample(self, frame: ScaledFrame, rng: np.random.Generator) -> Batch: ...

    @functools.cached_property
    def _max_shape(self) -> tuple[int, int]:
        heights, widths = zip(*(frame.camera.region.shape for frame in self.frames), strict=True)
        return max(heights), max(widths)

    @functools.cached_property
    def _read_cached_image(self) -> Callable[[ScaledFrame], Image.Image]:
        bytes_per_pixel = 4 if self.frames[0].preprocessor.color else 1  # As Pillow stores them.
        return cache_images(ScaledFrame.read_image, bytes_per_pixel * math.prod(self._max_shape))


@dataclasses.dataclass(frozen=True)
class WholeFrameSource(_FrameSource):
    """Whole frames, padded to one size, with the counts of the region and of its three bands."""

    stride: int

    def _create_sample(self, frame: ScaledFrame, rng: np.random.Generator) -> Batch:
        camera, y = frame.camera, frame.original.points_in_region[:, 1]
        band_counts, _ = np.histogram(y, camera.original.compute_band_edges())
        sample = create_frame_sample(
            to_float_image(frame.read_image()),
            frame.density,
            counts=[len(y), *band_counts],
            shape=self._max_shape,
            stride=self.stride,
            bands=camera.bands,
        )
        return sample | {"side": extract_side_rows(camera.side_map, 0, self._max_shape[0])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StripSource(_FrameSource):
    """Rows of `patch_count` patches. "people" is the number of points in each patch.

    Attributes:
      bands: the bands to draw rows from.
      compute_patch_scale: for normalized patches, the downscaling factor for a side vector.
    """

    layout: PatchLayout
    patch_count: int
    bands: Sequence[int]
    compute_patch_scale: Callable[[Floats], float] | None
    augmentation: Augmentation

    def _create_sample(self, frame: ScaledFrame, rng: np.random.Generator) -> Batch:
        frame = self.augmentation.apply_random_zoom(frame, rng)
        camera, layout, jitter = frame.camera, self.layout, self.augmentation.jitter
        height, width = camera.region.shape
        weights = camera.region.any(1) * camera.compute_row_weights(self.bands).astype(np.float64)
        y = int(rng.choice(height, p=weights / weights.sum()))
        side = camera.side_map[min(y, len(camera.side_map) - 1), 0]
        scale = self.compute_patch_scale(side) if self.compute_patch_scale else 1
        offsets = np.arange(self.patch_count) * TRAINING_STRIDE * scale
        left = draw_window_start(width, int(offsets[-1]) + 1, rng, margin=TRAINING_STRIDE)
        image = jitter_exposure(to_float_image(self._read_cached_image(frame)), jitter, rng)
        x = left + offsets + 0.5  # The patch centers.
        if jitter and rng.random() < 0.5:
            image, x = image[:, ::-1], width - x
        shape = layout.receptive_field, layout.compute_span(self.patch_count, TRAINING_STRIDE)
        if self.compute_patch_scale:
            strip = resample_window(image - PAD_VALUE, y, left, scale, shape, layout.center)
            strip = strip + PAD_VALUE
        else:
            strip = extract_window(image, y - layout.center, left - layout.center, shape, PAD_VALUE)
        radius = scale * layout.patch_size / 2
        points_x = frame.points[abs(frame.points[:, 1] - y - 0.5) < radius, 0]
        patch_counts = (abs(points_x - x[:, None]) < radius).sum(1)
        density = frame.density.evaluate_at(np.array([y + 0.5]), x)
        return {
            "image": strip,
            "side": side,
            "density": density.astype(np.float32) * scale**2,
            "weight": _compute_cell_coverage(camera.region, y, x)[None],
            "people": patch_counts.clip(max=COUNT_CLASSES - 1)[None],
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class CropSource(_FrameSource):
    """Random crops, which are supervised only in `bands`."""

    crop_shape: tuple[int, int]
    stride: int
    bands: Sequence[int]
    augmentation: Augmentation

    def _create_sample(self, frame: ScaledFrame, rng: np.random.Generator) -> Batch:
        frame = self.augmentation.apply_random_zoom(frame, rng)
        return draw_crop_sample(
            to_float_image(self._read_cached_image(frame)),
            frame.density,
            rng,
            shape=self.crop_shape,
            stride=self.stride,
            jitter=self.augmentation.jitter,
            row_weights=frame.camera.compute_row_weights(self.bands),
            side_map=frame.camera.side_map,
        )


def _compute_cell_coverage(region: Floats, y: int, x: Floats) -> Floats:
    """Returns the fraction of the cell around each patch center that is in `region`."""
    radius = TRAINING_STRIDE // 2
    profile = region[max(y - radius, 0) : y + radius].mean(0)
    totals = np.interp(
        [x - radius, x + radius], np.arange(len(profile) + 1), np.r_[0, profile.cumsum()]
    )
    return np.asarray((totals[1] - totals[0]) / TRAINING_STRIDE, np.float32)
