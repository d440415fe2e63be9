"""Mixed precision for any model, without a `dtype` argument in each of its modules."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen as nn

from ..layers import AdaptiveConv, AdaptiveConvTranspose

_MATMUL_LAYERS = nn.Conv, nn.ConvTranspose, nn.Dense, AdaptiveConv, AdaptiveConvTranspose


def use_compute_dtype(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which convolutions and dense layers without a `dtype` use `dtype`.

    Weights, manifolds, norms, transforms and the loss stay in float32.
    """

    def intercept_call(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if (
            context.method_name != "__call__"
            or not isinstance(layer, _MATMUL_LAYERS)
            or layer.dtype
        ):
            return call(*args, **kwargs)
        object.__setattr__(layer, "dtype", jnp.dtype(dtype).type)  # A bound module is a copy.
        try:
            return call(*args, **kwargs).astype(jnp.float32)
        finally:
            object.__setattr__(layer, "dtype", None)

    return contextlib.nullcontext() if dtype == "float32" else nn.intercept_methods(intercept_call)
