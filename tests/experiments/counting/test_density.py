import numpy as np
import pytest
from acnn_jax.experiments.common.density.maps import (
    GaussianDensity,
    resize_preserving_sum,
    sum_cells,
)
from hypothesis import given
from hypothesis import strategies as st

SHAPES = st.tuples(st.integers(1, 23), st.integers(1, 23))


@pytest.mark.parametrize("points", [[(0, 0)], [(4.2, 3.1), (4.7, 3.9)], [(12.99, 8.99)], []])
@pytest.mark.parametrize("sigma", [0.01, 2, 50])
def test_density_sums_to_point_count_in_region(points, sigma):
    region = np.ones((9, 13))
    region[5:8, 2:11] = 0
    points = np.reshape(points, (-1, 2))
    density = GaussianDensity(points, np.full(len(points), sigma), region).render_map()
    assert density.sum() == pytest.approx(len(points))
    assert not density[region == 0].any()


def test_density_has_gaussian_mean_and_variance():
    points, sigmas = np.array([[30.0, 20.5]]), np.array([3.0])
    density = GaussianDensity(points, sigmas, np.ones((41, 60))).render_map()
    y, x = np.indices(density.shape) + 0.5
    assert [(density * x).sum(), (density * y).sum()] == pytest.approx([30, 20.5])
    assert (density * (x - 30) ** 2).sum() == pytest.approx(9 + 1 / 12, 1e-4)


@given(SHAPES, SHAPES, st.integers(1, 9))
def test_resizing_and_cell_sums_preserve_total(input_shape, output_shape, stride):
    values = np.random.default_rng(0).random(input_shape)
    upsampled = np.kron(values, np.ones(output_shape)) / np.prod(output_shape)
    blocks = upsampled.reshape(output_shape[0], input_shape[0], output_shape[1], input_shape[1])
    actual = resize_preserving_sum(values, output_shape)
    np.testing.assert_allclose(actual, blocks.sum((1, 3)), atol=1e-9)
    cells = sum_cells(values, stride)
    assert cells.shape == tuple(-(-size // stride) for size in input_shape)
    assert cells.sum() == pytest.approx(values.sum())
