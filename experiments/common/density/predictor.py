"""Converts a density network's output to a count, a density map and an overlay image."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.images import to_uint8
from acnn_jax.data.sources import Batch
from acnn_jax.predictor import FormattedOutput, InputSpec, SampleLoader, SideParser, SideValues

from .maps import Floats, resize_preserving_sum, sum_cells
from .masks import Mask, MaskLike, read_mask


@dataclasses.dataclass(frozen=True)
class CountResult:
    """The prediction for one image.

    Attributes:
      count: the number of people in the region of interest.
      cells: the people per pixel in each output cell, at the network's input size.
      stride: the side of a cell, in pixels.
      region: the fraction of each pixel in the region of interest, at the network's input size.
      pixels: the original RGB image.
    """

    count: float
    cells: Floats
    stride: int
    region: Floats
    pixels: NDArray[np.uint8]

    @functools.cached_property
    def density(self) -> NDArray[np.float32]:
        """The people in each pixel of `pixels`. It is 0 outside the region, and sums to `count`."""
        density = _upsample_cells(self.cells, self.stride, self.region.shape) * self.region
        return resize_preserving_sum(density, self.pixels.shape[:2]).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class DensityPredictor:
    """The predictor of a counting model. Its one option is `region`, a mask of where to count.

    `create_frame_loader` is `create_loader` with that mask, or None, as its third argument. Its
    samples have the original "pixels", and the "region" at the network's input size.
    """

    input_spec: InputSpec
    stride: int
    create_frame_loader: Callable[[SideValues, SideParser, Mask | None], SampleLoader]
    output_suffixes: ClassVar[tuple[str, ...]] = (".png", ".npy")

    def create_loader(
        self, side: SideValues, parse_side: SideParser, **options: MaskLike
    ) -> SampleLoader:
        region = options.get("region")
        mask = None if region is None else read_mask(region)
        return self.create_frame_loader(side, parse_side, mask)

    def postprocess(self, outputs: Mapping[str, Floats], sample: Batch) -> CountResult:
        if "pixels" in sample:
            region, pixels = sample["region"], sample["pixels"]
        else:
            region, pixels = _reconstruct_region_and_pixels(sample, self.stride)
        areas = sum_cells(region, self.stride)
        cells = outputs["density"][: areas.shape[0], : areas.shape[1]]  # Removes any padding.
        return CountResult(float((cells * areas).sum()), cells, self.stride, region, pixels)

    def format_output(self, output: CountResult) -> FormattedOutput:
        return FormattedOutput({"count": output.count}, _render_overlay(output), output.density)


def _reconstruct_region_and_pixels(sample: Batch, stride: int) -> tuple[Floats, NDArray[np.uint8]]:
    """Converts a sample of the test split, which has its region only as an area for each cell."""
    shape = sample["image"].shape[:2]
    fractions = sample["areas"][0] / sum_cells(np.ones(shape), stride)
    pixels = to_uint8(np.broadcast_to(sample["image"], (*shape, 3)))
    return _upsample_cells(fractions, stride, shape), pixels


def _upsample_cells(cells: Floats, stride: int, shape: tuple[int, ...]) -> Floats:
    return cells.repeat(stride, 0).repeat(stride, 1)[: shape[0], : shape[1]]


def _render_overlay(result: CountResult) -> NDArray[np.uint8]:
    """Draws the density as a heat map over the image, and dims the image outside the region."""
    size, (height, width) = result.pixels.shape[1::-1], result.region.shape
    cells = result.cells * (sum_cells(result.region, result.stride) > 0)
    # Without a lower bound on the maximum, noise in an empty scene would be drawn like people.
    intensity = (cells / cells.max(initial=1e-3)).clip(0, 1) ** 0.5
    colors = matplotlib.colormaps["autumn"](intensity, alpha=0.75 * intensity, bytes=True)
    box = 0, 0, width / result.stride, height / result.stride
    heat_map = Image.fromarray(colors).resize(size, Image.Resampling.BILINEAR, box)
    dimming = Image.fromarray((128 * (1 - result.region)).astype(np.uint8)).resize(size)
    image = Image.fromarray(result.pixels)
    image.paste(heat_map, mask=heat_map)
    image.paste("black", mask=dimming)
    return np.asarray(image)
