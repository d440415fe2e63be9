import jax
import numpy as np
import pytest
import scipy.signal
import scipy.special
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.common.image_metrics import compute_psnr
from acnn_jax.experiments.deconvolution import paper, pseudo_inverse, radius_estimator
from acnn_jax.experiments.deconvolution.blur import BLUR_FAMILIES
from acnn_jax.experiments.deconvolution.config import CLASSICAL, VARIANTS
from acnn_jax.experiments.deconvolution.spectra import OPPONENT_BASIS
from flax.traverse_util import flatten_dict
from sklearn.ensemble import RandomForestRegressor

from acnn_jax.training.optimizer import create_optimizer
from acnn_jax.training.step import create_train_state


def trace_model(variant):
    """Returns the model, its abstract variables, and the inputs that were traced."""
    config = load_config(f"deconvolution:{variant}")
    image = np.ones((2, 37, 53, 3), np.float32)
    side = np.ones((2, len(config.data.side)), np.float32)
    model = load_task(config).model
    output, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), image, side)
    assert output.shape == image.shape
    return model, variables, image, side


def count_non_norm_parameters(variant):
    params = flatten_dict(trace_model(variant)[1]["params"])
    return sum(p.size for path, p in params.items() if not path[0].endswith("_norm"))


def apply_initialized_network(variant, overrides):
    """Returns the untrained network's outputs on the test split, and that split as a batch."""
    config = load_config(f"deconvolution:{variant}", overrides)
    task = load_task(config)
    data = task.load_data(config.data.source)
    batch = data.test.batch(np.arange(len(data.test)), np.random.default_rng(0))
    batch["side"] = data.side.encode(batch["side"])
    random_variables = create_train_state(task, config, batch).variables
    variables = task.training.initialize_variables(random_variables, data)
    return jax.jit(task.model.apply)(variables, batch["image"], batch["side"]), batch


@pytest.mark.parametrize(
    ("variant", "count"),
    [
        ("acnn", 196_704),
        ("cnn", (121 * 3 + 1) * 38 + (121 * 38 + 1) * 38 + 38 * 3),
        ("cnnx", (121 * 4 + 1) * 38 + (121 * 38 + 1) * 38 + 38 * 3),
    ],
)
def test_paper_networks_have_published_sizes_and_use_fft(variant, count):
    assert count_non_norm_parameters(variant) == count
    model, variables, image, side = trace_model(variant)
    hlo = jax.jit(model.apply).lower(variables, image, side).as_text()
    assert "stablehlo.fft" in hlo
    assert "stablehlo.convolution" not in hlo


@pytest.mark.parametrize("variant", ["best", "demo"])
def test_static_baseline_matches_parameter_count(variant):
    count = count_non_norm_parameters(variant)
    assert count <= 1_000_000
    assert count_non_norm_parameters(f"{variant}_static") == pytest.approx(count, rel=0.02)


@pytest.mark.parametrize("variant", ["radius_noise", "gaussian", "motion"])
def test_psf_generator_maps_multiple_side_values_by_name(variant, small_overrides):
    config = load_config(f"deconvolution:{variant}", {"data.crop": 48, "data.test_crop": 48})
    data = load_task(config).load_data(str(small_overrides["data.source"]))
    side = data.test.batch(np.array([1]), np.random.default_rng(0))["side"]
    expected = BLUR_FAMILIES[config.data.blur].compute_psf(data.test.degradations[1])
    np.testing.assert_allclose(
        trace_model(variant)[0].psf_generator(data.side.encode(side))[0], expected, atol=1e-5
    )


def test_only_classical_methods_define_fit():
    tasks = {variant: load_task(load_config(f"deconvolution:{variant}")) for variant in VARIANTS}
    expected = {*CLASSICAL, "frontier_wiener", "frontier_colour_wiener"}
    assert {variant for variant, task in tasks.items() if task.fit} == expected


