import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import acnn_jax
from acnn_jax import SideEncoding, UsageError, plots
from acnn_jax.nnx import AdaptiveConv, AdaptiveConvTranspose, FiLM, adapt, freeze

X = np.random.default_rng(0).standard_normal((3, 4, 6, 2), np.float32)
SIDE = np.random.default_rng(1).standard_normal((3, 2), np.float32)
SIDE_MAP = np.random.default_rng(2).standard_normal((3, 2, 3, 2), np.float32)
MASK = np.random.default_rng(3).integers(2, size=(3, 2, 2, 4))
OPTIONS = {"side_features": 2, "hidden": (3,)}

call_model = nnx.jit(lambda model, *inputs: model(*inputs))


def perturb_params(model):
    rng = np.random.default_rng(4)

    def add_noise(leaf):
        return jnp.asarray(np.asarray(leaf) + 0.3 * rng.standard_normal(leaf.shape, "f"))

    nnx.update(model, jax.tree.map(add_noise, nnx.state(model, nnx.Param)))
    return model


class StaticModel(nnx.Module):
    """A third-party model, with a shared layer, a tuple, a stack and batch statistics."""

    def __init__(self, rngs):
        self.first = nnx.Conv(2, 4, (3, 2), 2, padding="CIRCULAR", use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.repeated = nnx.data((nnx.Conv(4, 4, (1, 1), rngs=rngs),) * 2)
        create_conv = nnx.vmap(lambda key: nnx.Conv(4, 4, (1, 2), rngs=nnx.Rngs(key)))
        self.stack = create_conv(jax.random.split(rngs.params(), 2))

    def __call__(self, x):
        x = self.norm(nnx.jit(lambda conv, x: conv(x))(self.first, x))
        for conv in self.repeated:
            x = conv(x)
        return nnx.scan(lambda x, conv: conv(x), out_axes=nnx.Carry)(x, self.stack)


class ConditionedModel(nnx.Module):
    def __init__(self, rngs):
        self.conv = AdaptiveConv(2, 4, (3, 2), side_features=2, hidden=(), blocks=2, rngs=rngs)
        self.film = FiLM(4, rngs=rngs, **OPTIONS)
        self.layers = nnx.List([AdaptiveConvTranspose(4, 2, (2, 2), 2, rngs=rngs, **OPTIONS)])

    def __call__(self, x, side):
        return self.layers[0](self.film(self.conv(x, side), side), -2 * side)


@pytest.fixture(scope="module")
def static_model():
    model = nnx.jit(lambda: StaticModel(nnx.Rngs(0)))()
    model.eval()
    return model


@pytest.fixture(scope="module")
def conditioned_model():
    return perturb_params(nnx.jit(lambda: ConditionedModel(nnx.Rngs(0)))())


@pytest.mark.parametrize(
    ("adaptive_class", "static_class"),
    [(AdaptiveConv, nnx.Conv), (AdaptiveConvTranspose, nnx.ConvTranspose)],
)
def test_layer_accepts_arguments_of_static_layer(adaptive_class, static_class):
    actual, expected = (
        list(inspect.signature(cls.__init__).parameters) for cls in (adaptive_class, static_class)
    )
    assert actual[:5] == expected[:5]
    assert set(expected) - set(actual) <= {"conv_general_dilated", "promote_dtype"}


@pytest.mark.parametrize(
    ("adaptive_class", "static_class", "options"),
    [
        (AdaptiveConv, nnx.Conv, {"strides": 2, "padding": "REFLECT", "feature_group_count": 2}),
        (AdaptiveConv, nnx.Conv, {"use_bias": False, "mask": MASK, "kernel_dilation": (1, 2)}),
        (AdaptiveConv, nnx.Conv, {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}),
        (AdaptiveConvTranspose, nnx.ConvTranspose, {"strides": 2, "transpose_kernel": True}),
    ],
)
@pytest.mark.slow
def test_new_layer_equals_static_layer_with_same_seed(adaptive_class, static_class, options):
    options = options | {"kernel_init": nnx.initializers.ones, "bias_init": nnx.initializers.ones}
    if "mask" in options:
        options["kernel_init"] = nnx.initializers.normal(1)

    @jax.jit
    def compute_outputs(x):
        layer = adaptive_class(2, 4, (3, 2), rngs=nnx.Rngs(0), **OPTIONS, **options)
        return layer(x, SIDE), static_class(2, 4, (3, 2), rngs=nnx.Rngs(0), **options)(x)

    actual, expected = compute_outputs(X)
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("layer_class", "arguments", "linen_layer"),
    [
        (AdaptiveConv, (2, 4, (3, 2)), acnn_jax.AdaptiveConv(4, (3, 2), hidden=(3,))),
        (
            AdaptiveConvTranspose,
            (2, 4, (3, 2), 2),
            acnn_jax.AdaptiveConvTranspose(4, (3, 2), strides=2, hidden=(3,)),
        ),
        (FiLM, (2,), acnn_jax.FiLM((3,))),
    ],
)
def test_layer_equals_linen_layer_on_side_map(layer_class, arguments, linen_layer):
    layer = nnx.jit(lambda: layer_class(*arguments, rngs=nnx.Rngs(0), **OPTIONS))()
    variables = {"params": {"manifold": perturb_params(layer).get_params()}}
    expected = jax.jit(linen_layer.apply)(variables, X, SIDE_MAP)
    np.testing.assert_allclose(call_model(layer, X, SIDE_MAP), expected, atol=1e-5)


