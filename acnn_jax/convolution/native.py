"""XLA's built-in convolution, vmapped over the kernels. This defines the operation."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from .geometry import Geometry, get_dimension_numbers


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=geometry.strides,
        padding=geometry.padding,
        lhs_dilation=geometry.input_dilation,
        rhs_dilation=geometry.kernel_dilation,
        dimension_numbers=get_dimension_numbers(len(geometry.window)),
        feature_group_count=geometry.groups,
        precision=geometry.precision,
    )
    return jax.vmap(convolve)(x, kernel)


def compute_kernel_gradient(x: Array, dy: Array, geometry: Geometry) -> Array:
    zero_kernel = jnp.zeros_like(x, shape=geometry.get_kernel_shape(x.shape, dy.shape))
    transposed = jax.linear_transpose(lambda kernel: correlate(x, kernel, geometry), zero_kernel)
    gradient: Array = transposed(dy)[0]
    return gradient
