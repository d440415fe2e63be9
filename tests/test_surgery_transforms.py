"""`adapt` and `freeze` on Linen models with lifted transforms and partitioning annotations."""

import functools

import jax
import numpy as np
import pytest
from acnn_jax.experiments.counting.patches import PatchNet
from flax import linen as nn

from acnn_jax import AdaptiveConv, SideEncoding, UsageError, adapt, freeze, manifold, plots

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((3, 4, 5, 2), np.float32)
SIDE = np.random.default_rng(1).standard_normal((3, 2), np.float32)
NAMES = (None, None, None, "model")
PARTITIONED = {
    "kernel_init": nn.with_partitioning(nn.initializers.he_normal(), NAMES),
    "bias_init": nn.with_partitioning(nn.initializers.zeros, ("model",)),
}
STACKED = {
    "variable_axes": {"params": 0},
    "split_rngs": {"params": True},
    "metadata_params": {nn.PARTITION_NAME: None},
}
SHARED = {"variable_broadcast": "params", "split_rngs": {"params": False}}


def create_random_variables(model, *inputs):
    rng = np.random.default_rng(2)
    shapes = jax.eval_shape(model.init, KEY, *inputs)
    return jax.tree.map(lambda leaf: 0.3 * rng.standard_normal(leaf.shape, "f"), shapes)


def create_scanned_model(create_conv, scan_options, side_factor=1):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, *side):
            def apply_block(conv, carry, _):
                x, side = carry
                return (conv(x, *side), tuple(side_factor * values for values in side)), None

            scan_fn = nn.scan(apply_block, length=2, **scan_options)
            return scan_fn(create_conv(2, (2, 3), name="conv"), (x, side), None)[0][0]

    return Model()


def assert_freeze_preserves_outputs(model, variables, x, side):
    frozen, frozen_variables = freeze(model, variables, x, side)
    expected = jax.jit(model.apply)(variables, x, np.tile(side, (len(x), 1)))
    actual = jax.jit(frozen.apply)(frozen_variables, x)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-4), actual, expected
    )
    assert "manifold" not in str(jax.tree.structure(frozen_variables))
    return frozen_variables["params"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conv_options", "scan_options", "side_factor"),
    [
        ({"hidden": (3,), "blocks": 2, **PARTITIONED}, STACKED, -2),
        ({"hidden": (), "use_bias": False}, STACKED, -2),
        ({"hidden": (3,)}, SHARED, 1),
    ],
)
def test_freeze_preserves_outputs_under_scan(conv_options, scan_options, side_factor):
    create_conv = functools.partial(AdaptiveConv, **conv_options)
    model = create_scanned_model(create_conv, scan_options, side_factor)
    assert_freeze_preserves_outputs(model, create_random_variables(model, X, SIDE), X, SIDE[0])


@pytest.mark.parametrize(
    ("scan_options", "message"),
    [
        (SHARED, "one constant side vector to layer 'conv'"),
        (STACKED | {"variable_axes": {"params": 1}}, "leading axes of layer 'conv'"),
    ],
)
def test_freeze_refuses_scan_without_one_kernel_per_leading_index(scan_options, message):
    model = create_scanned_model(functools.partial(AdaptiveConv, hidden=()), scan_options, -2)
    with pytest.raises(UsageError, match=message):
        freeze(model, create_random_variables(model, X, SIDE), X, SIDE[0])


