"""The baseline methods of conditioning a convolution, and one layer that selects a mode by name."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Real, Shaped

from . import manifold, partitioning, side_maps
from .convolution import static_conv
from .convolution.padding import Padding, Steps
from .errors import UsageError
from .functional import SideValues, apply_film
from .layers import AdaptiveConv

CONDITIONING_MODES = ("none", "channels", "film", "adaptive")


def append_side(x: Real[ArrayLike, "B *space C"], side: SideValues) -> Float[Array, "B *space C+Z"]:
    """Appends the side values to `x` as channels: the paper's CNN-X baseline.

    >>> append_side(jnp.ones((4, 12, 10, 3)), jnp.zeros((4, 2))).shape
    (4, 12, 10, 5)

    Args:
      x: the inputs, channels last.
      side: standardized side values: [Z], [B, Z], or a side map [B, *grid, Z]. If Z
        equals B, a shared vector must have the shape [1, Z].

    Returns:
      The C channels of `x`, followed by Z channels of side values.
    """
    x, side = jnp.asarray(x), jnp.asarray(side)
    side_maps.check_unambiguous_shape(side.shape, x.shape[:1])
    side_map = broadcast_side(side, x).astype(jnp.result_type(x, float))

    def concatenate_channels(x: Array, side_map: Array) -> Array:
        side_channels = jnp.broadcast_to(side_map, (*x.shape[:-1], side_map.shape[-1]))
        return jnp.concatenate([x, side_channels], -1)

    out_sharding = partitioning.infer_output_sharding(x, side_map, side_map)
    return partitioning.use_auto_axes(concatenate_channels, out_sharding)(x, side_map)


class FiLM(nn.Module):
    """Applies a per-channel scale and shift that an MLP generates from the side values.

    Feature-wise linear modulation (Perez et al., 2018). The MLP is a filter manifold that
    generates one weight per channel, so FiLM and `AdaptiveConv` differ only in which weights adapt.
    It is initialized to the identity.

    >>> import jax
    >>> x, side = jnp.ones((4, 12, 10, 3)), jnp.zeros((4, 2))
    >>> y, variables = FiLM(hidden=()).init_with_output(jax.random.key(0), x, side)
    >>> bool((y == x).all())
    True

    Attributes:
      hidden: the widths of the MLP's hidden layers.
    """

    hidden: Sequence[int] = (10, 40)

    @nn.compact
    def __call__(
        self, x: Real[ArrayLike, "B *space C"], side: SideValues
    ) -> Float[Array, "B *space C"]:
        """Returns `x * (1 + scale) + shift`. `side` is [Z], [B, Z] or a map [B, *grid, Z]."""
        x, side = jnp.asarray(x), jnp.asarray(side)
        if self.is_initializing():
            side_maps.check_unambiguous_shape(side.shape, x.shape[:1])
        if self.has_variable("params", "kernel"):  # Stored by `surgery.freeze`.
            params = self.variables["params"]
        else:
            init_fn = functools.partial(manifold.init, kernel_init=nn.initializers.zeros)
            side_size = jnp.atleast_1d(side).shape[-1]
            params = self.param("manifold", init_fn, side_size, x.shape[-1:], self.hidden)
        return apply_film(dict(params), x, side)


class ConditionedConv(nn.Module):
    """A convolution with a selectable conditioning mode, for ablations within one architecture.

    >>> import jax
    >>> layer = ConditionedConv(features=8, kernel_size=(3, 3), conditioning="channels")
    >>> x, side = jnp.ones((4, 12, 10, 3)), jnp.zeros((4, 2))
    >>> jax.eval_shape(layer.init, jax.random.key(0), x, side)["params"]["conv"]["kernel"].shape
    (3, 3, 5, 8)

    Attributes:
      features: the number of output channels.
      kernel_size: the window shape.
      conditioning: "none" ignores the side values, "channels" is CNN-X (`append_side`), "film"
        applies `FiLM` after the convolution, and "adaptive" is `AdaptiveConv`.
      hidden: the widths of the manifold's hidden layers, for "film" and "adaptive".
      strides, padding, kernel_init, bias_init, use_bias, kernel_dilation, method: as in
        `AdaptiveConv`.
    """

    features: int
    kernel_size: Sequence[int]
    conditioning: str = "adaptive"
    hidden: Sequence[int] = (10, 40)
    strides: Steps = 1
    padding: Padding = "SAME"
    kernel_init: Initializer = manifold.he_normal
    bias_init: Initializer = nn.initializers.zeros
    use_bias: bool = True
    kernel_dilation: Steps = 1
    method: str = "auto"

    @nn.compact
    def __call__(
        self, x: Real[ArrayLike, "*input_axes C"], side: SideValues
    ) -> Float[Array, "*output_axes {self.features}"]:
        """Convolves `x` [B, *space, C]. `side` is [Z], [B, Z] or a map [B, *grid, Z]."""
        check_conditioning(self.conditioning)
        options: dict[str, Any] = {
            "features": self.features,
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.kernel_dilation,
            "kernel_init": self.kernel_init,
            "bias_init": self.bias_init,
            "use_bias": self.use_bias,
            "name": "conv",
        }
        if self.conditioning == "adaptive":
            return AdaptiveConv(hidden=self.hidden, method=self.method, **options)(x, side)
        x = jnp.asarray(x)
        if self.conditioning == "channels":
            # After initialization, the kernel determines Z, so a 1-D `side` is a shared vector.
            x = append_side(x, side if self.is_initializing() else _create_side_map(side, x))
        conv_fn = functools.partial(static_conv, method=self.method)
        y = nn.Conv(conv_general_dilated=conv_fn, **options)(x)
        return FiLM(self.hidden, name="film")(y, side) if self.conditioning == "film" else y


def check_conditioning(conditioning: str) -> None:
    """Raises `UsageError` unless `conditioning` is in `CONDITIONING_MODES`."""
    if conditioning not in CONDITIONING_MODES:
        raise UsageError(
            f"conditioning must be one of {', '.join(CONDITIONING_MODES)}, got {conditioning!r}."
        )


def expand_conditioning(conditioning: str | Sequence[str], layer_count: int) -> tuple[str, ...]:
    """Returns one mode per layer, from either a single mode or `layer_count` modes."""
    modes = (conditioning,) if isinstance(conditioning, str) else tuple(conditioning)
    if len(modes) not in (1, layer_count):
        raise UsageError(
            f"conditioning must be one mode or a sequence of {layer_count} modes, "
            f"got {conditioning!r}."
        )
    return modes * (layer_count // len(modes))


def broadcast_side(
    side: SideValues, x: Real[ArrayLike, "B *space C"]
) -> Shaped[Array, "#B *#space Z"]:
    """Returns `side` as a side map whose batch and spatial axes broadcast against those of `x`."""
    return side_maps.repeat_over_tiles(_create_side_map(side, x), jnp.shape(x)[1:-1])


def _create_side_map(side: SideValues, x: ArrayLike) -> Array:
    return side_maps.to_side_map(jnp.asarray(side), jnp.shape(x)[:1], jnp.ndim(x) - 2)
