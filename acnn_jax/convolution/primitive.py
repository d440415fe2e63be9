"""The convolution and its kernel gradient, as JAX primitives.

Both are bilinear, and their transpose rules use the same two primitives, so derivatives of every
order run on the optimized methods. `custom_vjp` would not support forward mode. The method is
selected during lowering, when the platform and the devices are known, from the shapes of each
derivative.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import partitioning
from . import dispatch, native, patches, stacked
from .geometry import Geometry, Shape, transpose_weights

_correlate_p = Primitive("adaptive_conv")
_kernel_gradient_p = Primitive("adaptive_conv_kernel_gradient")


@functools.partial(jax.jit, static_argnames=("geometry", "method"), inline=True)
def correlate(x: Array, kernel: Array, *, geometry: Geometry, method: str) -> Array:
    """Maps [K, N, *spatial, C] and [K, *window, C // groups, O] to [K, N, *output_spatial, O]."""
    # Under shard_map, adding zero makes both operands vary over the same mesh axes. Its transpose
    # is the sum over devices that the gradient of a replicated operand needs.
    zero = jnp.zeros_like(x, shape=()) + jnp.zeros_like(kernel, shape=())
    y: Array = _correlate_p.bind(x + zero, kernel + zero, geometry=geometry, method=method)
    return y


def _get_output_shape(geometry: Geometry, x_shape: Shape, kernel_shape: Shape) -> Shape:
    return (*x_shape[:2], *geometry.get_output_shape(x_shape[2:-1]), kernel_shape[-1])


def _compute_input_gradient(
    dy: Array, x: ad.UndefinedPrimal, kernel: Array, *, geometry: Geometry, method: str
) -> Array:
    adjoint = geometry.get_adjoint(x.aval.shape[2:-1])
    dx: Array = _correlate_p.bind(
        dy, transpose_weights(kernel, geometry.groups), geometry=adjoint, method=method
    )
    return dx


ad.defbilinear(
    _correlate_p,
    _compute_input_gradient,
    lambda dy, x, _, **params: _kernel_gradient_p.bind(x, dy, **params),
)
ad.defbilinear(
    _kernel_gradient_p,
    lambda kernel, x, dy, **params: _compute_input_gradient(dy, x, kernel, **params),
    lambda kernel, x, _, **params: _correlate_p.bind(x, kernel, **params),
)


def _apply_batching_rule(
    primitive: Primitive,
    operands: tuple[Array, Array],
    axes: tuple[int | None, int | None],
    **params: Geometry | str,
) -> tuple[Array, int]:
    """Merges the mapped axis into K, or into N if it only adds images for the same kernels."""
    x_axis, other_axis = axes
    if primitive is _correlate_p and x_axis is not None and other_axis is None:
        x = jnp.moveaxis(operands[0], x_axis, 1)
        y = primitive.bind(lax.collapse(x, 1, 3), operands[1], **params)
        return y.reshape(*x.shape[:3], *y.shape[2:]), 1
    mapped = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in mapped if axis is not None)
    x, other = (
        lax.broadcast(operand, (size,)) if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in mapped
    )
    result = primitive.bind(lax.collapse(x, 0, 2), lax.collapse(other, 0, 2), **params)
    return result.reshape(*x.shape[:2], *result.shape[1:]), 0


def _is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """Returns whether XLA partitions the operation. Types omit the `in_shardings` of `jax.jit`."""
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, mlir.ShardingContext):
        return axis_context.num_devices > 1
    return partitioning.is_partitioned(context.avals_out[0].sharding.mesh)


def _register_rules(
    primitive: Primitive, operation: str, get_shape: Callable[[Geometry, Shape, Shape], Shape]
) -> None:
    """Implements `primitive` by the `Method` function `operation`. `other` is the kernel or dy."""

    def evaluate(
        x: Array,
        other: Array,
        *,
        geometry: Geometry,
        method: str,
        platform: str,
        is_partitioned: bool = False,
    ) -> Array:
        shape = get_shape(geometry, x.shape, other.shape)
        if 0 in (*x.shape, *other.shape, *shape):
            return jnp.zeros_like(x, shape=shape)
        features = other.shape[-1]
        if method == "auto":
            override = dispatch.get_method_override()
            method = override or dispatch.select_method(x.shape, features, geometry, platform)
        implementation = (
            dispatch.select_partitionable_method(method, x.shape[0], geometry)
            if is_partitioned
            else dispatch.create_method(method, x.shape[-1], features, geometry, platform)
        )
        # Only an accelerator's matrix units multiply 16-bit floats and accumulate in float32.
        uses_matrix_units = platform != "cpu" and implementation in (native, patches, stacked)
        dtype = x.dtype if uses_matrix_units else jnp.promote_types(x.dtype, jnp.float32)
        compute = getattr(implementation, operation)
        result: Array = compute(x.astype(dtype), other.astype(dtype), geometry)
        return result.astype(x.dtype)

    def lower(
        context: mlir.LoweringRuleContext, *operands: object, **params: Geometry | str
    ) -> Any:
        rule = mlir.lower_fun(evaluate, multiple_results=False)
        return rule(context, *operands, **params, is_partitioned=_is_partitioned(context))

    primitive.def_abstract_eval(
        lambda x, other, *, geometry, method: x.update(
            shape=get_shape(geometry, x.shape, other.shape), weak_type=False
        )
    )
    primitive.def_impl(
        lambda x, other, **params: evaluate(x, other, **params, platform=jax.default_backend())
    )
    batching.primitive_batchers[primitive] = functools.partial(_apply_batching_rule, primitive)
    for platform in ("cpu", "tpu", None):
        lowering = functools.partial(lower, platform=platform or "gpu")
        mlir.register_lowering(primitive, lowering, platform)


_register_rules(_correlate_p, "correlate", _get_output_shape)
_register_rules(_kernel_gradient_p, "compute_kernel_gradient", Geometry.get_kernel_shape)
