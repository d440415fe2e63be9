import functools

import jax
import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_task
from acnn_jax.experiments.digits.config import VARIANTS
from acnn_jax.experiments.digits.models import FIRST_LAYER
from flax import linen as nn

from acnn_jax import UsageError, experiments
from acnn_jax.training.optimizer import create_optimizer
from acnn_jax.variables import count_parameters

IMAGE = np.random.default_rng(0).random((2, 28, 28, 1), np.float32)
SIDE = np.array([[-1.0], [0.5]], np.float32)


def create_model(variant):
    return load_task(experiments.load_config(f"digits:{variant}")).model


def count_variant_parameters(variant):
    return count_parameters(
        jax.eval_shape(create_model(variant).init, jax.random.key(0), IMAGE, SIDE)
    )


def initialize_params(config):
    return jax.jit(load_task(config).model.init)(jax.random.key(0), IMAGE, SIDE)["params"]


@pytest.mark.parametrize(
    ("variant", "expected_count"),
    [
        ("cnn_2conv", 113_386),
        ("cnnx_2conv", 113_674),
        ("acnn_2conv", 105_712),
        ("cnn_4conv", 131_882),
        ("cnnx_4conv", 132_170),
        ("acnn_4conv", 124_208),
    ],
)
def test_parameter_count_matches_table_5(variant, expected_count):
    assert count_variant_parameters(variant) == expected_count


def test_best_is_small_and_static_baseline_has_matching_size():
    assert count_variant_parameters("best") <= 300_000
    assert count_variant_parameters("best_static") == pytest.approx(
        count_variant_parameters("best"), rel=0.005
    )


@pytest.mark.parametrize("stages", [[["VALID"], ["VALID"]], [["SAME", "VALID"], ["SAME", "VALID"]]])
def test_cropped_network_equals_uncropped_reference(stages):
    model = create_model(f"cnn_{2 * len(stages[0])}conv")
    variables = jax.jit(model.init)(jax.random.key(0), IMAGE, SIDE)
    params = variables["params"]
    layers = iter(
        [params["ConditionedConv_0"]["conv"], *(params.get(f"Conv_{index}") for index in range(3))]
    )
    x = 2 * IMAGE - 1
    for paddings in stages:
        for padding in paddings:
            x = nn.relu(nn.Conv(32, (3, 3), padding=padding).apply({"params": next(layers)}, x))
        x = nn.max_pool(x, (2, 2), (2, 2))
    x = nn.relu(nn.Dense(128).apply({"params": params["Dense_0"]}, x.reshape(2, -1)))
    expected = nn.Dense(10).apply({"params": params["Dense_1"]}, x)
    np.testing.assert_allclose(jax.jit(model.apply)(variables, IMAGE, SIDE), expected, atol=1e-4)


def test_threshold_init_sets_only_center_taps():
    params = initialize_params(experiments.load_config("digits:cnn_2conv"))[FIRST_LAYER]["conv"]
    expected = np.zeros((3, 3, 1, 32))
    expected[1, 1] = np.sqrt(2)
    np.testing.assert_allclose(abs(params["kernel"]), expected, rtol=1e-6)
    assert np.all(params["bias"] != 0)


def test_disabled_threshold_init_gives_he_normal_kernel_and_zero_bias():
    config = experiments.load_config("digits:cnn_2conv_plain", {"model.filters": (256, 4)})
    params = initialize_params(config)[FIRST_LAYER]["conv"]
    assert np.all(params["kernel"] != 0)
    np.testing.assert_allclose(params["kernel"].std(), np.sqrt(2 / 9), rtol=0.05)
    np.testing.assert_array_equal(params["bias"], 0)


def test_first_layer_rate_factor_scales_only_first_layer_updates():
    def compute_updates(variant):
        config = experiments.load_config(f"digits:{variant}")
        task = load_task(config)
        shapes = jax.eval_shape(task.model.init, jax.random.key(0), IMAGE, SIDE)["params"]
        params = gradients = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
        optimizer = create_optimizer(
            config.optimizer, config.steps, task.training.precondition_updates
        )
        return jax.jit(lambda: optimizer.update(gradients, optimizer.init(params), params)[0])()

    actual, expected = compute_updates("cnnrate_2conv_plain"), compute_updates("cnn_2conv_plain")
    assert all(np.all(update != 0) for update in jax.tree.leaves(expected))
    expected[FIRST_LAYER] = jax.tree.map(lambda update: 10 * update, expected[FIRST_LAYER])
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), actual, expected)


@pytest.mark.parametrize("factor", [0.0, -1.0])
def test_non_positive_first_layer_rate_factor_raises_usage_error(factor):
    overrides = {"model.first_layer_rate_factor": factor}
    with pytest.raises(UsageError, match=f"first_layer_rate_factor must be positive, got {factor}"):
        load_task(experiments.load_config("digits:cnnrate_2conv_plain", overrides))


@pytest.mark.parametrize("suffix", ["2conv", "4conv", "2conv_plain", "4conv_plain"])
def test_shuffled_control_differs_from_acnn_in_one_key(suffix):
    shuffled, acnn = (
        experiments.load_config(f"digits:{name}_{suffix}").to_dict()
        for name in ("shuffled", "acnn")
    )
    assert not acnn["shuffle_side"]
    assert shuffled == acnn | {"shuffle_side": True}


@pytest.mark.parametrize("suffix", ["2conv_plain", "4conv_plain"])
def test_first_layer_rate_control_differs_from_cnn_in_one_key(suffix):
    cnnrate, cnn = (
        experiments.load_config(f"digits:{name}_{suffix}").to_dict() for name in ("cnnrate", "cnn")
    )
    assert cnnrate == cnn | {"model": cnn["model"] | {"first_layer_rate_factor": 10.0}}


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name.endswith("_plain")])
def test_plain_variant_uses_adamw_without_threshold_init(variant):
    config = experiments.load_config(f"digits:{variant}")
    base_model = create_model(variant.removesuffix("_plain").replace("cnnrate", "cnn"))
    assert config.optimizer.name == "adamw"
    assert base_model.threshold_init
    assert load_task(config).model == base_model.clone(threshold_init=False)


@pytest.mark.slow
def test_bundled_model_matches_published_scores(real_data, published):
    result = experiments.evaluate("digits", real_data / "mnist")
    expected = published("digits-best")["rows"][0]["runs"][0]["scores"]
    assert result["samples"] == 90_000
    assert result["error_percent"] == pytest.approx(expected["error_percent"], abs=0.01)
    assert result["blind"]["error_percent"] == pytest.approx(
        expected["blind"]["error_percent"], abs=0.01
    )


@pytest.mark.slow
def test_short_run_learns_mnist(real_data, tmp_path):
    overrides = {"data.source": str(real_data / "mnist"), "steps": 400}
    result = experiments.train("digits:acnn_2conv", tmp_path, overrides).evaluate(
        split="validation"
    )
    assert result["error_percent"] < 17
    assert result["blind"]["error_percent"] < result["error_percent"] + 0.5
    assert result["by_side"]["noise"]["0"]["error_percent"] < 4
