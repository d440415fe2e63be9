"""The public convolutions, which validate their arguments and call the primitive."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Inexact, Shaped

from .. import partitioning
from . import primitive
from .dispatch import METHODS
from .geometry import Geometry, Shape, dilate_shape, get_dimension_numbers, transpose_weights
from .padding import Padding, Steps, broadcast_steps, resolve_padding, resolve_transposed_padding


def adaptive_conv(
    x: Shaped[ArrayLike, "batch *spatial channels"],
    kernel: Shaped[ArrayLike, "#batch *window group_channels features"],
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    feature_group_count: int = 1,
    *,
    input_dilation: Steps = 1,
    precision: lax.PrecisionLike = None,
    method: str = "auto",
) -> Inexact[Array, "batch *output_spatial features"]:
    """Convolves each sample with a separate kernel.

    This is `vmap(lax.conv_general_dilated)`, so a cross-correlation. With stride 1 and one group,

        y[b, p, o] = sum over t and c of x[b, p + t - padding, c] * kernel[b, t, c, o]

    >>> adaptive_conv(jnp.ones((4, 8, 6, 3)), jnp.ones((4, 3, 3, 3, 5)), strides=2).shape
    (4, 4, 3, 5)

    Args:
      x: the channels-last input, with 1, 2 or 3 spatial axes.
      kernel: one kernel per sample, with `channels // feature_group_count` input channels. With a
        leading size of 1 it is shared by the batch, at the cost of one standard convolution.
      strides: the window stride, for all axes or for each.
      padding: as in `nn.Conv`: SAME, SAME_LOWER, VALID, CIRCULAR, REFLECT, CAUSAL, an integer, or
        an integer or a (low, high) pair for each axis.
      kernel_dilation: the spacing of the kernel's taps, for all axes or for each.
      feature_group_count: the number of channel groups that are convolved independently.
      input_dilation: the spacing of the input pixels, with zeros inserted between them.
      precision: the precision of the matrix products, as in `lax`.
      method: "auto" selects from the shapes and the platform; or "native", "loop", "patches",
        "shifts" or "fourier". Large windows select "fourier", where a NaN propagates along the
        window's axes within its sample. On a mesh of several devices, outside `shard_map`, a
        method that XLA can partition replaces each of these except "fourier".

    Returns:
      The output, in the dtype to which `x` and `kernel` promote.

    Raises:
      ValueError: if a shape or an option is invalid.
      TypeError: if `x` and `kernel` do not promote to a floating-point or complex dtype.
    """
    x, kernel = _prepare_operands(x, kernel)
    if method != "auto" and method not in METHODS:
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, got {method!r}.")
    _check_channels(x, kernel, feature_group_count)
    x, geometry = resolve_geometry(
        x,
        window=kernel.shape[1:-2],
        strides=strides,
        padding=padding,
        input_dilation=input_dilation,
        kernel_dilation=kernel_dilation,
        groups=feature_group_count,
        precision=precision,
    )
    correlate = functools.partial(_correlate_batch, geometry=geometry, method=method)
    out_sharding = partitioning.infer_output_sharding(x, kernel, kernel)
    return partitioning.use_auto_axes(correlate, out_sharding)(x, kernel)


def adaptive_conv_transpose(
    x: Shaped[ArrayLike, "batch *spatial channels"],
    kernel: Shaped[ArrayLike, "#batch *window kernel_inputs kernel_outputs"],
    strides: Steps = 1,
    padding: Padding = "SAME",
    kernel_dilation: Steps = 1,
    feature_group_count: int = 1,
    *,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    method: str = "auto",
) -> Inexact[Array, "batch *output_spatial features"]:
    """Applies a transposed convolution with a kernel per sample: `vmap(lax.conv_transpose)`.

    >>> adaptive_conv_transpose(jnp.ones((4, 8, 6, 3)), jnp.ones((4, 3, 3, 3, 5)), strides=2).shape
    (4, 16, 12, 5)

    Args:
      x: the channels-last input, with 1, 2 or 3 spatial axes.
      kernel: one kernel per sample, or one for the batch. Its last two axes have the sizes
        `(channels // feature_group_count, features)`, unless `transpose_kernel` is set.
      strides: the upsampling factor, for all axes or for each.
      padding: as in `nn.ConvTranspose`: SAME, VALID, CIRCULAR, an integer, or an integer or a
        (low, high) pair for each axis.
      kernel_dilation: the spacing of the kernel's taps, for all axes or for each.
      feature_group_count: the number of channel groups that are convolved independently.
      transpose_kernel: whether to compute the adjoint of `adaptive_conv` with `kernel`, whose last
        two axes then have the sizes `(features // feature_group_count, channels)`.
      precision: the precision of the matrix products, as in `lax`.
      method: the convolution algorithm, as in `adaptive_conv`.

    Returns:
      The upsampled output, in the dtype to which `x` and `kernel` promote.
    """
    x, kernel = _prepare_operands(x, kernel)
    strides = broadcast_steps("strides", strides, x.ndim - 2)
    kernel_dilation = broadcast_steps("kernel_dilation", kernel_dilation, x.ndim - 2)
    dilated_window = dilate_shape(kernel.shape[1:-2], kernel_dilation)
    x, zero_padding = resolve_transposed_padding(
        x, padding, dilated_window, strides, transpose_kernel
    )
    if transpose_kernel:
        kernel = transpose_weights(kernel, feature_group_count)
    return adaptive_conv(
        x,
        kernel,
        padding=zero_padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
        input_dilation=strides,
        precision=precision,
        method=method,
    )


def static_conv(
    lhs: Inexact[Array, "batch *spatial channels"],
    rhs: Inexact[Array, "*window group_channels features"],
    window_strides: Sequence[int],
    padding: Padding,
    *,
    lhs_dilation: Steps = 1,
    rhs_dilation: Steps = 1,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    method: str = "auto",
) -> Inexact[Array, "batch *output_spatial features"]:
    """Convolves a batch with one kernel, using the methods of `adaptive_conv`.

    Pass it to a static layer: `nn.Conv(..., conv_general_dilated=static_conv)`.

    >>> static_conv(jnp.ones((4, 8, 6, 3)), jnp.ones((3, 3, 3, 5)), (2, 2), "SAME").shape
    (4, 4, 3, 5)

    Args:
      lhs: the channels-last input, with 1, 2 or 3 spatial axes.
      rhs: the kernel.
      window_strides: the window stride for each axis.
      padding: as in `adaptive_conv`.
      lhs_dilation: the input dilation.
      rhs_dilation: the kernel dilation.
      dimension_numbers: the channels-last layout that `nn.Conv` passes: NHWC, HWIO, NHWC in 2-D.
        None means the same layout, unlike in `lax`.
      feature_group_count: the number of channel groups that are convolved independently.
      precision: the precision of the matrix products, as in `lax`.
      method: the convolution algorithm, as in `adaptive_conv`.

    Returns:
      The output, in the dtype to which `lhs` and `rhs` promote.

    Raises:
      ValueError: if `dimension_numbers` is any other layout.
    """
    if dimension_numbers is not None and not _is_channels_last(dimension_numbers, lhs.shape):
        raise ValueError(
            "dimension_numbers must be None or the channels-last layout of nn.Conv, "
            f"got {dimension_numbers!r}."
        )
    return adaptive_conv(
        lhs,
        rhs[None],
        strides=window_strides,
        padding=padding,
        kernel_dilation=rhs_dilation,
        feature_group_count=feature_group_count,
        input_dilation=lhs_dilation,
        precision=precision,
        method=method,
    )


def resolve_geometry(
    x: Array,
    window: Shape,
    strides: Steps,
    padding: Padding,
    input_dilation: Steps,
    kernel_dilation: Steps,
    groups: int,
    precision: lax.PrecisionLike,
) -> tuple[Array, Geometry]:
    """Returns `x` with any CIRCULAR or REFLECT padding applied, and the remaining geometry."""
    strides = broadcast_steps("strides", strides, len(window))
    input_dilation = broadcast_steps("input_dilation", input_dilation, len(window))
    kernel_dilation = broadcast_steps("kernel_dilation", kernel_dilation, len(window))
    dilated_window = dilate_shape(window, kernel_dilation)
    x, zero_padding = resolve_padding(x, padding, dilated_window, strides, input_dilation)
    # Lowering happens outside any `default_matmul_precision` context, so read it while tracing.
    precision = precision or jax.default_matmul_precision.value
    return x, Geometry(
        window, strides, zero_padding, input_dilation, kernel_dilation, groups, precision
    )


def _correlate_batch(x: Array, kernel: Array, geometry: Geometry, method: str) -> Array:
    """Applies the primitive to a batch. A complex convolution consists of four real ones."""
    if jnp.iscomplexobj(x):
        correlate = functools.partial(_correlate_batch, geometry=geometry, method=method)
        return lax.complex(
            correlate(x.real, kernel.real) - correlate(x.imag, kernel.imag),
            correlate(x.real, kernel.imag) + correlate(x.imag, kernel.real),
        )
    images = x[None] if kernel.shape[0] == 1 else x[:, None]
    return lax.collapse(primitive.correlate(images, kernel, geometry=geometry, method=method), 0, 2)


def _prepare_operands(x: ArrayLike, kernel: ArrayLike) -> tuple[Array, Array]:
    """Checks the ranks and batch sizes, and promotes both operands to one inexact dtype."""
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    if x.ndim not in (3, 4, 5):
        raise ValueError(
            "x must have shape [batch, *spatial, channels] with 1 to 3 spatial axes, "
            f"got {x.shape}."
        )
    if kernel.ndim != x.ndim + 1:
        raise ValueError(
            f"kernel must have the {x.ndim + 1} axes [batch, *window, channels, features], "
            f"got shape {kernel.shape}."
        )
    if kernel.shape[0] not in (1, x.shape[0]):
        raise ValueError(
            f"kernel must have a batch size of 1 or {x.shape[0]}, got shape {kernel.shape}."
        )
    dtype = jnp.result_type(x, kernel)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"x and kernel must promote to a floating-point or complex dtype, got {dtype}."
        )
    return x.astype(dtype), kernel.astype(dtype)


def _check_channels(x: Array, kernel: Array, feature_group_count: int) -> None:
    group_channels, features = kernel.shape[-2:]
    if feature_group_count < 1:
        raise ValueError(f"feature_group_count must be positive, got {feature_group_count}.")
    if x.shape[-1] != group_channels * feature_group_count:
        raise ValueError(
            f"x must have {group_channels * feature_group_count} channels "
            f"({group_channels} per group of the kernel), got {x.shape[-1]}."
        )
    if features % feature_group_count:
        raise ValueError(
            f"feature_group_count must divide the {features} output channels, "
            f"got {feature_group_count}."
        )


def _is_channels_last(
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers, shape: Shape
) -> bool:
    try:
        layout = lax.conv_dimension_numbers(shape, shape, dimension_numbers)  # Reads only ranks.
    except TypeError:  # A malformed layout.
        return False
    return layout == get_dimension_numbers(len(shape) - 2)
