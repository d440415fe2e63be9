"""im2col convolution in a form that XLA can partition over a device mesh.

Unlike `patches`, it merges no axis with the channels, so they can be sharded like the batch.

Subscripts: k kernel, m image and position, t tap, g group, c input, o output.
"""

import jax.numpy as jnp
from jax import Array, lax

from .geometry import Geometry


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    patches = _stack_patches(x, geometry)
    weights = geometry.split_groups(lax.collapse(kernel, 1, kernel.ndim - 2))
    y = jnp.einsum("kmtgc,ktcgo->kmgo", patches, weights, precision=geometry.precision)
    return y.reshape(*x.shape[:2], *geometry.get_output_shape(x.shape[2:-1]), kernel.shape[-1])


def compute_kernel_gradient(x: Array, dy: Array, geometry: Geometry) -> Array:
    patches = _stack_patches(x, geometry)
    rows = geometry.split_groups(lax.collapse(dy, 1, dy.ndim - 1))
    gradient = jnp.einsum("kmtgc,kmgo->ktcgo", patches, rows, precision=geometry.precision)
    return gradient.reshape(geometry.get_kernel_shape(x.shape, dy.shape))


def _stack_patches(x: Array, geometry: Geometry) -> Array:
    """Returns [k, m, t, g, c]: the elements of `x` that each tap multiplies."""
    padded = geometry.pad_input(x)
    patches = jnp.stack([geometry.slice_tap(tap, padded) for tap in geometry.taps], axis=-2)
    return geometry.split_groups(lax.collapse(patches, 1, x.ndim - 1))
