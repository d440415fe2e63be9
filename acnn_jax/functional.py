"""The layers as pure functions of their parameters, which the Linen and NNX modules both call.

`params` is a manifold from `manifold.init`, or only a "kernel" and a "bias" in a frozen layer.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Shaped

from . import manifold, partitioning, side_maps
from .convolution import adaptive_conv, adaptive_conv_transpose
from .convolution.functions import resolve_geometry
from .convolution.geometry import Shape
from .convolution.padding import Padding, Steps
from .side_recorder import record_side

# One vector [Z], one per sample [*batch, Z], or a side map [*batch, *grid, Z]; or a list of these.
type SideValues = Shaped[ArrayLike, "*side_axes Z"] | Sequence[Any]

# For smaller tiles, combining the basis kernels' outputs is faster than generating each kernel.
_MIN_TILE_POSITIONS = 4


def get_window_shape(kernel_size: int | Sequence[int]) -> Shape:
    """Returns `kernel_size` as a tuple. As in `nn.Conv`, an integer specifies a 1-D window."""
    return (kernel_size,) if isinstance(kernel_size, int) else tuple(kernel_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseConvolution(abc.ABC):
    """The options of `AdaptiveConv` that define its computation, and that computation."""

    kernel_size: int | Sequence[int]
    strides: Steps
    padding: Padding
    kernel_dilation: Steps
    feature_group_count: int
    mask: ArrayLike | None
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None = None
    method: str = "auto"

    @classmethod
    def from_layer(cls, layer: object) -> Self:
        """Reads the options from the attributes of an adaptive or static Flax convolution."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(layer, name) for name in names if hasattr(layer, name)})

    def get_batch_shape(self, x: Array) -> Shape:
        """Returns the sizes of the axes of `x` that precede its spatial axes."""
        rank = len(get_window_shape(self.kernel_size))
        if x.ndim <= rank:
            raise ValueError(
                f"x must have at least {rank + 1} axes for a {rank}-D window, got shape {x.shape}."
            )
        return x.shape[: -rank - 1]

    def get_kernel_shape(self, input_channels: int, output_channels: int) -> Shape:
        """Returns the shape of one kernel, which `mask` must also have."""
        channels = self._get_kernel_channels(input_channels, output_channels)
        kernel_shape = (*get_window_shape(self.kernel_size), *channels)
        if self.mask is not None and jnp.shape(self.mask) != kernel_shape:
            raise ValueError(
                f"mask must have the kernel's shape {kernel_shape}, got {jnp.shape(self.mask)}."
            )
        return kernel_shape

    def apply(self, params: manifold.Params, x: Array, side: Array) -> Array:
        """Convolves `x` [*batch, *space, C] with the weights that `params` generates for `side`."""
        batch_shape = self.get_batch_shape(x)
        sample_shape = x.shape[len(batch_shape) :]
        rank = len(sample_shape) - 1
        side_map = side_maps.to_side_map(side, batch_shape, rank).astype(self.param_dtype)
        record_side(params, side_map)

        x = x.reshape(math.prod(batch_shape), *sample_shape)
        x = x.astype(self.dtype or jnp.result_type(x, params["kernel"]))
        if "kernel_basis" not in params:
            y, biases = self._apply_kernels(x, params["kernel"][None]), params.get("bias")
        elif math.prod(side_map.shape[1:-1]) == 1:
            kernels, biases = side_maps.vmap_over_positions(manifold.apply, params, side_map)
            y = self._apply_kernels(x, kernels.reshape(len(side_map), *params["kernel"].shape))
        else:
            y, biases = self._apply_side_map(x, params, side_map), None
        if biases is not None:
            y += lax.broadcast_to_rank(biases, y.ndim).astype(y.dtype)
        return y.reshape(*batch_shape, *y.shape[1:])

    def _get_kernel_channels(self, input_channels: int, output_channels: int) -> tuple[int, int]:
        return input_channels // self.feature_group_count, output_channels

    def _apply_kernels(self, x: Array, kernels: Array, **overrides: Any) -> Array:
        """Convolves with the masked `kernels`. `overrides` replace the layer's options."""
        if self.mask is not None:
            mask = partitioning.cast_to_context_mesh(jnp.asarray(self.mask))
            kernels *= mask.astype(kernels.dtype)[None]
        options = {
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.kernel_dilation,
            "feature_group_count": self.feature_group_count,
            "precision": self.precision,
            "method": self.method,
        }
        dtype = self.preferred_element_type or x.dtype
        x, kernels = x.astype(dtype), kernels.astype(x.dtype).astype(dtype)
        return self._convolve_inputs(x, kernels, **options | overrides)

    @abc.abstractmethod
    def _convolve_inputs(self, x: Array, kernels: Array, **options: Any) -> Array:
        """Applies `kernels`, with the `options` of `adaptive_conv`."""

    @abc.abstractmethod
    def _apply_side_map(self, x: Array, params: manifold.Params, side_map: Array) -> Array:
        """Returns the outputs for a side map, including the biases."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(BaseConvolution):
    """The computation of `AdaptiveConv`."""

    input_dilation: Steps

    def _convolve_inputs(self, x: Array, kernels: Array, **options: Any) -> Array:
        options.setdefault("input_dilation", self.input_dilation)
        return adaptive_conv(x, kernels, **options)

    def _apply_side_map(self, x: Array, params: manifold.Params, side_map: Array) -> Array:
        padded, geometry = resolve_geometry(
            x,
            params["kernel"].shape[:-2],
            self.strides,
            self.padding,
            self.input_dilation,
            self.kernel_dilation,
            self.feature_group_count,
            self.precision,
        )
        side_map = side_maps.sample_at_window_centers(
            side_map, x.shape[1:-1], padded.shape[1:-1], geometry
        )
        tile_shape = side_maps.get_tile_shape(
            side_map, geometry.get_output_shape(padded.shape[1:-1])
        )
        if math.prod(tile_shape) >= _MIN_TILE_POSITIONS:
            return side_maps.convolve_tiles(self._apply_kernels, padded, params, side_map, geometry)
        return side_maps.convolve_pixels(self._apply_kernels, x, params, side_map)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedConvolution(BaseConvolution):
    """The computation of `AdaptiveConvTranspose`."""

    transpose_kernel: bool
    blocks: int

    def _get_kernel_channels(self, input_channels: int, output_channels: int) -> tuple[int, int]:
        if self.transpose_kernel:
            input_channels, output_channels = output_channels, input_channels
        return super()._get_kernel_channels(input_channels, output_channels)

    def _convolve_inputs(self, x: Array, kernels: Array, **options: Any) -> Array:
        return adaptive_conv_transpose(
            x, kernels, transpose_kernel=self.transpose_kernel, **options
        )

    def _apply_side_map(self, x: Array, params: manifold.Params, side_map: Array) -> Array:
        if self.transpose_kernel and self.blocks > 1:
            raise ValueError(
                f"blocks must be 1 for a side map with transpose_kernel=True, got {self.blocks}."
            )
        return side_maps.convolve_pixels(self._apply_kernels, x, params, side_map)


def apply_film(params: manifold.Params, x: Array, side: Array) -> Array:
    """Returns `x * (1 + scale) + shift`, where `params` generates both from `side`."""
    side_map = side_maps.to_side_map(side, x.shape[:1], x.ndim - 2).astype(jnp.float32)
    # Validate first, so that an error reports the shape of `side` and not of the weights.
    side_maps.get_tile_shape(side_map, x.shape[1:-1])
    record_side(params, side_map)
    weights: list[Array]
    if "kernel_basis" not in params:
        weights = [params["kernel"], params["bias"]]
    else:
        weights = [
            side_maps.repeat_over_tiles(values, x.shape[1:-1])
            for values in side_maps.vmap_over_positions(manifold.apply, params, side_map)
        ]
    dtype = jnp.result_type(x, float)
    scale, shift = (lax.broadcast_to_rank(weight, x.ndim).astype(dtype) for weight in weights)
    return x * (1 + scale) + shift
