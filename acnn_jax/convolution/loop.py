"""Runs one standard convolution per kernel, which is much faster on a CPU than a grouped one.

XLA's kernel gradient is slow on a CPU even for one kernel, so the gradient uses `patches`.
"""

import jax.numpy as jnp
from jax import Array, lax

from . import native
from .geometry import Geometry
from .patches import compute_kernel_gradient

__all__ = ["compute_kernel_gradient", "correlate"]

_SIMD_WIDTH = 8


def correlate(x: Array, kernel: Array, geometry: Geometry) -> Array:
    features = kernel.shape[-1]
    if geometry.groups == 1:  # Fill the SIMD registers: 32 output channels are faster than 26.
        kernel = jnp.pad(kernel, [(0, 0)] * (kernel.ndim - 1) + [(0, -features % _SIMD_WIDTH)])
    y: Array = lax.map(
        lambda pair: native.correlate(pair[0], pair[1], geometry)[0], (x[:, None], kernel[:, None])
    )
    return y[..., :features]
