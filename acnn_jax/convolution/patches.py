"""im2col convolution: copies the patch at each window position, then multiplies matrices.

There is one matrix product for each kernel and group. Its operands are laid out explicitly, because
the transposed copies that `einsum` inserts take longer on a CPU than the products do.
"""

import jax.numpy as jnp
from jax import Array, lax

from .geometry import Geometry, Shape

# With fewer channels, the contiguous run of one pixel is too short to copy efficiently.
_MIN_INTERLEAVED_CHANNELS = 4


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    patches = _extract_patch_rows(x, geometry)
    y = _multiply_matrices(patches, _to_matrices(kernel, geometry), 1, geometry)
    return _from_matrices(y, (*x.shape[:2], *geometry.get_output_shape(x.shape[2:-1])))


def compute_kernel_gradient(x: Array, dy: Array, geometry: Geometry) -> Array:
    kernel_shape = geometry.get_kernel_shape(x.shape, dy.shape)
    dy = _to_matrices(dy, geometry)
    if x.shape[-1] // geometry.groups < _MIN_INTERLEAVED_CHANNELS:
        gradient = _multiply_matrices(_extract_patch_columns(x, geometry), dy, 1, geometry)
    else:
        gradient = _multiply_matrices(dy, _extract_patch_rows(x, geometry), 0, geometry).mT
    return _from_matrices(gradient, kernel_shape[:-1])


def _extract_patch_rows(x: Array, geometry: Geometry) -> Array:
    """Returns [K, groups, positions, taps * channels], with one patch in each row."""
    padded = geometry.split_groups(geometry.pad_input(x))
    rows = jnp.concatenate([geometry.slice_tap(tap, padded) for tap in geometry.taps], axis=-1)
    return jnp.moveaxis(lax.collapse(rows, 1, rows.ndim - 2), -2, 1)


def _extract_patch_columns(x: Array, geometry: Geometry) -> Array:
    """Returns the transpose of `_extract_patch_rows`: each row is a shifted copy of a channel."""
    padded = geometry.pad_input(x)
    planes = jnp.stack([geometry.slice_tap(tap, padded) for tap in geometry.taps], axis=1)
    planes = jnp.moveaxis(geometry.split_groups(planes), (-2, -1), (1, 3))
    return lax.collapse(lax.collapse(planes, 4), 2, 4)


def _to_matrices(array: Array, geometry: Geometry) -> Array:
    """Rearranges [K, ..., O] to [K, groups, rows, O // groups]."""
    return jnp.moveaxis(geometry.split_groups(lax.collapse(array, 1, array.ndim - 1)), -2, 1)


def _from_matrices(matrices: Array, leading_shape: Shape) -> Array:
    """Inverts `_to_matrices`, and returns [*leading_shape, O]."""
    features = matrices.shape[1] * matrices.shape[3]
    return jnp.moveaxis(matrices, 1, -2).reshape(*leading_shape, features)


def _multiply_matrices(left: Array, right: Array, axis: int, geometry: Geometry) -> Array:
    """Contracts the rows (`axis` 0) or columns (1) of `left` with the rows of `right`."""
    if left.shape[:2] == (1, 1):  # XLA reads an operand transposed only in an unbatched product.
        dimension_numbers = (((axis,), (0,)), ((), ()))
        product = lax.dot_general(left[0, 0], right[0, 0], dimension_numbers, geometry.precision)
        return product[None, None]
    return lax.dot_general(left, right, (((axis + 2,), (2,)), ((0, 1), (0, 1))), geometry.precision)
