import jax
import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.counting import patches, ridge
from flax.traverse_util import flatten_dict
from numpy.lib.stride_tricks import sliding_window_view
from reference import manifold_features

from acnn_jax import UsageError
from acnn_jax.data.sources import ArraySource, Dataset
from acnn_jax.variables import count_parameters


def create_network(variant, **model_overrides):
    """Returns a variant's model and the shapes of its parameters."""
    overrides = {f"model.{key}": value for key, value in model_overrides.items()}
    config = load_config(f"counting:{variant}", overrides)
    model, channels = load_task(config).model, 3 if config.data.colour else 1
    image, side = np.zeros((1, 16, 16, channels), "f"), np.zeros((1, len(config.data.side)), "f")
    return model, jax.eval_shape(model.init, jax.random.key(0), image, side)["params"]


def count_elements(params):
    return count_parameters({"params": params})


def draw_params(shapes, rng):
    def draw_leaf(leaf):
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 20
        return (rng.normal(size=leaf.shape) * np.sqrt(2 / fan_in)).astype("f")

    return jax.tree.map(draw_leaf, shapes)


@pytest.mark.parametrize(
    ("variant", "layer_counts", "total"),
    [
        ("cnn", [1_664, 102_464, 2_654_720, 41_553, 82, 419_985, 1_312], 3_221_780),
        ("acnn_v3", [34_572, 1_051_372, 1_327_616, 41_553, 82, 210_033, 1_312], 2_666_540),
    ],
)
def test_parameter_counts_match_table_1(variant, layer_counts, total):
    params = create_network(variant)[1]["layers"]
    layers = [params["stage_0"], params["stage_1"], *params["density"].values()]
    assert list(map(count_elements, [*layers, *params["people"].values()])) == layer_counts
    assert count_elements(params) == total


def test_other_networks_have_expected_parameters():
    assert count_elements(create_network("mcnn")[1]) == 127_953
    first_dense = create_network("acnn_ahp")[1]["layers"]["density"]["Dense_0"]
    assert first_dense["kernel"].shape == (9 * 9 * 32, 512)
    adaptive, static = (create_network(variant)[1] for variant in ("best", "best_static"))
    assert count_elements(static) == pytest.approx(count_elements(adaptive), 0.03)
    assert any("manifold" in path for path in flatten_dict(adaptive))
    assert not any("manifold" in path for path in flatten_dict(static))


def compute_reference_density(model, params, frame, y, x, side):
    """Returns the density at (y, x) from that patch alone, in float64."""
    stage_count = len(model.filters)
    margin = 2 * (2**stage_count - 1) if model.pad_with_neighbors else 0
    radius = 2 ** (stage_count + 2)
    size = 9 * 2**stage_count + 2 * margin if model.pad_with_neighbors else 2 * radius + 1
    padded = np.pad(4 * (frame.astype(float) - 0.5), [(200, 200), (200, 200), (0, 0)])
    maps = padded[200 + y - radius - margin :, 200 + x - radius - margin :][:size, :size]
    for stage, mode in enumerate(model.conditioning):
        weights = params["layers"][f"stage_{stage}"]["conv"]["conv"]
        weights = weights.get("manifold", weights)
        kernel, bias = weights["kernel"], weights["bias"]
        if mode == "adaptive":
            coefficients = manifold_features(weights["hidden"], side)
            kernel = kernel + np.tensordot(coefficients, weights["kernel_basis"], 1)
            bias = bias + coefficients @ weights["bias_basis"]
        if mode == "channels":
            maps = np.dstack([maps, np.tile(side, (*maps.shape[:2], 1))])
        maps = maps if model.pad_with_neighbors else np.pad(maps, [(2, 2), (2, 2), (0, 0)])
        windows = sliding_window_view(maps, (5, 5), (0, 1))
        maps = np.maximum(np.tensordot(windows, kernel, ([3, 4, 2], [0, 1, 2])) + bias, 0)
        squares = sliding_window_view(np.pad(maps**2, [(0, 0), (0, 0), (2, 2)]), 5, 2)
        maps = maps / (1 + 0.1 * squares.mean(-1)) ** 0.75
        for axis in (0, 1):
            maps = np.maximum.reduceat(maps, np.arange(0, maps.shape[axis], 2), axis)
    assert maps.shape[:2] == (9, 9)
    values = maps.swapaxes(0, 1).ravel()
    for index, layer in enumerate(params["layers"]["density"].values()):
        values = (np.maximum(values, 0) if index else values) @ layer["kernel"] + layer["bias"]
    return values[0]


