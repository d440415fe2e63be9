"""Density maps, in people per pixel, and resampling that preserves their sum.

Points are (x, y) in pixels, from the top left corner of the upright image. The pixel in row i and
column j covers j <= x < j + 1 and i <= y < i + 1.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

type Floats = NDArray[np.floating]


class GaussianDensity:
    """The ground-truth density: a Gaussian centered on each point annotation.

    Args:
      points: [N, 2].
      sigmas: [N], the standard deviations in pixels.
      region: [H, W], the fraction of each pixel that is in the region of interest.
      renormalize: scales each Gaussian so that its mass inside `region` is 1.
    """

    def __init__(
        self, points: Floats, sigmas: Floats, region: Floats, renormalize: bool = True
    ) -> None:
        self._points, self._sigmas, self.region = points, sigmas, region
        rows, columns = self._integrate_over_grid()
        self._masses = (rows.T @ region * columns.T).sum(1) if renormalize else 1.0

    def render_map(self) -> Floats:
        """Returns the density [H, W], masked by `region`. If renormalized, it sums to N."""
        rows, columns = self._integrate_over_grid()
        return np.asarray(rows / self._masses @ columns.T * self.region)

    def evaluate_at(self, y: Floats, x: Floats) -> Floats:
        """Returns the unmasked density [len(y), len(x)] in unit squares with these centers."""
        rows, columns = self._integrate_axis(y, 1), self._integrate_axis(x, 0)
        return np.asarray(rows / self._masses @ columns.T)

    def _integrate_over_grid(self) -> tuple[Floats, Floats]:
        y, x = (np.arange(size) + 0.5 for size in self.region.shape)
        return self._integrate_axis(y, 1), self._integrate_axis(x, 0)

    def _integrate_axis(self, centers: Floats, axis: int) -> Floats:
        """Returns each Gaussian's marginal mass in unit intervals, as [len(centers), N]."""
        offsets = centers[:, None] - self._points[:, axis]
        mass: Floats = ndtr((offsets + 0.5) / self._sigmas) - ndtr((offsets - 0.5) / self._sigmas)
        return mass


def select_points_in_image(points: Floats, shape: Sequence[int]) -> Floats:
    """Returns the points with 0 <= x < width and 0 <= y < height, for `shape` (height, width)."""
    return points.compress(((points >= 0) & (points < shape[::-1])).all(1), 0)


def sum_cells(values: Floats, stride: int) -> Floats:
    """Sums [..., H, W] over square cells. Those at the bottom and right edges may be partial."""
    for axis in (-2, -1):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], stride), axis)
    return values


def resize_preserving_sum(values: Floats, shape: Sequence[int]) -> Floats:
    """Distributes each pixel's value over the output pixels, in proportion to their overlap."""
    for axis, size in enumerate(shape):
        input_size = values.shape[axis]
        if input_size != size:
            edges = np.arange(size + 1) * (input_size / size)
            indices = np.minimum(edges.astype(np.intp), input_size - 1)
            totals = np.cumsum(values, axis, np.float64).take(indices, axis)
            excess = np.expand_dims(indices + 1 - edges, 1 - axis) * values.take(indices, axis)
            values = np.diff(totals - excess, axis=axis)
    return values


def resize_by_area(values: Floats, shape: Sequence[int]) -> Floats:
    """Returns the mean of `values` over the area of each output pixel."""
    return resize_preserving_sum(values, shape) * (shape[0] * shape[1] / values.size)
