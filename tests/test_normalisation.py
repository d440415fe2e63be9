import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from acnn_jax.normalisation import BatchRenorm, local_response_norm
from acnn_jax.runtime import sharding


@pytest.fixture
def batch():
    """An input and an output cotangent."""
    arrays = np.random.default_rng(0).normal([1, -2, 0], [1, 3, 0.2], (2, 8, 5, 4, 3))
    return tuple(jnp.asarray(arrays, jnp.float32))


def create_variables(mean, var):
    params = {"scale": np.float32([1, 2, -1]), "bias": np.float32([0, 1, 2])}
    return {"params": params, "batch_stats": {"mean": np.float32(mean), "var": np.float32(var)}}


def run_forward_backward(norm, variables, x, dy):
    """Returns `((y, dx), (dparams, batch_stats))` in training mode."""

    def apply(params, x):
        return norm.apply(variables | {"params": params}, x, False, mutable=["batch_stats"])

    y, pullback, batch_stats = jax.vjp(apply, variables["params"], x, has_aux=True)
    dparams, dx = pullback(dy)
    return (y, dx), (dparams, batch_stats)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), actual, expected)


def test_output_uses_running_statistics_in_training_and_inference(batch):
    x, dy = batch
    variables = create_variables(mean=[0, 1, 2], var=[4, 1, 2])
    expected = nn.BatchNorm().apply(variables, x, True)
    assert_close(BatchRenorm().apply(variables, x, True), expected)
    (y, _), _ = run_forward_backward(BatchRenorm(), variables, x, dy)
    assert_close(y, expected)


def test_renorm_matches_batch_norm_when_running_statistics_equal_batch_statistics(batch):
    x, dy = batch
    variables = create_variables(mean=x.mean((0, 1, 2)), var=x.var((0, 1, 2)))
    assert_close(
        run_forward_backward(BatchRenorm(), variables, x, dy),
        run_forward_backward(nn.BatchNorm(), variables, x, dy),
    )


def test_running_variance_includes_between_batch_variance():
    variables, norm = create_variables(mean=[0, 0, 0], var=[1, 1, 1]), BatchRenorm(0.99)

    @jax.jit
    def update_statistics(variables, x):
        return norm.apply(variables, x, False, mutable=["batch_stats"])[1]

    for step in range(1000):
        variables |= update_statistics(variables, jnp.full((2, 3), 5.0 + 2 * (-1) ** step))
    np.testing.assert_allclose(list(variables["batch_stats"].values()), [[5] * 3, [4] * 3], 0.02)


def test_sharded_batch_matches_single_device(batch):
    x, dy = batch
    variables = create_variables(mean=[0, 1, 2], var=[4, 1, 2])
    norm = BatchRenorm(0.5, axis_name=sharding.BATCH_AXIS)
    sharded = jax.shard_map(
        lambda x, dy: run_forward_backward(norm, variables, x, dy),
        mesh=sharding.create_local_mesh(len(x)),
        in_specs=sharding.SHARDED,
        out_specs=(sharding.SHARDED, sharding.REPLICATED),
    )
    assert_close(jax.jit(sharded)(x, dy), run_forward_backward(BatchRenorm(0.5), variables, x, dy))


def test_local_response_norm_zero_pads_channels():
    actual = local_response_norm(jnp.ones((2, 4)), alpha=3.0, size=3)
    assert_close(actual, np.tile(np.array([3, 4, 4, 3]) ** -0.75, (2, 1)))