@pytest.mark.slow
def test_optimizer_trains_every_parameter():
    layer = AdaptiveConv(2, 2, (1, 1), rngs=nnx.Rngs(0), **OPTIONS)
    initial_params = layer.get_params()
    optimizer = nnx.Optimizer(layer, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def train_step(layer, optimizer):
        def compute_loss(layer):
            return jnp.mean((layer(X, SIDE) - X * SIDE[:, None, None]) ** 2)

        loss, gradients = nnx.value_and_grad(compute_loss)(layer)
        optimizer.update(layer, gradients)
        return loss

    losses = [train_step(layer, optimizer) for _ in range(100)]
    assert losses[-1] < 0.01 * losses[0]
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a != b).any(), initial_params, layer.get_params())
    )


def test_invalid_arguments_raise_value_error(conditioned_model):
    with pytest.raises(ValueError, match=r"side_features=2, got shape \(3,\)"):
        conditioned_model.conv(X, np.zeros(3))
    with pytest.raises(ValueError, match=r"num_features=4 channels, got shape \(3, 4, 6, 1\)"):
        conditioned_model.film(X[..., :1], SIDE)
    with pytest.raises(ValueError, match="divide in_features=3, got 2"):
        AdaptiveConv(3, 4, (1, 1), feature_group_count=2, rngs=nnx.Rngs(0), **OPTIONS)


@pytest.mark.slow
def test_adapt_preserves_outputs_and_freeze_restores_structure(static_model):
    original_outputs = call_model(static_model, X)
    adapted = adapt(static_model, X, SIDE, hidden=(3,), block_width=2)
    np.testing.assert_allclose(call_model(adapted, X, SIDE), original_outputs, atol=1e-5)

    expected = call_model(perturb_params(adapted), X, SIDE)
    static = freeze(adapted, X, SIDE[1])
    assert nnx.graphdef(static) == nnx.graphdef(static_model)
    actual = call_model(static, X)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)
    assert abs(actual[0] - expected[0]).max() > 0.01
    np.testing.assert_array_equal(call_model(adapted, X, SIDE), expected)
    np.testing.assert_array_equal(call_model(static_model, X), original_outputs)

    sweep = plots.sweep(adapted, SideEncoding.fit({"a": [-1, 1], "b": [-1, 1]}), values=[0, 1], x=X)
    layers = ["first", "repeated/0", "stack/0", "stack/1"]
    assert list(sweep.kernels) == [f"model/{layer}" for layer in layers]


