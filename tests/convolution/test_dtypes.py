"""Tests complex operands, and the precision at which kernels are generated."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from acnn_jax import AdaptiveConv, manifold, static_conv


def create_complex_array(shape, seed):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary).astype(np.complex64)


@pytest.mark.parametrize("window", [2, 48])  # The large window selects the real FFT.
def test_complex_conv_and_gradients_match_flax(window):
    x = create_complex_array((2, 5, 2), seed=0)
    variables = {"params": {"kernel": create_complex_array((window, 2, 3), seed=1)}}

    def compute_gradients(**options):
        def compute_loss(variables, x):
            y = nn.Conv(3, window, use_bias=False, **options).apply(variables, x)
            return (y**2).imag.sum(), y

        return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(variables, x)

    actual = compute_gradients(conv_general_dilated=static_conv)
    chex.assert_trees_all_close(actual, compute_gradients(), rtol=1e-4, atol=1e-3)


def test_layer_is_linear_in_complex_input():
    layer, side = AdaptiveConv(3, 2, hidden=(), use_bias=False), np.ones((2, 1), np.float32)
    x = create_complex_array((2, 5, 2), seed=0)

    @jax.jit
    def apply_layer(x):
        variables = layer.init(jax.random.key(0), x, side)
        real, imaginary = (layer.apply(variables, part, side) for part in (x.real, x.imag))
        return layer.apply(variables, x, side), real + 1j * imaginary

    np.testing.assert_allclose(*apply_layer(x), atol=1e-5)


def test_manifold_multiplies_at_highest_precision():
    def compute_loss(params):
        return sum(jnp.sin(weights).sum() for weights in manifold.apply(params, jnp.ones(2)))

    params = jax.eval_shape(lambda: manifold.init(jax.random.key(0), 2, (3, 2, 4), blocks=2))
    lowered = jax.jit(jax.grad(compute_loss)).trace(params).lower(lowering_platforms=("tpu",))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
