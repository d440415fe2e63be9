"""Linen modules that join a filter manifold to a convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from . import manifold, side_maps
from .convolution import adaptive_conv, adaptive_conv_transpose
from .convolution.functions import resolve_geometry
from .convolution.geometry import Shape
from .convolution.padding import Padding, Steps

_MIN_TILE_POSITIONS = 4  # For fewer, mixing convolutions is faster than generating each kernel.

# Flax traces an initialiser on every call to check shapes; under jit that trace is cached.
_init_manifold = jax.jit(
    manifold.init,
    static_argnums=(1, 2, 3),
    static_argnames=("blocks", "bias_size", "kernel_init", "bias_init", "dtype"),
)


class _GeneratedConv(nn.Module):
    """What both layers share. A subclass adds the kernel's channels and the convolution."""

    features: int
    kernel_size: int | Sequence[int]
    hidden: Sequence[int] = (10, 40)
    strides: Steps = 1
    padding: Padding = "SAME"
    kernel_dilation: Steps = 1
    feature_group_count: int = 1
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = manifold.he_normal
    bias_init: Initializer = nn.initializers.zeros
    blocks: int = 1
    method: str = "auto"

    def _kernel_channels(self, inputs: int) -> tuple[int, int]:
        return inputs // self.feature_group_count, self.features

    @nn.nowrap
    def _convolve(self, x: Array, kernels: Array, **options: Any) -> Array:
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: ArrayLike, side: ArrayLike) -> Array:
        """Maps x [*batch, *space, C] and side [Z], [*batch, Z] or [*batch, *space, Z]."""
        x = jnp.asarray(x)
        window = (self.kernel_size,) if isinstance(self.kernel_size, int) else self.kernel_size
        if x.ndim <= len(window):
            raise ValueError(f"x of shape {x.shape} has too few axes for the window {window}.")
        batch, sample = x.shape[: -len(window) - 1], x.shape[-len(window) - 1 :]
        side = side_maps.as_map(side, batch, len(window)).astype(self.param_dtype)
        shape = (*window, *self._kernel_channels(x.shape[-1]))
        frozen = self.has_variable("params", "kernel")  # By `surgery.freeze`.
        params = dict(self.variables["params"]) if frozen else self._manifold(side.shape[-1], shape)

        x = x.reshape(math.prod(batch), *sample)
        x = x.astype(self.dtype or jnp.result_type(x, params["kernel"]))
        if frozen:
            y, biases = self._apply(x, params["kernel"][None]), params.get("bias")
        elif math.prod(side.shape[1:-1]) == 1:
            kernels, biases = side_maps.each(manifold.apply, params, side)
            y = self._apply(x, kernels.reshape(len(side), *params["kernel"].shape))
        else:
            y, biases = self._apply_map(x, params, side), None
        if biases is not None:
            y += lax.broadcast_to_rank(biases, y.ndim).astype(y.dtype)
        return y.reshape(*batch, *y.shape[1:])

    def _manifold(self, side_size: int, kernel_shape: Shape) -> manifold.Params:
        if self.mask is not None and jnp.shape(self.mask) != kernel_shape:
            raise ValueError(f"mask has shape {jnp.shape(self.mask)}, the kernel {kernel_shape}.")
        init = functools.partial(
            _init_manifold,
            blocks=self.blocks,
            bias_size=self.features if self.use_bias else 0,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dtype=self.param_dtype,
        )
        return dict(self.param("manifold", init, side_size, kernel_shape, tuple(self.hidden)))

    @nn.nowrap
    def _apply(self, x: Array, kernels: Array, **changes: Any) -> Array:
        if self.mask is not None:
            kernels *= jnp.asarray(self.mask, kernels.dtype)[None]
        options = {
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.kernel_dilation,
            "feature_group_count": self.feature_group_count,
            "precision": self.precision,
            "method": self.method,
        }
        return self._convolve(x, kernels.astype(x.dtype), **options | changes)

    @nn.nowrap
    def _apply_map(self, x: Array, params: manifold.Params, side: Array) -> Array:
        """The outputs for a side map, biases included."""
        raise NotImplementedError


class AdaptiveConv(_GeneratedConv):
    """`nn.Conv` with a kernel and bias that are generated from side information.

    Kang, Dhar and Chan (2017), section 3.1: `y = x * g(side; w)`, where g is a filter-manifold
    network. Standardise the side values. One side vector [Z] for the whole batch costs one kernel
    and one ordinary convolution. A map [B, h, w, Z], whose h and w divide the output's height
    and width, gives each of h x w tiles its own kernel. A tile can be a row or a single pixel.

    >>> layer = AdaptiveConv(features=8, kernel_size=(3, 3))
    >>> x, side = jnp.ones((4, 12, 10, 3)), jnp.zeros((4, 2))
    >>> layer.apply(layer.init(jax.random.key(0), x, side), x, side).shape
    (4, 12, 10, 8)

    Attributes:
      hidden: the widths of the manifold's hidden layers.
      blocks: above 1, FMN-in-FMN with this many blocks of output channels, for wide layers.
      method: how to convolve, as in `adaptive_conv`.
      kernel_init: draws the kernel that a new layer applies for every side vector. He normal by
        default, which suits ReLU; `nn.Conv` defaults to LeCun normal.

    The other attributes are those of `nn.Conv`. Give them by keyword.
    """

    input_dilation: Steps = 1

    @nn.nowrap
    def _convolve(self, x: Array, kernels: Array, **options: Any) -> Array:
        options.setdefault("input_dilation", self.input_dilation)
        return adaptive_conv(x, kernels, **options)

    @nn.nowrap
    def _apply_map(self, x: Array, params: manifold.Params, side: Array) -> Array:
        steps = self.strides, self.padding, self.input_dilation, self.kernel_dilation
        bordered, geometry = resolve_geometry(
            x, params["kernel"].shape[:-2], *steps, self.feature_group_count, self.precision
        )
        side = side_maps.at_centres(side, x.shape[1:-1], bordered.shape[1:-1], geometry)
        tile_shape = side_maps.get_tile_shape(side, geometry.output_space(bordered.shape[1:-1]))
        if math.prod(tile_shape) >= _MIN_TILE_POSITIONS:
            return side_maps.convolve_tiles(self._apply, bordered, params, side, geometry)
        return side_maps.convolve_pixels(self._apply, x, params, side)


class AdaptiveConvTranspose(_GeneratedConv):
    """`nn.ConvTranspose` with generated weights. Attributes are its own and `AdaptiveConv`'s.

    >>> layer = AdaptiveConvTranspose(features=8, kernel_size=(3, 3), strides=2)
    >>> x, side = jnp.ones((4, 12, 10, 3)), jnp.zeros((4, 2))
    >>> layer.apply(layer.init(jax.random.key(0), x, side), x, side).shape
    (4, 24, 20, 8)
    """

    transpose_kernel: bool = False

    def _kernel_channels(self, inputs: int) -> tuple[int, int]:
        if self.transpose_kernel:
            return self.features // self.feature_group_count, inputs
        return super()._kernel_channels(inputs)

    @nn.nowrap
    def _convolve(self, x: Array, kernels: Array, **options: Any) -> Array:
        return adaptive_conv_transpose(
            x, kernels, transpose_kernel=self.transpose_kernel, **options
        )

    @nn.nowrap
    def _apply_map(self, x: Array, params: manifold.Params, side: Array) -> Array:
        if self.transpose_kernel and self.blocks > 1:
            raise ValueError("With transpose_kernel, a side map needs blocks=1.")
        return side_maps.convolve_pixels(self._apply, x, params, side)
