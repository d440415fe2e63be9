import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from acnn_jax.pooling import relu_max_pool


@pytest.mark.parametrize("has_ties", [False, True])
def test_output_and_gradient_match_flax(has_ties):
    x = np.random.default_rng(0).normal(size=(2, 7, 10, 3))
    x = jnp.asarray(x.round() if has_ties else x)

    def compute_output_and_gradient(pool):
        return pool(x), jax.grad(lambda x: jnp.sin(pool(x) + 1).sum())(x)

    expected = compute_output_and_gradient(lambda x: nn.max_pool(nn.relu(x), (2, 2), (2, 2)))
    chex.assert_trees_all_close(compute_output_and_gradient(relu_max_pool), expected)


def test_nan_propagates_to_output():
    assert np.isnan(relu_max_pool(jnp.ones((1, 2, 2, 1)).at[0, 1, 0].set(np.nan))).all()