@pytest.mark.parametrize(
    ("variant", "stride", "side_shape", "padding"),
    [
        ("acnn_v3", 8, (19, 1, 1), "neighbours"),
        ("acnn_v3", 3, (19, 1, 1), "neighbours"),
        ("acnn_v2", 4, (19, 26, 1), "neighbours"),
        ("acnn_v1", 8, (19, 1, 1), "zeros"),
        ("cnnx", 4, (19, 1, 1), "neighbours"),
        ("cnn", 2, (19, 1, 1), "neighbours"),
        ("acnn_ah", 4, (1, 1, 2), "neighbours"),
        ("acnn_ahp", 16, (19, 1, 3), "zeros"),
    ],
)
def test_frame_output_matches_per_patch_reference(
    variant, stride, side_shape, padding, monkeypatch
):
    monkeypatch.setattr(patches, "_MAX_CHUNK_PIXELS", 300 if variant == "cnn" else 12_000)
    filters = (6, 7, 3) if "_ah" in variant else (6, 7)
    model, shapes = create_network(
        variant, stride=stride, padding=padding, filters=filters, hidden=(3, 2), density_scale=1
    )
    rng = np.random.default_rng(0)
    params = draw_params(shapes, rng)
    frames, sides = rng.random((2, 19, 26, 1), "f"), rng.normal(size=(2, *side_shape))
    actual = jax.jit(model.apply)({"params": params}, frames, sides.astype("f"))["density"][1]
    side = np.broadcast_to(sides[1], (19, 26, side_shape[-1]))
    side = np.pad(side, [(0, 9), (0, 9), (0, 0)], "edge")
    rows, columns = (np.arange(0, size, stride) + stride // 2 for size in (19, 26))
    expected = [
        [compute_reference_density(model, params, frames[1], y, x, side[y, x]) for x in columns]
        for y in rows
    ]
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("padding", ["neighbours", "zeros"])
def test_strip_output_matches_per_patch_reference(padding):
    model, shapes = create_network("acnn_v3", filters=(6, 7), padding=padding, density_scale=1)
    rng = np.random.default_rng(0)
    params, strips = draw_params(shapes, rng), rng.random((2, 48, 64, 1), "f")
    sides = np.c_[[0.3, -1]]
    outputs = jax.jit(model.apply, static_argnums=3)({"params": params}, strips, sides, True)
    expected = [
        compute_reference_density(model, params, strips[1], 22, x, sides[1]) for x in (22, 30, 38)
    ]
    np.testing.assert_allclose(outputs["density"][1, 0], expected, atol=1e-4)
    assert outputs["people"].shape == (2, 1, 3, 16)


@pytest.mark.parametrize(
    ("padding", "exact_cells"), [("neighbours", np.s_[::3]), ("zeros", np.s_[:])]
)
def test_normalized_patches_match_downscaled_frame(padding, exact_cells):
    model, shapes = create_network(
        "normalised", filters=(6, 7), padding=padding, density_scale=1, stride=8
    )
    rng = np.random.default_rng(0)
    params, frame = draw_params(shapes, rng), rng.random((20, 60, 1), "f")
    outputs = jax.jit(model.apply)({"params": params}, frame[None], np.full((1, 20, 1, 1), 3, "f"))
    padded = np.pad(frame, [(99, 99), (99, 99), (0, 0)], constant_values=0.5)
    expected = []
    for x in range(4, 64, 8):
        window = padded[99 + 12 - 67 :, 99 + x - 67 :][:144, :144]
        downscaled = window.reshape(48, 3, 48, 3, 1).mean((1, 3))
        expected.append(compute_reference_density(model, params, downscaled, 22, 22, None) / 9)
    actual = outputs["density"][0, 1]
    np.testing.assert_allclose(actual[exact_cells], expected[exact_cells], atol=1e-5)


@pytest.mark.parametrize(
    ("variant", "channels", "cell_shape"), [("mcnn", 1, (6, 10)), ("best", 3, (3, 5))]
)
def test_whole_frame_network_outputs_partial_cells(variant, channels, cell_shape):
    model, params = create_network(variant)
    image, side = np.zeros((2, 21, 37, channels), "f"), np.zeros((2, 21, 1, 1), "f")
    outputs = jax.eval_shape(model.apply, {"params": params}, image, side)
    assert outputs["density"].shape == (2, *cell_shape)


@pytest.mark.parametrize("count_weight", [0.0, 3.0])
def test_patch_loss_adds_weighted_absolute_count_error(count_weight):
    overrides = {"model.count_weight": count_weight, "model.density_scale": 10}
    task = load_task(load_config("counting:cnn", overrides))
    # The scaled errors are (2, -2, 5), whose weighted sum is 0, and (-1, -4, 2), whose is -1.
    batch = {
        "density": np.full((2, 1, 3), 0.5),
        "weight": np.array([[[1, 1, 0]], [[1, 0.5, 1]]]),
        "people": np.zeros((2, 1, 3), int),
    }
    density = np.array([[[0.7, 0.3, 1.0]], [[0.4, 0.1, 0.7]]])
    actual = task.loss({"density": density, "people": np.zeros((2, 1, 3, 16))}, batch)
    squared_errors, cross_entropies = np.array([8, 13]), np.array([2, 2.5]) * np.log(16)
    expected = (squared_errors + 0.05 * cross_entropies + count_weight * np.array([0, 1])) / 3
    np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("cnn", "data.sigma", -1.0),
        ("cnn", "data.scale", -1.0),
        ("cnn", "data.crop", (8,)),
        ("cnn", "data.zooms", (0.0,)),
        ("cnn", "data.bands", (4,)),
        ("cnn", "model.filters", (8,)),
        ("cnn", "model.padding", "edge"),
        ("cnn", "model.stride", 33),
        ("best", "model.blocks", 5),
        ("best", "data.colour", False),
    ],
)
def test_invalid_config_value_raises_usage_error(variant, key, value):
    with pytest.raises(UsageError, match=f"config.{key} must") as error:
        load_task(load_config(f"counting:{variant}", {key: value}))
    assert f"got {value!r}" in str(error.value)


