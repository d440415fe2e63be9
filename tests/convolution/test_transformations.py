"""Tests the convolution against `vmap(lax.conv_general_dilated)` under JAX's transformations."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from acnn_jax import adaptive_conv
from acnn_jax.convolution import METHODS


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 5, 4, 2)).astype(np.float32)
    return x, rng.normal(size=(4, 3, 2, 2, 3)).astype(np.float32) / 3


def convolve_reference(x, kernel, strides=(1, 1)):
    def convolve_sample(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x[None], kernel, strides, "SAME", dimension_numbers=layout)
        return y[0]

    return jax.vmap(convolve_sample)(x, jnp.broadcast_to(kernel, (len(x), *kernel.shape[1:])))


def create_gradient_fn(convolve):
    return jax.grad(lambda x, kernel: jnp.sin(convolve(x, kernel)).sum(), (0, 1))


def create_second_gradient_fn(convolve):
    def compute_squared_norm(x, kernel):
        return sum((gradient**2).sum() for gradient in create_gradient_fn(convolve)(x, kernel))

    return jax.grad(compute_squared_norm, (0, 1))


def shard_batch(convolve, kernel_spec):
    mesh = Mesh(np.array(jax.devices()[:2]), ("d",))
    return jax.shard_map(convolve, mesh=mesh, in_specs=(P("d"), kernel_spec), out_specs=P("d"))


# Each value takes a convolution f, an input x and a kernel k.
TRANSFORMATIONS = {
    "jvp": lambda f, x, k: jax.jvp(f, (x, k), (x[::-1], k[::-1])),
    "grad of grad": lambda f, x, k: create_second_gradient_fn(f)(x, k),
    "hessian": lambda f, x, k: jax.hessian(lambda k: jnp.sin(f(x, k)).sum())(k[:1]),
    "vmap over x": lambda f, x, k: jax.vmap(f, (2, None))(jnp.stack([x, -x, x**2], 2), k),
    "vmap over kernels": lambda f, x, k: jax.vmap(f, (None, 1))(x, jnp.stack([k, k**2], 1)),
    "vmap of grad": lambda f, x, k: jax.vmap(create_gradient_fn(f), (0, None))(x[:, None], k[:1]),
    "remat": lambda f, x, k: create_gradient_fn(jax.checkpoint(f))(x, k),
    "shard_map": lambda f, x, k: create_gradient_fn(shard_batch(f, P("d")))(x, k),
    "shard_map, shared kernel": lambda f, x, k: create_gradient_fn(shard_batch(f, P()))(x, k[:1]),
}
PER_METHOD_TRANSFORMATIONS = ("jvp", "grad of grad", "shard_map")


@pytest.mark.parametrize(
    ("name", "method"),
    [(name, "auto") for name in TRANSFORMATIONS]
    + [(name, method) for name in PER_METHOD_TRANSFORMATIONS for method in METHODS],
)
def test_transformed_conv_matches_reference(name, method, operands):
    x, kernel = operands

    def apply_transformation(convolve):
        strided = functools.partial(convolve, strides=(2, 1))
        return jax.jit(functools.partial(TRANSFORMATIONS[name], strided))(x, kernel)

    actual = apply_transformation(functools.partial(adaptive_conv, method=method))
    expected = apply_transformation(convolve_reference)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_conv_with_jit_disabled_matches_reference(operands):
    x, kernel = operands
    with jax.disable_jit():
        actual = adaptive_conv(x, kernel)
    np.testing.assert_allclose(actual, convolve_reference(x, kernel), atol=1e-5)


# "native" is excluded because XLA requires a static number of groups.
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"native"}))
def test_export_with_symbolic_batch_matches_reference(method, operands):
    (batch_size,) = jax.export.symbolic_shape("batch")
    x_spec, kernel_spec = (
        jax.ShapeDtypeStruct((batch_size, *array.shape[1:]), array.dtype) for array in operands
    )
    convolve = jax.jit(functools.partial(adaptive_conv, method=method))
    exported = jax.export.export(convolve)(x_spec, kernel_spec)
    x, kernel = (array[:3] for array in operands)
    np.testing.assert_allclose(exported.call(x, kernel), convolve_reference(x, kernel), atol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerator_lowering_uses_platform_method_and_requested_precision(platform, operands):
    x, kernel = operands

    def lower_to_text(kernel):
        with jax.default_matmul_precision("highest"):
            traced = jax.jit(create_gradient_fn(adaptive_conv)).trace(x, kernel)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    per_sample, shared = lower_to_text(kernel), lower_to_text(kernel[:1])
    assert "stablehlo.dot_general" in per_sample
    assert "HIGHEST" in per_sample
    assert "stablehlo.convolution" in shared
    assert "stablehlo.while" not in per_sample + shared
