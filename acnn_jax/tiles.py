"""Applies an image-to-image function to an image of any size, in overlapping tiles."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Float32, Int, Shaped
from numpy.typing import NDArray

OVERLAP = 64
_SMALL_TILE_SIZES = (256, 160, 96)
_THREAD_COUNT = 4  # One tile does not saturate the cores of a CPU.

type Window = tuple[slice, slice]


def compute_windows(shape: tuple[int, ...], tile_size: int) -> list[Window]:
    """Returns equal-sized, in-bounds windows that cover an image, with sides <= `tile_size`."""
    rows, columns = (_compute_slices(image_size, tile_size) for image_size in shape[:2])
    return list(itertools.product(rows, columns))


def map_tiles(
    function: Callable[..., NDArray[Any]],
    image: Shaped[np.ndarray, "H W C"],
    tile_size: int,
    *maps: Shaped[np.ndarray, "_rows _columns _Z"],
) -> Float32[np.ndarray, "H W O"]:
    """Applies `function` to overlapping tiles of `image`, and blends the outputs.

    Args:
      function: maps a tile [h, w, C], and one array [h, w, Z] for each of `maps`, to [h, w, O].
      image: the input image.
      tile_size: the maximum height and width of a tile.
      *maps: grids of equal cells that cover `image`, sampled at each pixel of a tile.

    Returns:
      The weighted average of the outputs of all tiles that contain each pixel.
    """

    def apply_to_window(window: Window) -> NDArray[Any]:
        return function(image[window], *(_crop_map(values, window, image.shape) for values in maps))

    windows = compute_windows(image.shape, tile_size)
    first_output = apply_to_window(windows[0])  # Before the threads start, to compile only once.
    blend_weights = np.outer(*map(_compute_blend_weights, first_output.shape[:2]))[..., None]
    output_sum = np.zeros((*image.shape[:2], first_output.shape[-1]), np.float32)
    weight_sum = np.zeros((*image.shape[:2], 1), np.float32)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        outputs = itertools.chain([first_output], pool.map(apply_to_window, windows[1:]))
        for window, output in zip(windows, outputs, strict=True):
            output_sum[window] += blend_weights * output
            weight_sum[window] += blend_weights
    output_sum /= weight_sum
    return output_sum


def get_cell_indices(
    pixels: Int[np.ndarray, " N"], image_size: int, cell_count: int
) -> Int[np.ndarray, " N"]:
    """Returns which of an axis's `cell_count` equal cells contains each pixel's center."""
    indices = (2 * pixels + 1) * cell_count // (2 * image_size)
    return np.asarray(np.minimum(indices, cell_count - 1))


def _crop_map(values: NDArray[Any], window: Window, image_shape: tuple[int, ...]) -> NDArray[Any]:
    rows, columns = (
        get_cell_indices(np.r_[window[axis]], image_shape[axis], values.shape[axis])
        for axis in (0, 1)
    )
    return np.asarray(values[np.ix_(rows, columns)])


def _compute_slices(image_size: int, max_tile_size: int) -> list[slice]:
    """Tiles one axis. Small images use a few fixed tile sizes, to limit recompilation."""
    limit = min(image_size, max_tile_size)
    valid_sizes = (size for size in (max_tile_size, *_SMALL_TILE_SIZES) if size <= limit)
    tile_size = max(valid_sizes, default=image_size)
    starts = range(0, image_size - tile_size, tile_size - min(OVERLAP, tile_size // 2))
    return [slice(start, start + tile_size) for start in (*starts, image_size - tile_size)]


def _compute_blend_weights(tile_size: int) -> NDArray[np.float32]:
    """Returns weights that approach zero at a tile's border, where its output lacks context."""
    border_distance = np.minimum(np.arange(tile_size), np.arange(tile_size)[::-1]) + 0.5
    return (np.minimum(border_distance / OVERLAP, 1) ** 4).astype(np.float32)
