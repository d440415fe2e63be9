"""Shift-and-add convolution: sums one shifted product per tap, without materializing patches.

With few input channels per group, as in depthwise layers, the whole convolution is one fused loop.
With more, one matrix product applies every tap to every pixel before the shifts: its temporary
buffer grows with the output channels, whereas that of `patches` grows with the input channels.
"""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax

from . import patches
from .geometry import Geometry, merge_groups, transpose_weights

MAX_FUSED_CHANNELS = 4


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    weights = geometry.split_groups(lax.collapse(kernel, 1, kernel.ndim - 2))
    x = geometry.split_groups(x)
    if x.shape[-1] <= MAX_FUSED_CHANNELS:
        padded = geometry.pad_input(x)
        weights = jnp.expand_dims(weights, range(3, x.ndim))
        terms = [
            geometry.slice_tap(tap, padded)[..., channel, None] * weights[:, tap_index, channel]
            for tap_index, tap in enumerate(geometry.taps)
            for channel in range(x.shape[-1])
        ]
    else:
        products = jnp.einsum("ktcgo,k...gc->kt...go", weights, x, precision=geometry.precision)
        terms = [
            geometry.slice_tap(tap, geometry.pad_input(products[:, tap_index]))
            for tap_index, tap in enumerate(geometry.taps)
        ]
    return merge_groups(functools.reduce(operator.add, terms))


def compute_kernel_gradient(x: Array, dy: Array, geometry: Geometry) -> Array:
    if dy.shape[-1] > x.shape[-1]:
        return patches.compute_kernel_gradient(x, dy, geometry)
    if x.shape[-1] > geometry.groups:
        # The adjoint has the same weights, and extracts its patches from the narrower operand, dy.
        adjoint = geometry.get_adjoint(x.shape[2:-1])
        return transpose_weights(patches.compute_kernel_gradient(dy, x, adjoint), geometry.groups)
    padded, dy = geometry.pad_input(geometry.split_groups(x)), geometry.split_groups(dy)
    sums = [_sum_positions(geometry.slice_tap(tap, padded) * dy) for tap in geometry.taps]
    return jnp.stack(sums, axis=1).reshape(x.shape[0], *geometry.window, 1, x.shape[-1])


def _sum_positions(products: Array) -> Array:
    """Sums [K, ..., C, 1] to [K, C]. XLA multiplies by a matrix of ones faster than it reduces."""
    rows = lax.collapse(products[..., 0], 1, products.ndim - 2)
    ones = jnp.ones_like(rows, shape=(rows.shape[0], 2, rows.shape[1]))
    return jnp.matmul(ones, rows, precision="highest")[:, 0]
