import functools

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
import reference
from flax import linen as nn

from acnn_jax import AdaptiveConv, AdaptiveConvTranspose, manifold

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((3, 7, 6, 4), np.float32)
SIDE = np.random.default_rng(1).standard_normal((3, 2), np.float32)
MASK = np.random.default_rng(2).integers(2, size=(3, 2, 4, 6))


def create_random_variables(layer, x, side):
    rng = np.random.default_rng(3)
    shapes = jax.eval_shape(layer.init, KEY, x, side)
    return jax.tree.map(lambda leaf: jnp.asarray(rng.normal(size=leaf.shape), leaf.dtype), shapes)


def test_adaptive_conv_equals_linear_combination_of_static_convolutions():
    layer, static = AdaptiveConv(5, (3, 2), hidden=(4, 3)), nn.Conv(5, (3, 2))
    variables = create_random_variables(layer, X, SIDE)
    params = variables["params"]["manifold"]
    features = reference.manifold_features(params["hidden"], SIDE)
    expected = static.apply({"params": {"kernel": params["kernel"], "bias": params["bias"]}}, X)
    for weight, kernel, bias in zip(
        features.T, params["kernel_basis"], params["bias_basis"], strict=True
    ):
        expected += weight[:, None, None, None] * static.apply(
            {"params": {"kernel": kernel, "bias": bias}}, X
        )
    np.testing.assert_allclose(layer.apply(variables, X, SIDE), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("adaptive_class", "static_class", "options"),
    [
        (AdaptiveConv, nn.Conv, {}),
        (AdaptiveConv, nn.Conv, {"strides": 2, "padding": "CIRCULAR", "feature_group_count": 2}),
        (AdaptiveConv, nn.Conv, {"input_dilation": 2, "kernel_dilation": (1, 2), "padding": 1}),
        (AdaptiveConv, nn.Conv, {"use_bias": False, "mask": MASK}),
        (AdaptiveConvTranspose, nn.ConvTranspose, {"strides": (2, 3)}),
        (AdaptiveConvTranspose, nn.ConvTranspose, {"strides": 2, "transpose_kernel": True}),
    ],
)
def test_each_sample_matches_flax_layer_with_generated_weights(
    adaptive_class, static_class, options
):
    layer, static = adaptive_class(6, (3, 2), **options), static_class(6, (3, 2), **options)
    variables = create_random_variables(layer, X, SIDE)
    for actual, x, side in zip(layer.apply(variables, X, SIDE), X, SIDE, strict=True):
        kernel, bias = manifold.apply(variables["params"]["manifold"], jnp.asarray(side))
        expected = static.apply({"params": {"kernel": kernel, "bias": bias}}, x)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_outputs_are_independent_of_batch_shape():
    layer = AdaptiveConv(5, (3, 2))
    apply_fn = functools.partial(jax.jit(layer.apply), create_random_variables(layer, X, SIDE))
    y = apply_fn(X, SIDE)
    np.testing.assert_allclose(apply_fn(X[1:2], SIDE[1:2]), y[1:2], atol=1e-4)
    np.testing.assert_allclose(apply_fn(X[1], SIDE[1]), y[1], atol=1e-4)
    np.testing.assert_allclose(apply_fn(np.stack([X, X]), np.stack([SIDE, SIDE]))[1], y, atol=1e-4)
    np.testing.assert_allclose(apply_fn(X, SIDE[1]), apply_fn(X, SIDE[[1, 1, 1]]), atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 9, 3), (2, 5, 4, 3, 2)])
def test_1d_and_3d_convolutions_preserve_spatial_shape(shape):
    layer = AdaptiveConv(4, 3 if len(shape) == 3 else (3, 3, 3))
    y, _ = layer.init_with_output(KEY, np.ones(shape), SIDE[:2])
    assert y.shape == (*shape[:-1], 4)


def test_shared_side_vector_lowers_to_one_kernel_and_one_convolution():
    layer = AdaptiveConv(5, (3, 2))
    traced = jax.jit(layer.apply).trace(create_random_variables(layer, X, SIDE), X, SIDE[0])
    stablehlo = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert stablehlo.count("stablehlo.convolution") == 1
    assert "feature_group_count = 1 " in stablehlo
    assert "3x3x2x4x5" not in stablehlo


def test_nan_side_value_does_not_propagate_to_other_samples():
    layer, side = AdaptiveConv(5, (3, 2)), SIDE.copy()
    side[0] = np.nan
    y = layer.apply(create_random_variables(layer, X, SIDE), X, side)
    assert np.isnan(y).any(axis=(1, 2, 3)).tolist() == [True, False, False]


def test_bfloat16_layer_keeps_float32_parameters():
    y, variables = AdaptiveConv(5, (3, 2), dtype=jnp.bfloat16).init_with_output(KEY, X, SIDE)
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    np.testing.assert_allclose(
        y.astype("f"), AdaptiveConv(5, (3, 2)).apply(variables, X, SIDE), atol=0.06
    )


@pytest.fixture
def disabled_type_checks():
    """Lets an invalid argument reach the layer's validation, as it does outside tests."""
    previous = jaxtyping.config.jaxtyping_disable
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", previous)


@pytest.mark.usefixtures("disabled_type_checks")
@pytest.mark.parametrize("side", [0.5, np.ones((2, 2)), np.ones((3, 7, 2))])
def test_invalid_side_shape_raises_value_error(side):
    with pytest.raises(ValueError, match="side must have shape"):
        AdaptiveConv(5, (3, 2)).init(KEY, X, side)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (AdaptiveConv(5, (3, 2, 2, 2)), r"x must have at least 5 axes .* \(3, 7, 6, 4\)"),
        (AdaptiveConv(5, (3, 2), mask=MASK), r"mask must have .* got \(3, 2, 4, 6\)"),
        (
            AdaptiveConvTranspose(4, (3, 2), transpose_kernel=True, blocks=2),
            "blocks must be 1 .* got 2",
        ),
    ],
)
def test_incompatible_attribute_raises_value_error(layer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer.init, KEY, X, np.ones((3, 7, 6, 2), np.float32))