@pytest.mark.slow
def test_adapted_model_updates_batch_statistics_and_reads_each_side():
    rngs = nnx.Rngs(0)

    class Model(nnx.Module):
        def __init__(self):
            self.conv, self.norm = nnx.Conv(2, 2, (1, 1), rngs=rngs), nnx.BatchNorm(2, rngs=rngs)

        def __call__(self, x):
            return self.norm(call_model(self.conv, x))

    adapted = perturb_params(adapt(model := Model(), X, SIDE, hidden=(3,)))
    assert abs(adapted(X, SIDE) - adapted(X, -SIDE)).max() > 0.01
    assert adapted.model.norm.mean[...].any()
    assert not model.norm.mean[...].any()


def test_freeze_removes_manifolds_and_preserves_outputs(conditioned_model):
    frozen, state = acnn_jax.freeze(conditioned_model, nnx.state(conditioned_model), X, SIDE[0])
    assert {path[-1] for path, _ in nnx.to_flat_state(state)} == {"kernel", "bias"}
    assert len(nnx.to_flat_state(state)) == 6
    expected = call_model(conditioned_model, X, SIDE[0])
    np.testing.assert_allclose(call_model(frozen, X), expected, atol=1e-4)


@pytest.mark.slow
def test_top_level_adapt_uses_given_state(static_model):
    state = jax.tree.map(lambda leaf: np.asarray(leaf) + 1, nnx.state(static_model))
    adapted, adapted_state = acnn_jax.adapt(static_model, state, X, SIDE, "rep*", hidden=(3,))
    assert "manifold" in adapted_state["model"]["repeated"][0]
    chex.assert_trees_all_equal(nnx.state(adapted.model.first), state["first"])
    with pytest.raises(UsageError, match=r"variables must be nnx.state\(model\) .* got ndarray"):
        acnn_jax.adapt(static_model, X, SIDE, "first")
    with pytest.raises(UsageError, match=r"\(first, repeated/0, stack\), got \['frist'\]"):
        adapt(static_model, X, SIDE, "frist")


def test_sweep_kernels_match_frozen_model(conditioned_model):
    encoding = SideEncoding.fit({"tilt": [10, 60], "height": [2, 4]})
    frozen = freeze(conditioned_model, X, encoding.encode([60, 3])).model
    kernels = plots.sweep(conditioned_model, encoding, values=[10, 60], x=X).kernels
    assert list(kernels) == ["conv", "layers/0"]
    np.testing.assert_allclose(kernels["layers/0"][1], frozen.layers[0].kernel[...], atol=1e-5)
    kernels = plots.sweep(nnx.state(conditioned_model), encoding, values=[10, 60]).kernels
    np.testing.assert_allclose(kernels["conv"][1], frozen.conv.kernel[...], atol=1e-5)


@pytest.mark.parametrize("wrapper_class", [nnx.WeightNorm, nnx.SpectralNorm])
def test_adapt_refuses_layer_with_normalized_weights(wrapper_class):
    rngs = nnx.Rngs(0)
    model = wrapper_class(nnx.Conv(2, 2, (1, 1), rngs=rngs), rngs=rngs)
    with pytest.raises(UsageError, match=f"'layer_instance' .* inside {wrapper_class.__name__}"):
        adapt(model, X, SIDE, hidden=(3,))


@pytest.mark.parametrize("use_adapt", [False, True])
@pytest.mark.slow
def test_bases_inherit_sharding_and_freeze_keeps_it(use_adapt):
    names = (None, None, None, "model")
    options = {
        "kernel_init": nnx.with_partitioning(nnx.initializers.ones, names),
        "bias_metadata": {"out_sharding": jax.P("model")},
        "rngs": nnx.Rngs(0),
    }
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
        if use_adapt:
            model = adapt(nnx.Conv(2, 4, (1, 1), **options), X, SIDE, hidden=(3,))
        else:
            model = AdaptiveConv(2, 4, (1, 1), **OPTIONS, **options)
        frozen = freeze(model, X, SIDE[0])
    layer, static = (model.model, frozen) if use_adapt else (model, frozen.model)
    assert layer.manifold["kernel_basis"][...].sharding.spec == jax.P(None, *names)
    assert layer.manifold["bias_basis"][...].sharding.spec == jax.P(None, "model")
    assert static.kernel.out_sharding == names
    assert static.kernel[...].sharding.spec == jax.P(*names)
