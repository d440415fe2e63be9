"""Tests the outputs and gradients of every method against the NumPy reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from acnn_jax import adaptive_conv
from acnn_jax.convolution import METHODS, dispatch
from acnn_jax.convolution.chunks import ChunkedMethod
from acnn_jax.convolution.geometry import Geometry

SEEDS = st.integers(0, 2**32)


def generate_case(seed, rank):
    """Returns `(x, kernel, options)`. Windows can exceed the image, and padding can be negative."""
    rng = np.random.default_rng(seed)

    def sample_per_axis(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    batch_size, groups = int(rng.integers(1, 5)), int(rng.choice([1, 1, 2, 3]))
    group_channels, group_features = rng.choice([1, 2, 5], 2).tolist()
    spatial_shape = sample_per_axis(2, (12, 7, 4)[rank - 1])
    window = sample_per_axis(1, (6, 4, 2)[rank - 1])
    kernel_dilation, input_dilation = sample_per_axis(1, 2), sample_per_axis(1, rng.choice([1, 2]))
    lows, highs = sample_per_axis(-1, 3), sample_per_axis(-1, 3)
    axes = zip(spatial_shape, window, kernel_dilation, lows, highs, strict=True)
    padding = tuple(
        (low, max(high, (taps - 1) * dilation + 1 - size - low))  # At least one output position.
        for size, taps, dilation, low, high in axes
    )
    kernel_count = 1 if rng.random() < 0.3 else batch_size
    x = rng.normal(size=(batch_size, *spatial_shape, group_channels * groups))
    kernel = rng.normal(size=(kernel_count, *window, group_channels, group_features * groups))
    options = {
        "strides": sample_per_axis(1, 3),
        "padding": padding,
        "input_dilation": input_dilation,
        "kernel_dilation": kernel_dilation,
        "groups": groups,
    }
    return x, kernel, options


def assert_matches_reference(x, kernel, options, method, dtype=jnp.float32):
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    y, dy, dx, dkernel = reference.conv(x, kernel, **options, rng=np.random.default_rng(0))
    convolve = functools.partial(
        adaptive_conv,
        strides=options["strides"],
        padding=options["padding"],
        kernel_dilation=options["kernel_dilation"],
        feature_group_count=options["groups"],
        input_dilation=options["input_dilation"],
        method=method,
    )

    @jax.jit
    def compute_output_and_gradients(x, kernel, dy):
        y, pullback = jax.vjp(convolve, x, kernel)
        return y, *pullback(dy)

    tolerance = 1e-5 if dtype == jnp.float32 else 1e-2
    results = compute_output_and_gradients(x, kernel, dy.astype(dtype))
    for actual, expected in zip(results, (y, dx, dkernel), strict=True):
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        atol = tolerance * max(1, abs(expected).max())
        np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=atol)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("method", ["auto", *METHODS])
@settings(max_examples=8)
@given(seed=SEEDS)
def test_float32_matches_reference(method, rank, seed):
    x, kernel, options = generate_case(seed, rank)
    assert_matches_reference(x, kernel, options, method)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=3)
@given(seed=SEEDS)
def test_bfloat16_matches_reference(method, seed):
    x, kernel, options = generate_case(seed, rank=2)
    assert_matches_reference(x, kernel, options, method, jnp.bfloat16)


def test_fourier_with_many_channels_matches_reference():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 9, 4, 40)), rng.normal(size=(2, 5, 1, 20, 6))
    options = {
        "strides": (1, 2),
        "padding": ((2, 2), (1, 0)),
        "input_dilation": (1, 1),
        "kernel_dilation": (1, 1),
        "groups": 2,
    }
    assert_matches_reference(x, kernel, options, "fourier")


@pytest.mark.parametrize("method", ["loop", "patches", "shifts"])
@settings(max_examples=10)
@given(seed=SEEDS, rank=st.integers(1, 3), position_count=st.sampled_from([1, 4, 20, 60]))
def test_any_chunk_size_matches_reference(method, seed, rank, position_count):
    x, kernel, options = generate_case(seed, rank)
    y, dy, _, dkernel = reference.conv(x, kernel, **options, rng=np.random.default_rng(0))
    geometry = Geometry(window=kernel.shape[1:-2], precision=None, **options)
    chunked = ChunkedMethod(METHODS[method], position_count)
    x, y, dy = (array.reshape(len(kernel), -1, *array.shape[1:]) for array in (x, y, dy))
    actual = jax.jit(chunked.correlate, static_argnums=2)(x, kernel, geometry)
    np.testing.assert_allclose(actual, y, atol=1e-4)
    actual = jax.jit(chunked.compute_kernel_gradient, static_argnums=2)(x, dy, geometry)
    np.testing.assert_allclose(actual, dkernel, atol=1e-4)


def test_large_image_gradient_uses_bounded_temporary_memory():
    x = jax.ShapeDtypeStruct((1, 1000, 1500, 16), jnp.float32)
    kernel = jax.ShapeDtypeStruct((1, 5, 5, 16, 16), jnp.float32)
    gradient = jax.jit(jax.grad(lambda kernel, x: (adaptive_conv(x, kernel) ** 2).sum()))
    temporary_bytes = gradient.lower(kernel, x).compile().memory_analysis().temp_size_in_bytes
    assert temporary_bytes < 6 * 4 * x.size  # Unchunked im2col would take 25 times the size of x.


@pytest.mark.parametrize(
    ("x_shape", "features", "window", "groups", "platform", "expected"),
    [
        ((128, 1, 28, 28, 1), 32, (3, 3), 1, "cpu", "shifts"),
        ((64, 1, 17, 17, 32), 32, (5, 5), 1, "cpu", "loop"),
        ((8, 1, 56, 56, 64), 64, (3, 3), 64, "cpu", "shifts"),
        ((2, 1, 24, 24, 24, 8), 8, (3, 3, 3), 1, "cpu", "patches"),
        ((4, 1, 184, 184, 3), 12, (121, 1), 1, "cpu", "fourier"),
        ((64, 1, 17, 17, 32), 32, (5, 5), 1, "gpu", "patches"),
        ((1, 64, 17, 17, 32), 32, (5, 5), 1, "tpu", "native"),
    ],
)
def test_select_method_depends_on_shapes_and_platform(
    x_shape, features, window, groups, platform, expected
):
    geometry = Geometry(
        window=window,
        strides=(1, 1),
        padding=((60, 60), (2, 2)),
        input_dilation=(1, 1),
        kernel_dilation=(1, 1),
        groups=groups,
        precision=None,
    )
    assert dispatch.select_method(x_shape, features, geometry, platform) == expected
