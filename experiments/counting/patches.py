"""The patch network, evaluated on many patches at once.

If each convolution reads a patch's neighboring pixels instead of zero padding, overlapping patches
with the same side vector have the same activations. One pass over a *tile* then evaluates all its
patches. A tile is a strip (one row of patches) if the side values vary by row, many rows if they
are constant, and a single patch if no computation can be shared.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax
from numpy.typing import NDArray

from acnn_jax.side_maps import to_side_map

from ..common.density.images import PAD_VALUE
from ..common.density.maps import Floats
from ..common.density.model import apply_calibration
from .patch_layers import PatchLayers, PatchLayout

TRAINING_STRIDE = 8

_MAX_CHUNK_PIXELS = 2**18  # Bounds the memory of the feature maps.


class PatchNet(nn.Module):
    """Maps frames and side maps to people per pixel, at the center of each `stride`-pixel cell.

    In training it takes strips [B, receptive field, span, C] and side values [B, Z], and also
    classifies each patch by its count.

    Attributes:
      conditioning, filters: the mode and the number of filters of each stage.
      hidden: the hidden layer sizes of the filter-manifold networks.
      pad_with_neighbors: whether convolutions read a patch's neighboring pixels, or zeros.
      normalize_patches: downscales each patch by its side value. A strip's patches are then
        `stride` downscaled pixels apart, and the cells' densities are interpolated from theirs.
      density_scale: the last layer's output for one person per pixel.
    """

    conditioning: Sequence[str]
    filters: Sequence[int]
    hidden: Sequence[int]
    stride: int
    pad_with_neighbors: bool
    normalize_patches: bool
    density_scale: float

    @property
    def layout(self) -> PatchLayout:
        return PatchLayout(len(self.filters))

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> dict[str, Array]:
        padding = "VALID" if self.pad_with_neighbors else "SAME"
        layers = PatchLayers(self.conditioning, self.filters, self.hidden, padding, name="layers")
        if train:
            outputs = self._apply_to_strips(layers, image - PAD_VALUE, side)
            return outputs | {"density": outputs["density"] / self.density_scale}
        if self.is_initializing():
            size = self.layout.receptive_field
            patch = jnp.zeros((1, size, size, image.shape[-1]))
            self._apply_to_strips(layers, patch, jnp.zeros((1, side.shape[-1])))
        unbound_layers, variables = layers.unbind()
        apply_layers = functools.partial(unbound_layers.apply, variables, classify=False)
        side = to_side_map(side, image.shape[:1], 2)
        if not self.normalize_patches and set(self.conditioning) == {"none"}:
            side = side[:, :1, :1]
        inputs = image - PAD_VALUE, jnp.broadcast_to(side, (image.shape[0], *side.shape[1:]))
        density = lax.map(lambda pair: self._apply_to_frame(apply_layers, *pair), inputs)
        return apply_calibration(self, density / self.density_scale)

    @nn.nowrap
    def _apply_to_strips(self, layers: PatchLayers, strips: Array, side: Array) -> dict[str, Array]:
        if self.pad_with_neighbors:
            return layers(strips, side, TRAINING_STRIDE, classify=True)
        starts = range(0, strips.shape[2] - self.layout.receptive_field + 1, TRAINING_STRIDE)
        patches = jnp.stack([self._crop_patch(strips[:, :, start:]) for start in starts], 1)
        sides = jnp.repeat(side, len(starts), 0)
        outputs = layers(lax.collapse(patches, 0, 2), sides, TRAINING_STRIDE, classify=True)
        return {k: y.reshape(len(strips), 1, len(starts), *y.shape[3:]) for k, y in outputs.items()}

    @nn.nowrap
    def _crop_patch(self, receptive_fields: Array) -> Array:
        start = self.layout.center - self.layout.patch_size // 2
        patch = slice(start, start + self.layout.patch_size)
        return receptive_fields[:, patch, patch]

    @nn.nowrap
    def _apply_to_frame(self, apply_layers: Callable[..., Any], frame: Array, side: Array) -> Array:
        layout, stride, (height, width, channels) = self.layout, self.stride, frame.shape
        period = math.lcm(stride, layout.pooling_factor)
        use_strips = self.pad_with_neighbors and side.shape[1] == 1
        merge_rows = use_strips and side.shape[0] == 1 and not self.normalize_patches
        rows = _tile_axis(height, stride, period, _MAX_CHUNK_PIXELS // width if merge_rows else 1)
        columns = _tile_axis(width, stride, period, width if use_strips else 1)
        tile_shape = [layout.compute_span(axis.tile_patches, period) for axis in (rows, columns)]
        pad_before = layout.center - stride // 2
        pad_widths = [
            (pad_before, max(axis.starts[-1] + tile_size - pad_before - size, 0))
            for axis, tile_size, size in zip((rows, columns), tile_shape, frame.shape, strict=False)
        ]
        padded = jnp.pad(frame, [*pad_widths, (0, 0)])

        def extract_tile(start: Array) -> tuple[Array, Array, Array]:
            y, x = start + stride // 2
            tile_side = side[jnp.minimum(y, side.shape[0] - 1), jnp.minimum(x, side.shape[1] - 1)]
            if not self.normalize_patches:
                pixels = lax.dynamic_slice(padded, (*start, 0), (*tile_shape, channels))
                return pixels, tile_side, jnp.ones(())
            scale = jnp.maximum(tile_side[0], 1)
            x = stride // 2 + start[1] * scale if use_strips else x
            return resample_window(frame, y, x, scale, tile_shape, layout.center), tile_side, scale

        def apply_to_chunk(starts: Array) -> Array:
            pixels, sides, scales = jax.vmap(extract_tile)(starts)
            pixels = pixels if self.pad_with_neighbors else self._crop_patch(pixels)
            density: Array = apply_layers(pixels, sides, period)["density"]
            return density / scales[:, None, None] ** 2

        start_grid = np.stack(np.meshgrid(rows.starts, columns.starts, indexing="ij"), -1)
        starts = start_grid.reshape(-1, 2)
        chunk_size = _compute_group_size(len(starts), _MAX_CHUNK_PIXELS // math.prod(tile_shape))
        chunks = np.resize(starts, (-(-len(starts) // chunk_size), chunk_size, 2))
        tiles = lax.collapse(lax.map(apply_to_chunk, jnp.asarray(chunks)), 0, 2)[: len(starts)]
        tiles = tiles.reshape(
            *rows.grid_shape, *columns.grid_shape, rows.tile_patches, columns.tile_patches
        )
        density = tiles.transpose(0, 4, 1, 2, 5, 3).reshape(rows.output_size, columns.output_size)
        density = density[: rows.cell_count, : columns.cell_count]
        if self.normalize_patches and use_strips:
            return _interpolate_to_frame_grid(density, side, stride)
        return density


class _AxisTiling(NamedTuple):
    """The tiles along one axis.

    Pooling spaces a tile's patches `period` pixels apart, so a smaller stride needs one tile for
    each phase.
    """

    cell_count: int
    tile_patches: int  # The number of patches in a tile.
    phase_count: int
    starts: NDArray[np.intp]

    @property
    def grid_shape(self) -> tuple[int, int]:
        return len(self.starts) // self.phase_count, self.phase_count

    @property
    def output_size(self) -> int:
        return len(self.starts) * self.tile_patches


def _tile_axis(size: int, stride: int, period: int, max_tile_size: int) -> _AxisTiling:
    tile_patches = _compute_group_size(-(-size // period), -(-max_tile_size // period))
    starts = np.arange(0, size, tile_patches * period)[:, None] + np.arange(0, period, stride)
    return _AxisTiling(-(-size // stride), tile_patches, period // stride, starts.ravel())


def _compute_group_size(count: int, max_size: int) -> int:
    """Returns the size of the fewest equal groups, of 1 to `max_size` items, that hold `count`."""
    group_count = -(-count // max(max_size, 1))
    return -(-count // group_count)


def resample_window[ArrayType: (Floats, Array)](
    frame: ArrayType,
    y: float | Array,
    x: float | Array,
    scale: float | Array,
    shape: Sequence[int],
    center: int,
) -> ArrayType:
    """Extracts a window of `frame`, downscaled by area averaging.

    Args:
      frame: a NumPy or JAX array [H, W, C]. It is zero-padded.
      y, x: the frame pixel on which the window's pixel (`center`, `center`) is centered.
      scale: the side of a window pixel, in frame pixels.
      shape: the window's (height, width).
      center: an index into the window.
    """
    xp = frame.__array_namespace__()
    for axis, (position, size) in enumerate(zip((y, x), shape, strict=True)):
        edges = position + 0.5 + scale * (np.arange(size + 1, dtype=np.float32) - center - 0.5)
        covered = (edges[:, None] - np.arange(frame.shape[axis], dtype=np.float32)[None]).clip(0, 1)
        weights = xp.astype((covered[1:] - covered[:-1]) / scale, frame.dtype)
        frame = xp.moveaxis(xp.tensordot(weights, frame, ([1], [axis])), 0, axis)
    return frame


def _interpolate_to_frame_grid(density: Array, side: Array, stride: int) -> Array:
    """Resamples each row from its grid of downscaled patches to the frame's grid of cells."""
    rows, cells = (np.arange(size) for size in density.shape)
    scales = jnp.maximum(side[np.minimum(rows * stride + stride // 2, len(side) - 1), 0, 0], 1)
    return jax.vmap(lambda row, scale: jnp.interp(cells / scale, cells, row))(density, scales)
