import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from flax import linen as nn

from acnn_jax import AdaptiveConv, adapt, manifold

KEY = jax.random.key(0)


def count_parameters(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("hidden", [(), (7,), (10, 40), (3, 5, 4)])
def test_manifold_equals_mlp_with_linear_output(hidden):
    params = manifold.init(KEY, 2, (3, 2, 4, 5), hidden)
    for name in ("kernel_basis", "bias_basis"):
        params[name] = jax.random.normal(KEY, params[name].shape)
    side = jnp.array([0.3, -1.2])
    features = reference.manifold_features(params["hidden"], side)
    kernel, bias = manifold.apply(params, side)
    offset = np.tensordot(features, params["kernel_basis"], 1)
    np.testing.assert_allclose(kernel, params["kernel"] + offset, atol=1e-5)
    np.testing.assert_allclose(bias, params["bias"] + features @ params["bias_basis"], atol=1e-5)


@pytest.mark.parametrize(
    ("kernel_shape", "expected_count"), [((5, 5, 1, 32), 34_572), ((5, 5, 32, 32), 1_051_372)]
)
def test_parameter_count_matches_table_1(kernel_shape, expected_count):
    assert (
        count_parameters(jax.eval_shape(lambda: manifold.init(KEY, 1, kernel_shape)))
        == expected_count
    )


@pytest.mark.parametrize(
    ("side_size", "hidden", "blocks"),
    [(1, (10, 40), 1), (3, (4, 8), 1), (1, (256,), 1), (2, (), 1), (2, (10, 40), 8)],
)
def test_initialized_manifold_generates_constant_he_normal_kernel(side_size, hidden, blocks):
    params = manifold.init(KEY, side_size, (3, 3, 16, 32), hidden, blocks=blocks)
    sides = jax.random.normal(jax.random.key(1), (20, side_size))
    kernels, biases = map(np.asarray, jax.vmap(manifold.apply, (None, 0))(params, sides))
    assert (kernels == kernels[0]).all()
    assert not biases.any()
    assert kernels[0].var() == pytest.approx(2 / (3 * 3 * 16), rel=0.1)


@pytest.mark.parametrize("blocks", [1, 2])
def test_all_gradients_are_nonzero_after_one_step(blocks):
    params = manifold.init(KEY, 2, (3, 2, 4), blocks=blocks)

    @jax.jit
    @jax.grad
    def compute_gradients(params):
        weights = manifold.apply(params, jnp.array([0.5, -1.0]))
        return sum(jnp.sin(weight).sum() for weight in weights)

    params = optax.apply_updates(params, compute_gradients(params))
    assert all((gradient != 0).all() for gradient in jax.tree.leaves(compute_gradients(params)))


def measure_adam_output_change(apply_fn, variables, target):
    """Returns the RMS change of the outputs after 10 steps of plain Adam on a squared error."""
    optimizer = optax.adam(1e-3)

    def train_step(carry, _):
        variables, state = carry
        grads = jax.grad(lambda v: ((apply_fn(v) - target) ** 2).mean())(variables)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(variables, updates), state), None

    @jax.jit
    def measure_change(variables):
        (trained, _), _ = jax.lax.scan(
            train_step, (variables, optimizer.init(variables)), length=10
        )
        return jnp.sqrt(((apply_fn(trained) - apply_fn(variables)) ** 2).mean())

    return float(measure_change(variables))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "fmn_in_fmn", "adapt"])
def test_adam_update_size_is_close_to_static_baseline_for_any_width(variant):
    rng = np.random.default_rng(0)
    x, side = rng.standard_normal((16, 24, 8), "f"), rng.standard_normal((16, 2), "f")
    target = 3 * x @ rng.standard_normal((8, 8), "f")
    static = nn.Conv(8, (1,))
    static_variables = static.init(KEY, x)
    static_change = measure_adam_output_change(
        lambda v: static.apply(v, x), static_variables, target
    )

    def measure_ratio(width):
        if variant == "adapt":
            layer, variables = adapt(static, static_variables, x, side, hidden=(10, width))
        else:
            layer = AdaptiveConv(8, (1,), hidden=(10, width), blocks=1 if variant == "plain" else 2)
            variables = layer.init(KEY, x, side)
        change = measure_adam_output_change(lambda v: layer.apply(v, x, side), variables, target)
        return change / static_change

    ratios = [measure_ratio(width) for width in (4, 16, 64)]
    assert 1 <= min(ratios) <= max(ratios) < 2
    assert max(ratios) / min(ratios) < 1.5


def test_fmn_in_fmn_trains_with_a_tenth_of_the_parameters():
    x, side = jax.random.normal(KEY, (1, 4, 3, 128)).repeat(2, 0), jnp.array([[-1.0], [1.0]])
    plain_layer, block_layer = AdaptiveConv(512, (3, 3)), AdaptiveConv(512, (3, 3), blocks=32)
    params = block_layer.init(KEY, x, side)
    assert (
        count_parameters(params)
        < count_parameters(jax.eval_shape(plain_layer.init, KEY, x, side)) / 10
    )

    # One image with opposite targets: a layer that ignores `side` has a loss of at least 1.
    target = side[:, None, None] * jax.random.rademacher(KEY, (1, 4, 3, 512), jnp.float32)
    optimizer = optax.adam(3e-3)

    @jax.jit
    def train_step(params, state):
        loss, grads = jax.value_and_grad(
            lambda p: ((block_layer.apply(p, x, side) - target) ** 2).mean()
        )(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    state = optimizer.init(params)
    for _ in range(60):
        params, state, loss = train_step(params, state)
    assert loss < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 3}, "blocks must be positive and divide the 4 output channels, got 3"),
        ({"hidden": (0,)}, r"hidden must contain positive widths, got \(0,\)"),
        ({"side_size": 0}, "side_size must be positive, got 0"),
    ],
)
def test_invalid_size_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        manifold.init(KEY, kernel_shape=(3, 2, 4), **{"side_size": 1} | options)
