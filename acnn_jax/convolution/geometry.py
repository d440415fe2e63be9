"""The static parameters of a convolution, and the shape and index arithmetic based on them."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Shape = tuple[int, ...]
type PaddingPairs = tuple[tuple[int, int], ...]


def dilate_shape(shape: Sequence[int], dilation: Sequence[int]) -> Shape:
    """Returns `shape` after `dilation - 1` zeros are inserted between adjacent elements."""
    return tuple((size - 1) * step + 1 for size, step in zip(shape, dilation, strict=True))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The static arguments of `lax.conv_general_dilated`, with one entry per spatial axis."""

    window: Shape
    strides: Shape
    padding: PaddingPairs
    input_dilation: Shape
    kernel_dilation: Shape
    groups: int
    precision: lax.PrecisionLike

    @property
    def dilated_window(self) -> Shape:
        """The kernel size after dilation."""
        return dilate_shape(self.window, self.kernel_dilation)

    @property
    def taps(self) -> list[Shape]:
        """The indices into the window, in the kernel's memory order."""
        return list(np.ndindex(self.window))

    def get_padded_shape(self, spatial_shape: Shape) -> Shape:
        """Returns the spatial shape of an input after dilation and padding."""
        sizes = dilate_shape(spatial_shape, self.input_dilation)
        return tuple(size + sum(pair) for size, pair in zip(sizes, self.padding, strict=True))

    def get_output_shape(self, spatial_shape: Shape) -> Shape:
        """Returns the spatial shape of the output for an input of `spatial_shape`."""
        padded_shape = self.get_padded_shape(spatial_shape)
        axes = zip(padded_shape, self.dilated_window, self.strides, strict=True)
        return tuple(max(0, (size - window) // stride + 1) for size, window, stride in axes)

    def get_kernel_shape(self, x_shape: Shape, y_shape: Shape) -> Shape:
        """Returns [K, *window, C // groups, O], from the full input and output shapes."""
        return (x_shape[0], *self.window, x_shape[-1] // self.groups, y_shape[-1])

    def get_adjoint(self, spatial_shape: Shape) -> Geometry:
        """Returns the geometry that, with `transpose_weights`, maps outputs to `spatial_shape`."""
        input_shape = dilate_shape(spatial_shape, self.input_dilation)
        output_shape = dilate_shape(self.get_output_shape(spatial_shape), self.strides)
        axes = zip(self.padding, self.dilated_window, input_shape, output_shape, strict=True)
        padding = tuple(
            (window - 1 - low, input_size - output_size + low)
            for (low, _), window, input_size, output_size in axes
        )
        return dataclasses.replace(
            self, strides=self.input_dilation, input_dilation=self.strides, padding=padding
        )

    def split_groups(self, array: Array) -> Array:
        """Reshapes [..., channels] to [..., groups, channels // groups]."""
        return array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)

    def pad_input(self, x: Array) -> Array:
        """Dilates and pads the spatial axes, which follow the axes K and N."""
        return pad_spatial_axes(x, self.padding, self.input_dilation)

    def slice_tap(self, tap: Shape, padded: Array) -> Array:
        """Returns the elements of `padded` that `tap` multiplies, one for each output position."""
        axes = zip(tap, self.kernel_dilation, self.dilated_window, self.strides, strict=True)
        for axis, (index, dilation, window, stride) in enumerate(axes, start=2):
            start = index * dilation
            stop = start + padded.shape[axis] - window + 1
            padded = lax.slice_in_dim(padded, start, stop, stride, axis)
        return padded


def get_dimension_numbers(spatial_rank: int) -> lax.ConvDimensionNumbers:
    """Returns the channels-last layout, which is NHWC, HWIO, NHWC for two spatial axes."""
    image_spec = (0, spatial_rank + 1, *range(1, spatial_rank + 1))
    kernel_spec = (spatial_rank + 1, spatial_rank, *range(spatial_rank))
    return lax.ConvDimensionNumbers(image_spec, kernel_spec, image_spec)


def transpose_weights(kernel: Array, groups: int) -> Array:
    """Returns the adjoint's kernel: flips the window and swaps each group's inputs and outputs."""
    flipped = jnp.flip(kernel, range(1, kernel.ndim - 2))
    grouped = flipped.reshape(*kernel.shape[:-1], groups, kernel.shape[-1] // groups)
    return merge_groups(jnp.swapaxes(grouped, -1, -3))


def merge_groups(array: Array) -> Array:
    """Inverts `Geometry.split_groups`."""
    return lax.collapse(array, array.ndim - 2)


def pad_spatial_axes(
    x: Array, padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> Array:
    """Dilates and zero-pads the axes after the first two. Negative padding crops."""
    config = [(0, 0, 0)] * x.ndim
    config[2 : 2 + len(padding)] = [
        (low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)
    ]
    return lax.pad(x, jnp.zeros((), x.dtype), config)
