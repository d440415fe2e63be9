"""One layer's forward and backward pass: its output, and the gradients of its weights and input."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax import Array
from numpy.typing import NDArray

from acnn_jax.convolution import adaptive_conv
from acnn_jax.layers import AdaptiveConv
from acnn_jax.runtime.sharding import (
    REPLICATED,
    SHARDED,
    create_local_mesh,
    jit_data_parallel,
    put_on_mesh,
)

from .cases import Case
from .timing import BenchmarkFn


def create_module_benchmark(case: Case, sharded: bool = False) -> BenchmarkFn:
    """Benchmarks `AdaptiveConv` with its manifold. `sharded` shards the batch over the devices."""
    x, _, dy = case.create_arrays()
    side = np.linspace(-1, 1, case.batch_size, dtype=np.float32)[:, None]
    layer = AdaptiveConv(case.out_channels, case.kernel_size, feature_group_count=case.groups)
    variables = layer.init(jax.random.key(0), x[:1], side[:1])
    return _create_forward_backward_fn(layer.apply, variables, (x, side), dy, sharded)


def create_side_map_benchmark(
    case: Case, map_shape: tuple[int, ...], hidden_widths: tuple[int, ...]
) -> BenchmarkFn:
    """Benchmarks `AdaptiveConv` with a side map of `map_shape` for each sample."""
    x, _, dy = case.create_arrays()
    side = np.random.default_rng(0).standard_normal((case.batch_size, *map_shape, 1), np.float32)
    layer = AdaptiveConv(case.out_channels, case.kernel_size, hidden=hidden_widths)
    variables = jax.jit(layer.init)(jax.random.key(0), x, side)
    return _create_forward_backward_fn(layer.apply, variables, (x, side), dy)


def create_static_benchmark(case: Case, sharded: bool = False) -> BenchmarkFn:
    """Benchmarks the static baseline, `nn.Conv`."""
    x, _, dy = case.create_arrays()
    layer = nn.Conv(case.out_channels, case.kernel_size, feature_group_count=case.groups)
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    return _create_forward_backward_fn(layer.apply, variables, (x,), dy, sharded)


def create_function_benchmark(case: Case, method: str) -> BenchmarkFn:
    """Benchmarks `adaptive_conv` on precomputed kernels."""
    x, kernel, dy = case.create_arrays()
    convolve = functools.partial(adaptive_conv, feature_group_count=case.groups, method=method)
    return _create_forward_backward_fn(lambda kernel, x: convolve(x, kernel), kernel, (x,), dy)


def _create_forward_backward_fn[Weights](
    apply: Callable[..., Any],
    weights: Weights,
    inputs: tuple[NDArray[np.float32], ...],
    dy: NDArray[np.float32],
    sharded: bool = False,
) -> BenchmarkFn:
    def compute_forward_backward(
        weights: Weights, batch: tuple[tuple[Array, ...], Array]
    ) -> tuple[Array, tuple[Weights, Array]]:
        (x, *side), dy = batch
        y, pullback = jax.vjp(lambda weights, x: apply(weights, x, *side), weights, x)
        return y, pullback(dy)

    mesh = create_local_mesh(len(dy) if sharded else 1)
    weights = put_on_mesh(weights, mesh, REPLICATED)
    batch: Any = put_on_mesh((inputs, dy), mesh, SHARDED)
    output_specs: Any = (SHARDED, (REPLICATED, SHARDED))  # A pytree: (y, (dweights, dx)).
    compiled = (
        jit_data_parallel(compute_forward_backward, mesh, output_specs)
        if sharded
        else jax.jit(compute_forward_backward)
    )
    return lambda: jax.block_until_ready(compiled(weights, batch))
