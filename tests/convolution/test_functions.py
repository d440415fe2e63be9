"""Tests the public convolutions against Flax's layers, and with invalid arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jaxtyping import TypeCheckError

from acnn_jax import adaptive_conv, adaptive_conv_transpose, static_conv
from acnn_jax.convolution import METHODS


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def apply_per_sample(layer, x, kernels):
    apply = jax.jit(lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x))
    return np.stack([apply(image, kernel) for image, kernel in zip(x, kernels, strict=True)])


@pytest.mark.parametrize(
    "padding", ["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", 2, (1, 0), ((2, 0), (1, 3))]
)
@pytest.mark.parametrize(("window", "strides", "dilation"), [((4, 3), (2, 1), 1), ((2, 3), 3, 2)])
def test_padding_matches_flax(padding, window, strides, dilation):
    x, kernels = sample_normal(3, 9, 7, 4), sample_normal(3, *window, 2, 6)
    options = {"kernel_dilation": dilation, "feature_group_count": 2}
    layer = nn.Conv(6, window, strides, padding, use_bias=False, **options)
    actual = adaptive_conv(x, kernels, strides, padding, dilation, 2)
    np.testing.assert_allclose(actual, apply_per_sample(layer, x, kernels), atol=1e-4)


def test_causal_padding_matches_flax():
    x, kernels = sample_normal(2, 9, 3), sample_normal(2, 4, 3, 5)
    layer = nn.Conv(5, 4, padding="CAUSAL", kernel_dilation=2, use_bias=False)
    actual = adaptive_conv(x, kernels, padding="CAUSAL", kernel_dilation=2)
    np.testing.assert_allclose(actual, apply_per_sample(layer, x, kernels), atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_window_larger_than_image_matches_flax(method):
    x, kernels = sample_normal(2, 3, 1, 2), sample_normal(2, 8, 3, 2, 3)
    expected = apply_per_sample(nn.Conv(3, (8, 3), use_bias=False), x, kernels)
    np.testing.assert_allclose(adaptive_conv(x, kernels, method=method), expected, atol=1e-4)
    assert adaptive_conv(x, kernels, padding="VALID", method=method).shape == (2, 0, 0, 3)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR", ((1, 2), (2, 0))])
@pytest.mark.parametrize(
    ("window", "strides", "dilation"),
    [((3, 4), (2, 2), 1), ((2, 5), (3, 1), 1), ((2, 3), (1, 4), 2), ((9, 1), (2, 2), 1)],
)
def test_transposed_conv_matches_flax(padding, window, strides, dilation, transpose_kernel):
    x = sample_normal(2, 4, 5, 3)
    kernels = sample_normal(2, *window, *((6, 3) if transpose_kernel else (3, 6)))
    options = {"kernel_dilation": dilation, "transpose_kernel": transpose_kernel}
    layer = nn.ConvTranspose(6, window, strides, padding, use_bias=False, **options)
    actual = adaptive_conv_transpose(x, kernels, strides, padding, **options)
    np.testing.assert_allclose(actual, apply_per_sample(layer, x, kernels), atol=1e-4)


def test_transpose_kernel_computes_adjoint_of_grouped_conv():
    x, y = sample_normal(2, 8, 6, 4), sample_normal(2, 4, 3, 6)
    kernels = sample_normal(2, 3, 4, 2, 6)
    forward = adaptive_conv(x, kernels, 2, feature_group_count=2)
    adjoint = adaptive_conv_transpose(y, kernels, 2, feature_group_count=2, transpose_kernel=True)
    np.testing.assert_allclose(np.vdot(forward, y), np.vdot(x, adjoint), rtol=1e-4)


@pytest.mark.parametrize(
    ("spatial_shape", "window", "strides"),
    [((9,), (3,), (2,)), ((9, 7), (3, 2), (2, 1)), ((4, 3, 3), (2, 1, 2), (2, 1, 1))],
)
def test_static_conv_matches_flax(spatial_shape, window, strides):
    x, options = sample_normal(3, *spatial_shape, 4), {"strides": strides, "feature_group_count": 2}
    baseline = nn.Conv(6, window, **options)
    layer = nn.Conv(6, window, conv_general_dilated=static_conv, **options)
    variables = baseline.init(jax.random.key(0), x)
    np.testing.assert_allclose(layer.apply(variables, x), baseline.apply(variables, x), atol=1e-5)


@pytest.mark.parametrize("dimension_numbers", [None, ("NHWC", "HWIO", "NHWC")])
def test_static_conv_accepts_channels_last_layout(dimension_numbers):
    x, kernel = jnp.asarray(sample_normal(2, 5, 4, 3)), jnp.asarray(sample_normal(3, 2, 3, 6))
    actual = static_conv(x, kernel, (1, 1), "SAME", dimension_numbers=dimension_numbers)
    expected = lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "dimension_numbers",
    [
        ("NCHW", "HWIO", "NHWC"),
        ("NHWC", "HWOI", "NHWC"),
        ("NHWC", "HWIO", "NCHW"),
        ("NWC", "WIO", "NWC"),
        lax.ConvDimensionNumbers((0, 1, 2, 3), (0, 1, 2, 3), (0, 1, 2, 3)),
    ],
)
def test_static_conv_with_other_layout_raises_value_error(dimension_numbers):
    array = jnp.ones((3, 3, 3, 3))  # Its shape is valid in every layout.
    with pytest.raises(ValueError, match=r"dimension_numbers must be None or the channels-last"):
        static_conv(array, array, (1, 1), "SAME", dimension_numbers=dimension_numbers)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kernel_count", [1, 3])
def test_nan_does_not_propagate_to_other_samples(method, kernel_count):
    x, kernel = sample_normal(3, 6, 5, 2), sample_normal(kernel_count, 3, 2, 2, 4)
    expected = adaptive_conv(x, kernel, method=method)
    x[1, 2, 2, 0] = np.nan
    actual = adaptive_conv(x, kernel, method=method)
    assert np.isnan(actual[1]).any()
    np.testing.assert_array_equal(actual[::2], expected[::2])


def test_integer_input_promotes_to_kernel_dtype():
    y = adaptive_conv(np.ones((2, 5, 2), np.uint8), sample_normal(1, 3, 2, 4))
    assert y.dtype == jnp.float32


def test_empty_batch_returns_empty_output():
    assert adaptive_conv(np.ones((0, 5, 2)), sample_normal(1, 3, 2, 4)).shape == (0, 5, 4)


def test_integer_operands_raise_type_error():
    with pytest.raises(TypeError, match="floating-point"):
        adaptive_conv(np.ones((2, 5, 2), int), np.ones((1, 3, 2, 4), int))


@pytest.mark.parametrize("convolve", [adaptive_conv, adaptive_conv_transpose])
@pytest.mark.parametrize(
    ("x_shape", "kernel_shape", "message"),
    [
        ((4,), (2, 4, 6), r"x must have .* 1 to 3 spatial axes, got \(4,\)"),
        ((2, 6, 5, 4), (3, 3, 4, 6), r"kernel must have the 5 axes .* \(3, 3, 4, 6\)"),
        ((2, 6, 5, 4), (5, 3, 3, 4, 6), r"kernel .* batch size of 1 or 2, got shape \(5, 3,"),
        ((2, 6, 5, 4), (2, 3, 3, 3, 6), "x must have 3 channels .* got 4"),
    ],
)
def test_invalid_shape_raises_value_error(convolve, x_shape, kernel_shape, message):
    # Users call the function without the runtime type checker that conftest.py installs.
    with pytest.raises(ValueError, match=message):
        inspect.unwrap(convolve)(sample_normal(*x_shape), sample_normal(*kernel_shape))


def test_shape_annotations_are_checked_in_tests():
    with pytest.raises(TypeCheckError, match="kernel"):
        adaptive_conv(sample_normal(2, 6, 5, 4), sample_normal(5, 3, 3, 4, 6))


@pytest.mark.parametrize(
    ("kernel_shape", "options", "message"),
    [
        ((2, 3, 3, 2, 5), {"feature_group_count": 2}, "feature_group_count must divide the 5"),
        ((2, 3, 3, 4, 6), {"feature_group_count": 0}, "feature_group_count must be positive"),
        ((2, 3, 3, 4, 6), {"strides": (1, 1, 1)}, r"strides must be .* got \(1, 1, 1\)"),
        ((2, 3, 3, 4, 6), {"kernel_dilation": 0}, "kernel_dilation must be positive, got 0"),
        ((2, 3, 3, 4, 6), {"padding": "FULL"}, "padding must be .* got 'FULL'"),
        ((2, 3, 3, 4, 6), {"padding": "CAUSAL"}, "1-D only.* got 'CAUSAL'"),
        ((2, 3, 3, 4, 6), {"padding": [(1, 1)]}, "padding must have .* each of 2 axes"),
        ((2, 3, 3, 4, 6), {"method": "fast"}, "method must be one of .* got 'fast'"),
    ],
)
def test_invalid_option_raises_value_error(kernel_shape, options, message):
    with pytest.raises(ValueError, match=message):
        adaptive_conv(sample_normal(2, 6, 5, 4), sample_normal(*kernel_shape), **options)


def test_environment_variable_overrides_auto_method(monkeypatch):
    def lower_to_text():
        x, kernel = np.ones((2, 5, 4, 1), "f"), np.ones((2, 3, 3, 1, 2), "f")
        return jax.jit(lambda x, kernel: adaptive_conv(x, kernel)).lower(x, kernel).as_text()

    assert "fft" not in lower_to_text()
    monkeypatch.setenv("ACNN_CONV_METHOD", "fourier")
    assert "fft" in lower_to_text()
