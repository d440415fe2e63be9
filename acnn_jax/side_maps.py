"""Spatially varying side values, and the per-tile and per-pixel convolutions that use them.

A side map is [samples, *grid, Z]. Each grid size divides the image size, and each side vector
applies to one tile: a pixel, a row, a rectangle or, with a grid of ones, the whole image.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import manifold, partitioning
from .convolution.geometry import Geometry, Shape
from .errors import UsageError

type ConvolveFn = Callable[..., Array]  # Takes x, kernels and the options of `adaptive_conv`.


def check_unambiguous_shape(side_shape: Shape, batch_shape: Shape) -> None:
    """Raises `UsageError` if a 1-D `side` could be one scalar per sample or one shared vector.

    Layers call it at initialization. After that, their parameters determine Z.
    """
    size = math.prod(side_shape)
    if len(side_shape) == 1 and size > 1 and size in (*batch_shape, math.prod(batch_shape)):
        raise UsageError(
            f"side of shape {side_shape} is ambiguous for a batch of shape {batch_shape}. Pass "
            "[B, 1] for one value per sample, or [1, Z] for one vector that the batch shares."
        )


def to_side_map(side: ArrayLike, batch_shape: Shape, rank: int) -> Array:
    """Reshapes side vectors or maps to [samples, *grid, Z], for images with `rank` spatial axes."""
    side = jnp.asarray(side)
    if side.ndim and side.shape[:-1] in ((), (1,), batch_shape):
        return side.reshape(math.prod(side.shape[:-1]), *(1,) * rank, side.shape[-1])
    leading_shape, batch_rank = side.shape[: -rank - 1], len(batch_shape)
    if side.ndim == batch_rank + rank + 1 and leading_shape in (batch_shape, (1,) * batch_rank):
        return side.reshape(math.prod(leading_shape), *side.shape[-rank - 1 :])
    raise ValueError(
        f"side must have shape [Z], shared by the batch, or {[*batch_shape, 'Z']}, or be a map "
        f"with {rank} spatial axes before Z, got {side.shape}."
    )


def get_tile_shape(side: Array, spatial_shape: Shape) -> Shape:
    """Returns the number of positions along each axis that share one side vector of the map."""
    axes = list(zip(spatial_shape, side.shape[1:-1], strict=True))
    if any(tile_count == 0 or size % tile_count for size, tile_count in axes):
        raise ValueError(
            f"side must have spatial sizes that divide {spatial_shape}, got shape {side.shape}."
        )
    return tuple(size // tile_count for size, tile_count in axes)


def repeat_over_tiles(values: Array, spatial_shape: Shape) -> Array:
    """Repeats a map [samples, *grid, channels] until it broadcasts against `spatial_shape`."""
    for axis, tile_size in enumerate(get_tile_shape(values, spatial_shape), start=1):
        if values.shape[axis] > 1:
            values = jnp.repeat(values, tile_size, axis)
    return values


def sample_at_window_centers(
    side: Array, input_shape: Shape, padded_shape: Shape, geometry: Geometry
) -> Array:
    """Resamples each axis of `side` that has the input size at the center of each output's window.

    `padded_shape` is the spatial `input_shape` after any CIRCULAR or REFLECT padding.
    """
    output_shape = geometry.get_output_shape(padded_shape)
    for axis, size in enumerate(side.shape[1:-1]):
        output_size = output_shape[axis]
        if size == input_shape[axis] and size not in (1, output_size):
            starts = np.arange(output_size) * geometry.strides[axis] - geometry.padding[axis][0]
            radius = (geometry.dilated_window[axis] - 1) // 2
            centers = (starts + radius) // geometry.input_dilation[axis]
            border = (padded_shape[axis] - size) // 2
            side = jnp.take(side, (centers - border).clip(0, size - 1), axis + 1)
    return side


def vmap_over_positions(
    function: Callable[[manifold.Params, Array], object], params: manifold.Params, side: Array
) -> Any:
    """Evaluates `function(params, side_vector)` at each position of `side`. Returns a pytree."""
    mesh = partitioning.get_mesh(side)
    params = jax.tree.map(lambda leaf: partitioning.move_to_mesh(leaf, mesh), params)
    results = jax.vmap(function, (None, 0))(params, lax.collapse(side, 0, side.ndim - 1))
    return jax.tree.map(lambda x: x.reshape(*side.shape[:-1], *x.shape[1:]), results)


def convolve_tiles(
    convolve: ConvolveFn, x: Array, params: manifold.Params, side: Array, geometry: Geometry
) -> Array:
    """Computes each output tile from its receptive field in `x`, with its kernel and bias."""
    out_sharding = partitioning.infer_output_sharding(x, side, params["kernel"])
    function = functools.partial(_convolve_tiles, convolve, geometry=geometry)
    return partitioning.use_auto_axes(function, out_sharding)(x, params, side)


def _convolve_tiles(
    convolve: ConvolveFn, x: Array, params: manifold.Params, side: Array, geometry: Geometry
) -> Array:
    output_shape, grid = geometry.get_output_shape(x.shape[1:-1]), side.shape[1:-1]
    tile_shape, rank = get_tile_shape(side, output_shape), len(output_shape)
    kernels, biases = vmap_over_positions(manifold.apply, params, side)
    fields = _extract_receptive_fields(x, grid, tile_shape, geometry)
    kernels = lax.collapse(kernels, 0, rank + 1)

    def convolve_fields(fields: Array) -> Array:
        return convolve(fields, kernels, padding="VALID", input_dilation=1)

    # If the batch shares the map, each kernel is applied to all of its receptive fields at once.
    y = jax.vmap(convolve_fields)(fields.reshape(-1, len(kernels), *fields.shape[rank + 1 :]))
    y = y.reshape(len(x), *grid, *y.shape[2:])
    if biases is not None:
        y += jnp.expand_dims(biases, range(rank + 1, 2 * rank + 1)).astype(y.dtype)
    y = jnp.moveaxis(y, range(1, rank + 1), range(1, 2 * rank, 2))
    return y.reshape(len(x), *output_shape, y.shape[-1])


def _extract_receptive_fields(
    x: Array, grid: Shape, tile_shape: Shape, geometry: Geometry
) -> Array:
    """Returns [B, *grid, *field, C]: the overlapping slices of padded `x` that the tiles read."""
    padded = geometry.pad_input(x[None])[0]
    tile_strides = np.multiply(tile_shape, geometry.strides)
    field_shape = tile_strides - geometry.strides + geometry.dilated_window
    starts = np.moveaxis(np.indices(grid), 0, -1) * tile_strides
    rank = len(grid)
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=(0, *range(rank + 1, 2 * rank + 2)),
        collapsed_slice_dims=(),
        start_index_map=tuple(range(1, rank + 1)),
    )
    slice_sizes = (len(x), *field_shape.tolist(), x.shape[-1])
    return lax.gather(padded, starts, dimension_numbers, slice_sizes, mode="promise_in_bounds")


def convolve_pixels(convolve: ConvolveFn, x: Array, params: manifold.Params, side: Array) -> Array:
    """Convolves with each basis kernel, and sums the results with per-position coefficients."""
    y = convolve(x, params["kernel"][None])
    out_sharding = partitioning.infer_output_sharding(y, side, y)
    function = functools.partial(_add_side_terms, convolve)
    return partitioning.use_auto_axes(function, out_sharding)(y, x, params, side)


def _add_side_terms(
    convolve: ConvolveFn, y: Array, x: Array, params: manifold.Params, side: Array
) -> Array:
    """Adds the biases and the basis kernels' terms to `y`, the output of the constant kernel."""
    side = repeat_over_tiles(side, y.shape[1:-1])
    coefficients, biases = vmap_over_positions(manifold.compute_coefficients, params, side)
    if biases is not None:
        y += biases.astype(y.dtype)
    block_count = coefficients.shape[-2]

    def add_basis_term(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        kernel, coefficient = term
        response = convolve(x, jnp.tile(kernel, block_count)[None]).reshape(total.shape)
        return total + response * coefficient[..., None].astype(y.dtype), None

    terms = params["kernel_basis"], jnp.moveaxis(coefficients, -1, 0)
    blocked = y.reshape(*y.shape[:-1], block_count, y.shape[-1] // block_count)
    total, _ = lax.scan(add_basis_term, blocked, terms)
    return total.reshape(y.shape)