@pytest.mark.parametrize(
    ("variant", "radii"), [("acnn", [7.0]), ("cnn", [6.0, 7.0]), ("cnnx", [7.0])]
)
def test_initialized_network_applies_pseudo_inverse(variant, radii, small_overrides, monkeypatch):
    monkeypatch.setattr(pseudo_inverse, "_CALIBRATION_BATCH_COUNT", 4)
    overrides = {
        "data.train.radius": (6, 7) if variant == "cnn" else (3, 7, 11),
        "data.test.radius": 7,
    }
    outputs, batch = apply_initialized_network(variant, small_overrides | overrides)
    restored = outputs[0]

    psfs = np.float32([BLUR_FAMILIES["disk"].compute_psf({"radius": radius}) for radius in radii])
    inverse = np.moveaxis(pseudo_inverse.compute_pseudo_inverse(psfs, 121), 0, -1)
    planes = np.pad(
        (batch["image"][0] - 0.5) @ OPPONENT_BASIS.T, [(60, 60), (60, 60), (0, 0)], "edge"
    )
    expected = scipy.signal.fftconvolve(planes, inverse, "valid", (0, 1)) @ OPPONENT_BASIS + 0.5
    error, input_error = (
        abs(x - expected.clip(0, 1)).mean() for x in (restored, batch["image"][0])
    )
    assert error < min(0.01, input_error / 2)


@pytest.mark.slow
def test_midpoint_smoothing_improves_psnr_between_training_radii(monkeypatch):
    monkeypatch.setattr(pseudo_inverse, "_CALIBRATION_BATCH_COUNT", 4)
    overrides = {"data.crop": 48, "data.test_crop": 48, "data.test.radius": 5, "model.taps": 41}

    def compute_mean_psnr(smoothing):
        restored, batch = apply_initialized_network(
            "acnn_3radii", overrides | {"model.midpoint_smoothing": smoothing}
        )
        return compute_psnr(restored, batch["sharp"]).mean()

    assert compute_mean_psnr(4.0) > compute_mean_psnr(0.0) + 1


def test_piecewise_linear_logit_inverts_sigmoid():
    x, (thresholds, signs, weights) = (
        np.linspace(0.02, 0.98, 50),
        pseudo_inverse.fit_piecewise_linear_logit(),
    )
    units = jax.nn.leaky_relu(signs * (x[:, None] - 0.5 - thresholds), paper.NEGATIVE_SLOPE)
    np.testing.assert_allclose(scipy.special.expit(units @ weights), x, atol=0.015)


@pytest.mark.parametrize("variant", ["acnn", "cnn"])
def test_preconditioned_updates_have_near_zero_dc_gain(variant):
    params = trace_model(variant)[1]["params"]
    updates = paper.precondition_updates(
        jax.tree.map(lambda p: np.ones(p.shape, np.float32), params)
    )
    filter_updates = [update for update in jax.tree.leaves(updates) if 121 in update.shape]
    assert len(filter_updates) == (4 if variant == "acnn" else 2)
    for update in filter_updates:
        assert abs(update.sum(update.shape.index(121))).max() < 0.05 < 10 * abs(update).max()


@pytest.mark.parametrize(("variant", "bias_path"), [("acnn", "conv/manifold"), ("cnn", "conv")])
def test_optimizer_freezes_only_fixed_biases_before_batch_norms(variant, bias_path):
    config = load_config(f"deconvolution:{variant}", {"model.taps": 13})
    task, inputs = load_task(config), np.ones((1, 4, 4, 3), np.float32)
    shapes = jax.eval_shape(task.model.init, jax.random.key(0), inputs, np.ones((1, 1), np.float32))
    params = gradients = jax.tree.map(lambda x: np.ones(x.shape, np.float32), shapes["params"])
    optimizer = create_optimizer(config.optimizer, config.steps, task.training.precondition_updates)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
    updates = flatten_dict(updates, sep="/")
    frozen_paths = {path for path, update in updates.items() if not np.any(update)}
    assert frozen_paths == {f"{layer}/{bias_path}/bias" for layer in ("vertical", "horizontal")}
    for layer in ("vertical", "horizontal", "fusion"):
        assert np.all(updates[f"{layer}_norm/bias"])


@pytest.mark.parametrize("target_shape", [(), (2,)])
def test_array_forest_matches_scikit_learn(target_shape):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 7)).astype(np.float32)
    targets = rng.normal(size=(200, *target_shape))
    forest = RandomForestRegressor(5, random_state=0).fit(features[:200], targets)
    values = jax.jit(radius_estimator.predict_per_tree)(
        radius_estimator.convert_forest_to_arrays(forest), features[200:]
    ).mean(1)
    np.testing.assert_allclose(values.squeeze(), forest.predict(features[200:]), atol=1e-5)
