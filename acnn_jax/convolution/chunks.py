"""Runs a method on a few images at a time, so that its temporary buffers fit in the CPU cache."""

import dataclasses
import math
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .geometry import Geometry, pad_spatial_axes

_MIN_BAND_COUNT = 8  # Fewer bands do not amortize the copy.


class Method(Protocol):
    """A convolution algorithm. The modules in `dispatch.METHODS` implement this protocol."""

    def correlate(self, x: Array, kernel: Array, geometry: Geometry) -> Array: ...
    def compute_kernel_gradient(self, x: Array, dy: Array, geometry: Geometry) -> Array: ...


@dataclasses.dataclass(frozen=True)
class ChunkedMethod:
    """Runs `method` on about `position_count` output positions at a time.

    A chunk is several whole images, or a band of rows of an image that is too large.
    """

    method: Method
    position_count: int

    def correlate(self, x: Array, kernel: Array, geometry: Geometry) -> Array:
        output_height = geometry.get_output_shape(x.shape[2:-1])[0]
        bands, geometry = self._split_into_bands(x, geometry)
        kernel_count, image_count = self._get_chunk_size(bands, geometry)

        def correlate_chunk(operands: tuple[Array, Array]) -> Array:
            x, kernel = operands
            y = lax.map(
                lambda x: self.method.correlate(x, kernel, geometry), _split_axis(x, 1, image_count)
            )
            return lax.collapse(jnp.moveaxis(y, 0, 1), 1, 3)

        chunks = _split_axis(bands, 0, kernel_count), _split_axis(kernel, 0, kernel_count)
        y: Array = lax.map(correlate_chunk, chunks)
        row_count = y.shape[2] // x.shape[1] * y.shape[3]
        return y.reshape(*x.shape[:2], row_count, *y.shape[4:])[:, :, :output_height]

    def compute_kernel_gradient(self, x: Array, dy: Array, geometry: Geometry) -> Array:
        bands, geometry = self._split_into_bands(x, geometry)
        output_shape = geometry.get_output_shape(bands.shape[2:-1])
        row_count = bands.shape[1] // x.shape[1] * output_shape[0]
        dy = pad_spatial_axes(dy, [(0, row_count - dy.shape[2])], [1])
        dy = dy.reshape(*bands.shape[:2], *output_shape, dy.shape[-1])
        kernel_count, image_count = self._get_chunk_size(bands, geometry)

        def accumulate_gradient(total: Array, operands: tuple[Array, Array]) -> tuple[Array, None]:
            x, dy = operands
            return total + self.method.compute_kernel_gradient(x, dy, geometry), None

        def sum_over_images(operands: tuple[Array, Array]) -> Array:
            x, dy = operands
            zeros = jnp.zeros_like(x, shape=geometry.get_kernel_shape(x.shape, dy.shape))
            chunks = _split_axis(x, 1, image_count), _split_axis(dy, 1, image_count)
            return lax.scan(accumulate_gradient, zeros, chunks)[0]

        chunks = _split_axis(bands, 0, kernel_count), _split_axis(dy, 0, kernel_count)
        return lax.collapse(lax.map(sum_over_images, chunks), 0, 2)

    def _get_chunk_size(self, x: Array, geometry: Geometry) -> tuple[int, int]:
        """Returns the number of kernels in one chunk, and the number of images per kernel."""
        max_images = self.position_count // math.prod(geometry.get_output_shape(x.shape[2:-1]))
        image_count = find_largest_divisor(x.shape[1], max_images)
        if image_count != x.shape[1]:
            return 1, image_count
        return find_largest_divisor(x.shape[0], max_images // image_count), image_count

    def _split_into_bands(self, x: Array, geometry: Geometry) -> tuple[Array, Geometry]:
        """Splits large images into overlapping bands of rows, which are stacked on the axis N."""
        row_count, *row_shape = geometry.get_output_shape(x.shape[2:-1])
        window_height, stride = geometry.dilated_window[0], geometry.strides[0]
        # A band is at least as tall as the window, or the overlaps would be larger than the image.
        band_count = row_count // max(self.position_count // math.prod(row_shape), window_height)
        if band_count < _MIN_BAND_COUNT:
            return x, geometry
        band_height = -(-row_count // band_count)
        starts = np.arange(0, row_count, band_height) * stride
        indices = starts[:, None] + np.arange((band_height - 1) * stride + window_height)
        (low, high), dilation = geometry.padding[0], geometry.input_dilation[0]
        extra_rows = int(indices.max()) + 1 - geometry.get_padded_shape(x.shape[2:-1])[0]
        padded = pad_spatial_axes(x, [(low, high + extra_rows)], [dilation])
        # Gathering whole rows along a leading axis is a contiguous copy.
        image_offsets = jnp.arange(x.shape[0] * x.shape[1])[:, None] * padded.shape[2]
        bands = jnp.take(
            lax.collapse(padded, 0, 3), image_offsets + indices.reshape(1, -1), 0, mode="clip"
        )
        shape = (x.shape[0], x.shape[1] * len(starts), indices.shape[1], *padded.shape[3:])
        return bands.reshape(shape), dataclasses.replace(
            geometry,
            padding=((0, 0), *geometry.padding[1:]),
            input_dilation=(1, *geometry.input_dilation[1:]),
        )


def find_largest_divisor(count: int, limit: int) -> int:
    """Returns the largest divisor of `count` that is at most `limit`, or 1."""
    if not isinstance(count, int):  # A symbolic size, under jax.export.
        return 1
    return max(size for size in range(1, max(1, min(count, limit)) + 1) if count % size == 0)


def _split_axis(array: Array, axis: int, size: int) -> Array:
    """Splits `axis` into chunks of `size`, and stacks them on a new leading axis."""
    shape = (*array.shape[:axis], array.shape[axis] // size, size, *array.shape[axis + 1 :])
    return jnp.moveaxis(array.reshape(shape), axis, 0)