def test_lbp_codes_mark_brighter_neighbors():
    image = np.zeros((1, 11, 12, 1), "f")
    image[0, 5, 6] = 1
    codes = np.asarray(ridge.compute_lbp_codes(image))[:, 0] - np.reshape([0, 256, 512], (3, 1, 1))
    for radius_codes, radius in zip(codes, (1, 2, 4), strict=True):
        neighborhood = radius_codes[5 - radius :: radius, 6 - radius :: radius][:3, :3]
        assert neighborhood.tolist() == [[16, 32, 64], [8, 0, 128], [4, 2, 1]]
        assert radius_codes.sum() == 255


def test_ridge_penalty_minimizes_blocked_cross_validation_error():
    rng = np.random.default_rng(0)
    textured_rows = rng.integers(2, 24, 15)
    is_textured = np.arange(24)[:, None, None] < textured_rows[:, None, None, None]
    images = rng.random((15, 24, 24, 1), "f") * is_textured
    counts = textured_rows + rng.normal(0, 4, 15)
    train = ArraySource(
        {"image": images, "areas": np.ones((15, 1, 24, 24)), "counts": np.c_[counts]}
    )
    variables = ridge.PatternRidge().fit(None, Dataset("noise", "", None, train, None, None))

    codes = np.asarray(ridge.compute_lbp_codes(images)).swapaxes(0, 1)
    histograms = np.array([np.bincount(frame.ravel(), minlength=768) for frame in codes])

    def solve_ridge(rows, penalty):
        x = histograms[rows]
        return x.T @ np.linalg.solve(x @ x.T + penalty * np.eye(len(x)), counts[rows])

    def compute_validation_error(penalty):
        folds = [np.arange(15) // 3 == fold for fold in range(5)]
        predicted = np.concatenate([histograms[f] @ solve_ridge(~f, penalty) for f in folds])
        return abs(predicted - counts).mean()

    penalty = min(np.logspace(2, 9, 29), key=compute_validation_error)
    assert 1e2 < penalty < 1e9
    expected = solve_ridge(np.arange(15), penalty)
    np.testing.assert_allclose(variables["params"]["weights"], expected, 1e-4, atol=1e-9)
