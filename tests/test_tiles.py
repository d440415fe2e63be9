import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from acnn_jax.tiles import compute_windows, map_tiles


@given(st.integers(1, 300), st.integers(1, 300))
def test_pointwise_function_is_exact_and_receives_one_tile_shape(height, width):
    image, tile_shapes = np.random.default_rng(0).random((height, width, 3), np.float32), set()
    actual = map_tiles(lambda tile: tile_shapes.add(tile.shape) or 2 * tile[..., :2], image, 100)
    np.testing.assert_allclose(actual, 2 * image[..., :2], rtol=1e-5)
    assert tile_shapes == {
        (*(96 if 96 <= size < 100 else min(size, 100) for size in (height, width)), 3)
    }


def test_mixed_image_sizes_use_four_tile_sizes():
    tile_sizes = {compute_windows((size, 1), 384)[0][0].stop for size in range(96, 900)}
    assert tile_sizes == {96, 160, 256, 384}


@pytest.mark.parametrize("width", [129, 192, 193, 333])
def test_tile_border_artifacts_are_blended_out(width):
    def apply_box_blur(image):
        return scipy.ndimage.uniform_filter(image, (9, 9, 1), mode="constant")

    image = np.ones((200, width, 1), np.float32)
    np.testing.assert_allclose(map_tiles(apply_box_blur, image, 128)[8:-8, 8:-8], 1, atol=1 / 255)


@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 40), st.integers(1, 40))
def test_tile_receives_map_values_at_its_pixels(row_count, column_count, cell_height, cell_width):
    values = np.random.default_rng(0).random((row_count, column_count, 2), np.float32)
    expected = values.repeat(cell_height, 0).repeat(cell_width, 1)
    actual = map_tiles(lambda tile, side: side, np.zeros_like(expected), 100, values)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
