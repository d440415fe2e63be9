import io

import jax
import numpy as np
import pytest
from flax import linen as nn
from PIL import Image
from sklearn.decomposition import PCA

from acnn_jax import AdaptiveConv, SideEncoding, UsageError, freeze, plots
from acnn_jax.plots.filter_plots import select_most_varying_filters

ENCODING = SideEncoding.fit({"tilt $^$": [10, 20, 60], "camera": ["a", "$b^$"]})
X = np.ones((1, 9, 6, 2), np.float32)


class TwoLayerModel(nn.Module):
    @nn.compact
    def __call__(self, x, side):
        x = AdaptiveConv(3, (7, 1), hidden=(4,), name="long")(x, side)
        return AdaptiveConv(3, (1, 1), hidden=(4,), name="pointwise")(x, nn.Dense(2)(side))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(TwoLayerModel().init)(jax.random.key(0), X, np.zeros((1, 3)))


@pytest.fixture(scope="module")
def sweep(variables):
    return plots.sweep(
        variables, ENCODING, at={"camera": "a"}, trained=[10, 20, 60], model=TwoLayerModel(), x=X
    )


def test_sweep_kernels_match_frozen_model(variables, sweep):
    _, static_variables = freeze(TwoLayerModel(), variables, X, ENCODING.encode([60, 1]))
    assert sweep.select_layer() == "long"
    for name, kernels in sweep.kernels.items():
        np.testing.assert_allclose(
            kernels[-1], static_variables["params"][name]["kernel"], atol=1e-6
        )


def test_projection_matches_pca_and_marks_training_values(sweep):
    pca = PCA(2).fit(flat_kernels := sweep.kernels["long"].reshape(25, -1))
    axes = plots.projection(sweep).axes[0]
    points, training_points = (
        np.asarray(collection.get_offsets()) for collection in axes.collections
    )
    np.testing.assert_allclose(abs(points), abs(pca.transform(flat_kernels)), atol=1e-4)
    np.testing.assert_allclose(training_points[[0, 2]], points[[0, -1]], atol=1e-4)
    assert f"{pca.explained_variance_ratio_[0]:.1%}" in axes.get_xlabel()


def test_responses_dc_gain_equals_sum_of_taps(sweep):
    weights, gains = (axes.lines[0].get_ydata() for axes in plots.responses(sweep).axes[:2])
    assert (len(weights), gains[0]) == (7, pytest.approx(abs(weights.sum()), rel=1e-4))


@pytest.mark.parametrize(
    ("window", "expected_shape"), [((5,), (1, 5)), ((3, 2), (3, 2)), ((4, 3, 5), (4, 5))]
)
def test_filter_selection_returns_highest_variance_filter(window, expected_shape):
    kernels = np.ones((6, *window, 3, 4))
    kernels[2, ..., 1, 3] = 5
    names, images = select_most_varying_filters(kernels, 1)
    assert (names, images.shape, images.max()) == (["in 1, out 3"], (1, 6, *expected_shape), 5)


def test_plots_render_labels_that_contain_mathtext_characters(variables, sweep, tmp_path):
    camera_sweep = plots.sweep(variables, ENCODING, "camera", model=TwoLayerModel(), x=X)
    figures = plots.filters(sweep, "pointwise"), plots.grid(sweep, "camera"), plots.strengths(sweep)
    for figure in (*figures, plots.projection(camera_sweep), plots.responses(sweep)):
        figure.savefig(buffer := io.BytesIO(), dpi=30)
        assert np.asarray(Image.open(buffer)).std() > 5
    plots.animation(camera_sweep).save(tmp_path / "filters.gif", "pillow", dpi=30)
    assert Image.open(tmp_path / "filters.gif").n_frames == 2


def test_invalid_layer_raises_usage_error(sweep):
    with pytest.raises(UsageError, match="layer must be one of long, pointwise, got 'short'"):
        plots.filters(sweep, "short")


def test_invalid_side_name_raises_usage_error(variables, sweep):
    with pytest.raises(UsageError, match=r"name must be one of .* got 'height'"):
        plots.sweep(variables, ENCODING, "height")
    with pytest.raises(UsageError, match=r"other must be one of .* got 'height'"):
        plots.grid(sweep, "height")


def test_static_variables_raise_usage_error():
    with pytest.raises(UsageError, match="variables must contain an adaptive convolution"):
        plots.sweep({"params": {}}, ENCODING)
