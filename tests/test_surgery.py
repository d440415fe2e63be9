import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict

from acnn_jax import (
    AdaptiveConv,
    AdaptiveConvTranspose,
    ConditionedConv,
    FiLM,
    UsageError,
    adapt,
    freeze,
    manifold,
)
from acnn_jax.backbones import ResNet18, load_params
from acnn_jax.surgery import Adapted, find_manifolds

X = np.random.default_rng(0).random((3, 9, 7, 2), np.float32)
SIDE = np.random.default_rng(1).standard_normal((3, 2), np.float32)


class StaticModel(nn.Module):
    """A third-party model that takes no side values."""

    def setup(self):
        self.first = nn.Conv(
            4, (3, 2), strides=2, padding="CIRCULAR", bias_init=nn.initializers.ones
        )
        self.shared = nn.remat(nn.Conv)(4, (3, 3), feature_group_count=2, use_bias=False)
        self.norm, self.last = nn.BatchNorm(), nn.Conv(6, (1, 1))

    def __call__(self, x, train):
        return self.last(self.norm(self.shared(self.shared(self.first(x))), not train))


class ConditionedModel(nn.Module):
    conditioning: str

    @nn.compact
    def __call__(self, x, side):
        x = ConditionedConv(4, (3, 3), self.conditioning, name="first")(x, side)
        return AdaptiveConvTranspose(2, (2, 2), strides=2, name="last")(x, nn.Dense(3)(side))


def perturb_params(variables):
    rng = np.random.default_rng(2)
    noisy_params = jax.tree.map(
        lambda leaf: leaf + 0.2 * rng.standard_normal(leaf.shape, "f"), variables["params"]
    )
    return variables | {"params": noisy_params}


@pytest.fixture(scope="module")
def model_and_variables():
    return StaticModel(), jax.jit(StaticModel().init, static_argnums=2)(jax.random.key(0), X, False)


def test_adapt_preserves_outputs_and_freeze_returns_original_model(model_and_variables):
    model, original_variables = model_and_variables
    adapted, variables = adapt(
        model, original_variables, X, SIDE, ["first", "sh*"], block_width=2, train=False
    )
    assert list(find_manifolds(variables["params"])) == [("first",), ("shared",)]
    apply_fn = jax.jit(lambda variables, side: adapted.apply(variables, X, side, train=False))
    np.testing.assert_allclose(
        apply_fn(variables, SIDE), model.apply(original_variables, X, False), atol=1e-5
    )
    gradients = jax.grad(lambda variables: (apply_fn(variables, SIDE) ** 2).sum())(variables)
    assert all(
        params["kernel_basis"].any() for params in find_manifolds(gradients["params"]).values()
    )

    trained_variables = perturb_params(variables)
    static, static_variables = freeze(adapted, trained_variables, X, SIDE[1], train=False)
    assert static is model
    chex.assert_trees_all_equal_shapes(static_variables, original_variables)
    expected, actual = apply_fn(trained_variables, SIDE), static.apply(static_variables, X, False)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)
    assert abs(actual[0] - expected[0]).max() > 0.01


@pytest.mark.parametrize("conditioning", ["channels", "film"])
def test_baseline_modes_preserve_outputs_at_initialization(model_and_variables, conditioning):
    model, original_variables = model_and_variables
    adapted = Adapted(model, ["first"], conditioning=conditioning)
    variables = jax.jit(adapted.init, static_argnums=3)(jax.random.key(0), X, SIDE, False)
    apply_fn = jax.jit(lambda variables, side: adapted.apply(variables, X, side, False))
    np.testing.assert_allclose(
        apply_fn(variables, SIDE), model.apply(original_variables, X, False), atol=1e-5
    )
    assert (
        abs(
            apply_fn(perturb_params(variables), SIDE) - apply_fn(perturb_params(variables), -SIDE)
        ).max()
        > 0.01
    )


@pytest.mark.parametrize("conditioning", ["adaptive", "film", "channels"])
def test_freeze_removes_manifolds_and_preserves_outputs(conditioning):
    model = ConditionedModel(conditioning)
    variables = perturb_params(jax.jit(model.init)(jax.random.key(0), X, SIDE))
    static, static_variables = freeze(model, variables, X[:1], SIDE[0])
    assert not any("manifold" in path for path in flatten_dict(static_variables))
    expected = jax.jit(model.apply)(variables, X, SIDE[[0, 0, 0]])
    np.testing.assert_allclose(jax.jit(static.apply)(static_variables, X), expected, atol=1e-4)