@pytest.mark.slow
def test_adapt_freeze_and_sweep_support_annotated_stack():
    model = create_scanned_model(functools.partial(nn.Conv, **PARTITIONED), STACKED)
    static_variables = create_random_variables(model, X)
    adapted, variables = adapt(model, static_variables, X, SIDE, hidden=(3,))
    specs = nn.get_partition_spec(variables)["params"]["conv"]["manifold"]
    assert specs["kernel_basis"] == jax.P(None, None, *NAMES)
    assert specs["bias_basis"] == jax.P(None, None, "model")
    expected = jax.jit(model.apply)(static_variables, X)
    np.testing.assert_allclose(jax.jit(adapted.apply)(variables, X, SIDE), expected, atol=1e-5)

    variables = create_random_variables(adapted, X, SIDE)
    encoding = SideEncoding.fit({"tilt": [10, 60], "height": [2, 4]})
    params = assert_freeze_preserves_outputs(adapted, variables, X, encoding.encode([60, 3]))
    assert jax.tree.structure(params) == jax.tree.structure(static_variables["params"])
    kernels = plots.sweep(variables, encoding, values=[60]).kernels
    np.testing.assert_allclose(kernels["conv/1"][0], params["conv"]["kernel"].value[1], atol=1e-6)


@pytest.mark.slow
def test_bases_inherit_annotations_and_initial_values_are_unchanged():
    layer = AdaptiveConv(4, (2, 3), hidden=(3,), **PARTITIONED)
    variables = jax.jit(layer.init)(KEY, X, SIDE)
    specs = nn.get_partition_spec(variables)["params"]["manifold"]
    assert (specs["kernel"], specs["kernel_basis"]) == (jax.P(*NAMES), jax.P(None, *NAMES))
    assert (specs["bias"], specs["bias_basis"]) == (jax.P("model"), jax.P(None, "model"))
    expected = jax.jit(AdaptiveConv(4, (2, 3), hidden=(3,)).init)(KEY, X, SIDE)
    jax.tree.map(np.testing.assert_array_equal, nn.unbox(variables), expected)
    assert assert_freeze_preserves_outputs(layer, variables, X, SIDE[0])["kernel"].names == NAMES


def test_basis_inherits_explicit_sharding():
    kernel_init = functools.partial(nn.initializers.ones, out_sharding=jax.P(*NAMES))
    options = {"hidden": (), "kernel_init": nn.with_partitioning(kernel_init, NAMES)}
    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        params = nn.unbox(jax.jit(lambda: manifold.init(KEY, 2, (1, 1, 2, 4), **options))())
    assert params["kernel_basis"].sharding.spec == jax.P(None, *NAMES)


@pytest.mark.parametrize(
    ("wrap_layer", "wrapper_name"),
    [
        (nn.WeightNorm, "WeightNorm"),
        (lambda conv: functools.partial(nn.SpectralNorm(conv), update_stats=False), "SpectralNorm"),
        (
            lambda conv: functools.partial(
                nn.map_variables(lambda conv, x: conv(x), "params", init=conv.is_initializing()),
                conv,
            ),
            "a transform",
        ),
    ],
)
def test_adapt_refuses_only_layers_with_transformed_weights(wrap_layer, wrapper_name):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Conv(2, (1, 1), name="plain")(wrap_layer(nn.Conv(2, (1, 1), name="inner"))(x))

    variables = create_random_variables(Model(), X)
    with pytest.raises(UsageError, match=f"'inner' cannot be adapted .* inside {wrapper_name}"):
        adapt(Model(), variables, X, SIDE)
    assert (
        "manifold" in adapt(Model(), variables, X, SIDE, "plain", hidden=())[1]["params"]["plain"]
    )


def test_freeze_refuses_adaptive_layer_with_normalized_weights():
    model = nn.WeightNorm(AdaptiveConv(2, (1, 1), hidden=()))
    with pytest.raises(UsageError, match="inside WeightNorm"):
        freeze(model, create_random_variables(model, X, SIDE), X, SIDE[0])


@pytest.mark.slow
def test_freeze_preserves_outputs_of_counting_patch_network():
    model = PatchNet(("adaptive",) * 2, (2, 2), (3,), 4, True, False, 1.0)
    image = np.random.default_rng(3).random((2, 8, 12, 1), np.float32)
    variables = create_random_variables(model, image, SIDE[:2])
    assert_freeze_preserves_outputs(model, variables, image, SIDE[0])
