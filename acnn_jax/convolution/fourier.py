"""FFT convolution, whose cost does not grow with the window size.

Only axes on which the window size exceeds 1 are transformed. The correlation is circular, with an
FFT length large enough that only zero padding wraps around. Signals stay at the origin and the
kernel is shifted by the padding, so XLA can reuse spectra between a value and its gradients.

Subscripts: k kernel, m image and untransformed axes, g group, c input, o output, f frequency.
"""

import math

import jax.numpy as jnp
import scipy.fft
from jax import Array, lax

from .. import partitioning
from .geometry import Geometry, Shape, dilate_shape, pad_spatial_axes

type FftLengths = dict[int, int]  # Maps each transformed array axis to its FFT length.

# Up to this many input channels, a fused sum is faster than a small matrix product per frequency.
_MAX_UNROLLED_CHANNELS = 16


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    lengths = _get_fft_lengths(x.shape[2:-1], geometry)
    taps = _dilate(jnp.moveaxis(kernel, -2, 1), geometry.kernel_dilation)
    for axis, length in lengths.items():
        taps = jnp.roll(_pad_axis(taps, axis, length), -geometry.padding[axis - 2][0], axis)
    response = _compute_fft(taps, lengths, geometry).conj()

    inputs = _pad_input(x, lengths, geometry)
    spectrum = _compute_fft(inputs, lengths, geometry)
    group_channels = kernel.shape[-2]
    may_be_sharded = partitioning.is_partitioned(partitioning.get_mesh(x, kernel))
    if group_channels <= _MAX_UNROLLED_CHANNELS and not may_be_sharded:
        terms = [spectrum[:, :, :, c, None] * response[:, None, c] for c in range(group_channels)]
        product = sum(terms[1:], terms[0])
    else:
        product = jnp.einsum("kmgcf,kcgof->kmgof", spectrum, response, precision=geometry.precision)

    y = _compute_inverse_fft(product, inputs.shape[:-1], lengths)
    return _subsample(y, geometry.get_output_shape(x.shape[2:-1]), geometry.strides)


def compute_kernel_gradient(x: Array, dy: Array, geometry: Geometry) -> Array:
    lengths = _get_fft_lengths(x.shape[2:-1], geometry)
    inputs = _pad_input(x, lengths, geometry)
    dy = _dilate(dy, geometry.strides)
    for axis in set(range(2, x.ndim - 1)) - set(lengths):
        dy = _pad_axis(dy, axis, inputs.shape[axis])
    product = jnp.einsum(
        "kmgcf,kmgof->kcgof",
        _compute_fft(inputs, lengths, geometry),
        _compute_fft(dy, lengths, geometry).conj(),
        precision=geometry.precision,
    )
    taps = _compute_inverse_fft(product, (*product.shape[:2], *geometry.window), lengths)
    taps = jnp.roll(taps, [geometry.padding[axis - 2][0] for axis in lengths], list(lengths))
    return jnp.moveaxis(_subsample(taps, geometry.window, geometry.kernel_dilation), 1, -2)


def _get_fft_lengths(spatial_shape: Shape, geometry: Geometry) -> FftLengths:
    input_shape = dilate_shape(spatial_shape, geometry.input_dilation)
    output_shape = dilate_shape(geometry.get_output_shape(spatial_shape), geometry.strides)
    fft_axes = [axis for axis, size in enumerate(geometry.window) if size > 1] or [0]
    lengths = {}
    for axis in fft_axes:
        padded_size = input_shape[axis] + max(0, *geometry.padding[axis])
        min_length = max(padded_size, geometry.dilated_window[axis], output_shape[axis])
        lengths[axis + 2] = _round_up_to_fast_length(min_length)
    return lengths


def _round_up_to_fast_length(size: int) -> int:
    power = 1 << (size - 1).bit_length()
    return power if power < 1.1 * size else int(scipy.fft.next_fast_len(size, real=True))


def _pad_input(x: Array, lengths: FftLengths, geometry: Geometry) -> Array:
    """Dilates `x` and pads its untransformed axes. The kernel's shift pads the other axes."""
    padding = [(0, 0) if axis in lengths else pair for axis, pair in enumerate(geometry.padding, 2)]
    return pad_spatial_axes(x, padding, geometry.input_dilation)


def _compute_fft(array: Array, lengths: FftLengths, geometry: Geometry) -> Array:
    """Transforms [K, N, *spatial, channels] to [k, m, g, channels // groups, f]."""
    fft_axes = range(-len(lengths), 0)
    array = jnp.moveaxis(geometry.split_groups(array), list(lengths), fft_axes)
    spectrum = lax.collapse(jnp.fft.rfftn(array, list(lengths.values()), fft_axes), fft_axes[0])
    return lax.collapse(spectrum, 1, spectrum.ndim - 3)


def _compute_inverse_fft(spectrum: Array, shape: Shape, lengths: FftLengths) -> Array:
    """Inverts `_compute_fft`. `shape` is [K, N, *spatial]; transformed axes get the FFT length."""
    fft_shape = list(lengths.values())
    batch_shape = [size for axis, size in enumerate(shape) if axis not in lengths]
    channels = math.prod(spectrum.shape[2:4])
    spectrum = spectrum.reshape(*batch_shape, channels, *fft_shape[:-1], fft_shape[-1] // 2 + 1)
    fft_axes = range(-len(lengths), 0)
    return jnp.moveaxis(jnp.fft.irfftn(spectrum, fft_shape, fft_axes), fft_axes, list(lengths))


def _dilate(array: Array, dilation: Shape) -> Array:
    return pad_spatial_axes(array, [(0, 0)] * len(dilation), dilation)


def _subsample(array: Array, spatial_shape: Shape, strides: Shape) -> Array:
    """Inverts `_dilate`, and crops the result to `spatial_shape`."""
    limits = (*array.shape[:2], *dilate_shape(spatial_shape, strides), array.shape[-1])
    return lax.slice(array, (0,) * array.ndim, limits, (1, 1, *strides, 1))


def _pad_axis(array: Array, axis: int, size: int) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, padding)