@pytest.mark.slow
def test_adapted_resnet_18_uses_blocks_in_wide_layers(resnet_weights):
    model, image = ResNet18(), np.repeat(X[..., :1], 3, -1)
    original_variables = {"params": load_params(model, resnet_weights)}
    adapted, variables = adapt(model, original_variables, image, SIDE, "block_[06]_first")
    basis_shapes = [
        params["kernel_basis"].shape for params in find_manifolds(variables["params"]).values()
    ]
    assert basis_shapes == [(8, 3, 3, 64, 64), (8, 3, 3, 256, 64)]
    actual, expected = (
        jax.jit(adapted.apply)(variables, image, SIDE),
        jax.jit(model.apply)(original_variables, image),
    )
    np.testing.assert_allclose(actual["fc"], expected["fc"], atol=1e-3)


@pytest.mark.parametrize("layer", [AdaptiveConv(2, (3, 3), hidden=()), FiLM(hidden=(3,))])
def test_freeze_distinguishes_layers_with_equal_weights(layer):
    class TwoLayerModel(nn.Module):
        @nn.compact
        def __call__(self, x, side):
            x = layer.copy(name="first")(x, side)
            return layer.copy(name="second")(x, side=-2 * side)

    model = TwoLayerModel()
    params = perturb_params(jax.jit(layer.init)(jax.random.key(0), X, SIDE))["params"]
    variables = {"params": {"first": params, "second": params}}
    static, static_variables = freeze(model, variables, X, SIDE[0])
    for name, side in (("first", SIDE[0]), ("second", -2 * SIDE[0])):
        kernel, bias = jax.jit(manifold.apply)(params["manifold"], side)
        chex.assert_trees_all_close(
            static_variables["params"][name], {"kernel": kernel, "bias": bias}
        )
    expected = jax.jit(model.apply)(variables, X, SIDE[0])
    np.testing.assert_allclose(jax.jit(static.apply)(static_variables, X), expected, atol=1e-4)


def test_freeze_supports_unbound_module_inside_lax_map():
    class PerSampleModel(nn.Module):
        @nn.compact
        def __call__(self, x, side):
            layer = AdaptiveConv(2, (3, 3), hidden=(3,), name="conv")
            if self.is_initializing():
                return layer(x, side)
            unbound, variables = layer.unbind()
            return jax.lax.map(lambda sample: unbound.apply(variables, *sample), (x, 2 * side))

    model = PerSampleModel()
    variables = perturb_params(jax.jit(model.init)(jax.random.key(0), X, SIDE))
    static, static_variables = freeze(model, variables, X, SIDE[0])
    expected = jax.jit(model.apply)(variables, X, SIDE[[0, 0, 0]])
    np.testing.assert_allclose(jax.jit(static.apply)(static_variables, X), expected, atol=1e-4)


def test_unmatched_layer_pattern_raises_usage_error(model_and_variables):
    model, original_variables = model_and_variables
    with pytest.raises(UsageError, match=r"layers must match .* \(first, .* got \['frist'\]"):
        adapt(model, original_variables, X, SIDE, "frist", train=False)


def test_freeze_with_nonconstant_side_raises_usage_error():
    class InputDependentModel(nn.Module):
        @nn.compact
        def __call__(self, x, side):
            return ConditionedConv(2, (1, 1), name="layer")(x, side + jnp.mean(x, (1, 2)))

    variables = jax.jit(InputDependentModel().init)(jax.random.key(0), X, SIDE)
    with pytest.raises(UsageError, match="constant side vector to layer 'layer/conv', got values"):
        freeze(InputDependentModel(), variables, X, SIDE[0])
    with pytest.raises(UsageError, match=r"side must be one side vector .* got shape \(3, 2\)"):
        freeze(InputDependentModel(), variables, X, SIDE)


def test_freeze_with_uncalled_layer_raises_usage_error():
    layer = nn.Sequential([FiLM(hidden=())])
    params = jax.jit(layer.init)(jax.random.key(0), X, SIDE)["params"]
    with pytest.raises(UsageError, match="layer 'unused', got no call"):
        freeze(layer, {"params": params | {"unused": params["layers_0"]}}, X, SIDE[0])
