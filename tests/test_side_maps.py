"""Tests side maps against a reference that applies the layer once for each position's vector."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from acnn_jax import AdaptiveConv, AdaptiveConvTranspose, ConditionedConv

X = np.random.default_rng(1).normal(size=(2, 7, 6, 4)).astype("f")
create_layer = functools.partial(AdaptiveConv, features=6, kernel_size=(3, 2), hidden=(4, 3))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample_variables(rng, layer, x):
    specs = jax.eval_shape(layer.init, jax.random.key(0), x, np.zeros((1, 2)))
    return jax.tree.map(lambda spec: jnp.asarray(rng.normal(size=spec.shape), spec.dtype), specs)


def get_output_shape(layer, variables, x):
    return jax.eval_shape(layer.apply, variables, x, np.zeros((1, 2))).shape


def apply_reference(layer, variables, x, side):
    shape = get_output_shape(layer, variables, x)
    vectors = jnp.broadcast_to(side, (*shape[:-1], 2)).reshape(-1, 2)
    outputs = jax.lax.map(functools.partial(layer.apply, variables, x), vectors)
    return jnp.einsum("ppo->po", outputs.reshape(len(vectors), len(vectors), -1)).reshape(shape)


def repeat_map(side, spatial_shape):
    for axis, size in enumerate(spatial_shape, 1):
        side = jnp.repeat(side, size // side.shape[axis], axis)
    return side


@pytest.mark.parametrize("varying_axes", [(1, 1, 0), (0, 1, 0), (1, 1, 1), (0, 0, 1)], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        create_layer(strides=(2, 1), padding="CIRCULAR", feature_group_count=2, blocks=3),
        create_layer(
            input_dilation=(2, 1), kernel_dilation=2, padding=((2, -1), 1), use_bias=False
        ),
        create_layer(mask=np.random.default_rng(2).integers(2, size=(3, 2, 4, 6))),
        AdaptiveConvTranspose(6, (3, 2), hidden=(4, 3), strides=(2, 1), transpose_kernel=True),
    ],
)
def test_output_matches_reference(layer, varying_axes, rng):
    variables = sample_variables(rng, layer, X)
    grid = np.where(varying_axes, get_output_shape(layer, variables, X)[:-1], 1)
    side = rng.normal(size=(*grid, 2)).astype("f")
    expected = jax.jit(functools.partial(apply_reference, layer))(variables, X, side)
    np.testing.assert_allclose(jax.jit(layer.apply)(variables, X, side), expected, atol=1e-4)


@pytest.mark.parametrize("side_shape", [(2, 7, 1, 2), (1, 7, 6, 2)])
def test_gradients_match_reference(side_shape, rng):
    layer = create_layer()
    variables, side = sample_variables(rng, layer, X), rng.normal(size=side_shape).astype("f")

    def compute_gradients(apply):
        def compute_loss(variables, x, side):
            return jnp.sin(apply(variables, x, side)).sum()

        return jax.jit(jax.grad(compute_loss, (0, 1, 2)))(variables, X, side)

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3),
        compute_gradients(layer.apply),
        compute_gradients(functools.partial(apply_reference, layer)),
    )


@pytest.mark.parametrize(("spatial_shape", "grid"), [((9,), (9,)), ((4, 3, 5), (4, 1, 1))])
def test_1d_and_3d_outputs_match_reference(spatial_shape, grid, rng):
    layer = AdaptiveConv(3, (3,) * len(spatial_shape), hidden=(4, 3))
    x, side = (rng.normal(size=(2, *shape, 2)).astype("f") for shape in (spatial_shape, grid))
    variables = sample_variables(rng, layer, x)
    expected = apply_reference(layer, variables, x, side)
    np.testing.assert_allclose(jax.jit(layer.apply)(variables, x, side), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "centers"),
    [
        ({"padding": "VALID"}, np.s_[1:6, 0:5]),
        ({"strides": 2, "padding": 1}, np.ix_([0, 2, 4, 6], [0, 1, 3, 5])),
        ({"strides": 2, "padding": "REFLECT"}, np.s_[::2, ::2]),
    ],
)
def test_input_sized_map_is_sampled_at_window_centers(options, centers, rng):
    layer, side = create_layer(**options), rng.normal(size=(7, 6, 2)).astype("f")
    apply = functools.partial(jax.jit(layer.apply), sample_variables(rng, layer, X), X)
    np.testing.assert_allclose(apply(side[None]), apply(side[centers][None]), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "input_shape", "grid"),
    [
        (create_layer(), (8, 6), (2, 2, 3)),
        (create_layer(), (8, 6), (1, 4, 1)),
        (create_layer(), (8, 6), (2, 8, 3)),
        (
            create_layer(strides=2, padding="CIRCULAR", feature_group_count=2, blocks=3),
            (11, 8),
            (2, 3, 2),
        ),
        (
            create_layer(input_dilation=(2, 1), kernel_dilation=2, padding=((2, -1), 1)),
            (6, 6),
            (1, 2, 2),
        ),
        (AdaptiveConv(3, (3,), hidden=(4, 3), use_bias=False), (12,), (2, 3)),
        (AdaptiveConv(3, (3, 3, 3), hidden=(4, 3)), (4, 2, 4), (2, 2, 1, 2)),
        (AdaptiveConvTranspose(6, (3, 2), hidden=(4, 3), strides=2), (4, 3), (2, 2, 3)),
        (ConditionedConv(5, (1, 1), "film"), (8, 6), (2, 2, 3)),
        (ConditionedConv(5, (1, 1), "channels"), (8, 6), (2, 2, 3)),
    ],
)
def test_coarse_map_matches_reference_with_repeated_map(layer, input_shape, grid, rng):
    x, side = (rng.standard_normal(shape, "f") for shape in ((2, *input_shape, 4), (*grid, 2)))
    variables = sample_variables(rng, layer, x)
    output_shape = get_output_shape(layer, variables, x)[1:-1]

    def apply_with_repeated_map(variables, x, side):
        return apply_reference(layer, variables, x, repeat_map(side, output_shape))

    def compute_output_and_gradients(apply):
        def apply_forward_backward(variables, x, side):
            y, pullback = jax.vjp(apply, variables, x, side)
            return y, pullback(jnp.cos(jnp.arange(y.size, dtype="f")).reshape(y.shape))

        return jax.jit(apply_forward_backward)(variables, x, side)

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-4),
        compute_output_and_gradients(layer.apply),
        compute_output_and_gradients(apply_with_repeated_map),
    )


@pytest.mark.parametrize("conditioning", ["channels", "film"])
def test_baseline_conditioning_matches_reference(conditioning, rng):
    layer = ConditionedConv(5, (1, 1), conditioning)
    side = rng.normal(size=(2, 7, 1, 2)).astype("f")
    variables = sample_variables(rng, layer, X)
    expected = apply_reference(layer, variables, X, side)
    np.testing.assert_allclose(layer.apply(variables, X, side), expected, atol=1e-4)


@pytest.mark.parametrize("layer", [create_layer(), ConditionedConv(5, (3, 3), "film")])
def test_non_dividing_map_size_raises_value_error(layer):
    with pytest.raises(ValueError, match=r"side .* divide \(7, 6\), got shape \(2, 5, 1, 2\)"):
        jax.eval_shape(layer.init, jax.random.key(0), X, np.zeros((2, 5, 1, 2)))
