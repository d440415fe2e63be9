"""Frames and cameras at the network's input size, with side maps and density targets."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.errors import UsageError

from ..common.density.images import format_size, resize_image, scale_shape
from ..common.density.maps import Floats, GaussianDensity, resize_by_area
from ..common.density.masks import resize_mask
from .frames import Camera, Frame


@dataclasses.dataclass(frozen=True)
class FramePreprocessor:
    """Resizes frames, regions and side maps.

    Attributes:
      scale: the resize factor.
      color: whether to keep RGB, or convert to grayscale.
      side_names: the side values to select.
      fixed_shape: a (height, width) that takes precedence over `scale`.
    """

    scale: float
    color: bool
    side_names: Sequence[str]
    fixed_shape: tuple[int, int] | None = None

    def compute_shape(self, original_shape: Sequence[int]) -> tuple[int, int]:
        return self.fixed_shape or scale_shape(original_shape, self.scale)

    def resize_frame(self, pixels: NDArray[np.uint8]) -> Image.Image:
        return resize_image(pixels, self.compute_shape(pixels.shape), "RGB" if self.color else "L")

    def resize_region(self, camera: Camera) -> Floats:
        """Returns the fraction of each pixel that is in the region of interest."""
        return resize_mask(camera.region, self.compute_shape(camera.region.shape))

    def stack_side_maps(self, camera: Camera) -> Floats:
        """Returns [H, W, Z] in the original units. An axis along which none varies has size 1."""
        maps = [self.compute_side_map(camera, name) for name in self.side_names]
        return np.stack(np.broadcast_arrays(*maps), -1)

    def compute_side_map(self, camera: Camera, name: str) -> Floats:
        shape = self.compute_shape(camera.region.shape)
        if name == "row":
            return (np.arange(shape[0])[:, None] + 0.5) / shape[0]
        if name not in camera.side:
            raise UsageError(
                f"config.data.side must be among this dataset's side values "
                f"{[*camera.side, 'row']}, got {name!r}. Change it, or use a static model."
            )
        values = np.atleast_2d(camera.side[name])
        return resize_by_area(values, np.where(np.equal(values.shape, 1), 1, shape).tolist())


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledCamera:
    """A camera at the network's input size.

    Attributes:
      original: the camera at the frames' original size.
      region: [H, W], the fraction of each pixel that is in the region of interest.
      side_map: [H or 1, 1, Z].
      sigmas: [H or 1], the standard deviation of a point's Gaussian in each row.
      renormalize: as for `GaussianDensity`.
    """

    original: Camera
    region: Floats
    side_map: Floats
    sigmas: Floats
    renormalize: bool

    @functools.cached_property
    def bands(self) -> Floats:
        """[3, H]: the fraction of each row in each band."""
        rows = np.arange(len(self.original.region))
        in_band = np.digitize(rows, self.original.compute_band_edges()[1:3]) == np.c_[:3]
        return resize_by_area(in_band.astype(np.float32), (3, len(self.region))).clip(0, 1)

    def compute_row_weights(self, bands: Sequence[int]) -> Floats:
        """Returns the fraction [H] of each row in `bands`, which are numbered from 1."""
        weights: Floats = self.bands[np.unique(bands) - 1].sum(0, np.float32)
        return weights

    def scale_points(self, points: Floats) -> Floats:
        scaled: Floats = points * np.divide(self.region.shape, self.original.region.shape)[::-1]
        return scaled


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledFrame:
    """A frame at the network's input size."""

    original: Frame
    camera: ScaledCamera
    preprocessor: FramePreprocessor

    def read_image(self) -> Image.Image:
        pixels, expected_shape = self.original.read_pixels(), self.camera.original.region.shape
        if pixels.shape[:2] != expected_shape:
            raise UsageError(
                f"{self.original.name} must have its camera's size {format_size(expected_shape)}, "
                f"got {format_size(pixels.shape)}."
            )
        return self.preprocessor.resize_frame(pixels)

    @functools.cached_property
    def points(self) -> Floats:
        """The points in the region of interest."""
        return self.camera.scale_points(self.original.points_in_region)

    @functools.cached_property
    def density(self) -> GaussianDensity:
        """The target. Without renormalization, points outside the region contribute their tails."""
        camera = self.camera
        points = self.points if camera.renormalize else camera.scale_points(self.original.points)
        sigmas = camera.sigmas.take(points[:, 1].astype(np.intp), mode="clip")
        return GaussianDensity(points, sigmas, camera.region, camera.renormalize)
