"""The compact network: a small residual CNN in which every convolution is conditioned.

It has no Wiener stage, so the side values affect the output only through its filters, and `freeze`
converts the adaptive variant into a static CNN for one blur.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from jaxtyping import Float

from acnn_jax.conditioning import ConditionedConv
from acnn_jax.side import SideEncoding
from acnn_jax.tiles import get_cell_indices

from ..common.unet import depth_to_space, space_to_depth

MAP_TILE_SIZE = 16  # With a side map, the pixels of each tile of this size share their filters.

_INPUT_GAIN = 12.0  # Gives the high-pass input a standard deviation of the order of 1.
_OUTPUT_GAIN = 0.125


class CompactNet(nn.Module):
    """Predicts a residual from the image's high frequencies, at half resolution.

    `side` is [B, Z], or a map [B, rows, columns, Z] whose cells cover the image evenly.

    Attributes:
      encoding: the encoding of the side values.
      conditioning: the mode of every convolution, as in `ConditionedConv`.
      width: the number of feature channels.
      block_count: the number of residual blocks, each of two 3x3 convolutions.
      hidden: the widths of each manifold's hidden layers.
    """

    encoding: SideEncoding
    conditioning: str
    width: int
    block_count: int
    hidden: Sequence[int]

    @nn.compact
    def __call__(
        self, image: Float[Array, "B H W 3"], side: Float[Array, "B *grid Z"], train: bool = False
    ) -> Float[Array, "B H W 3"]:
        height, width = image.shape[1:3]
        has_map = side.ndim == 4
        if has_map:
            side = _sample_tile_centers(side, height, width)
        side = _scale_direction_by_length(side, self.encoding)
        multiple = MAP_TILE_SIZE if has_map else 2
        # Unlike `-size % multiple`, this form can be traced with the symbolic sizes of an export.
        padding = [
            (0, (size + multiple - 1) // multiple * multiple - size) for size in (height, width)
        ]
        padded = jnp.pad(image, [(0, 0), *padding, (0, 0)], "edge")
        conv = functools.partial(
            ConditionedConv, conditioning=self.conditioning, hidden=self.hidden
        )
        scaled_normal = functools.partial(
            nn.initializers.variance_scaling, mode="fan_in", distribution="normal"
        )

        x = _INPUT_GAIN * _remove_local_mean(space_to_depth(jnp.moveaxis(padded, -1, 1)))
        x = conv(self.width, (5, 5), kernel_init=scaled_normal(1.0), name="head")(x, side)
        for index in range(self.block_count):
            first = conv(self.width, (3, 3), name=f"block_{index}_first")
            second = conv(
                self.width, (3, 3), kernel_init=scaled_normal(0.1), name=f"block_{index}_second"
            )
            x += second(nn.relu(first(x, side)), side)
        x = conv(3 * 4, (3, 3), kernel_init=nn.initializers.zeros, name="tail")(x, side)
        restored = image + _OUTPUT_GAIN * jnp.moveaxis(depth_to_space(x), 1, -1)[:, :height, :width]
        return restored if train else restored.clip(0, 1)


def _remove_local_mean(x: Float[Array, "B h w 12"]) -> Float[Array, "B h w 12"]:
    """Subtracts each color's mean over 6x6 pixels from the output of `space_to_depth`.

    Low frequencies hold most of an image's power, and would make the first layer ill-conditioned.
    """
    mean = x.reshape(*x.shape[:3], 3, 4).mean(-1)
    mean = jnp.pad(mean, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    mean = (mean[:, :-2] + mean[:, 1:-1] + mean[:, 2:]) / 3
    mean = (mean[:, :, :-2] + mean[:, :, 1:-1] + mean[:, :, 2:]) / 3
    return x - jnp.repeat(mean, 4, -1)


def _scale_direction_by_length(side: Array, encoding: SideEncoding) -> Array:
    """Scales the angle's encoding by the length, as a short blur depends little on its angle."""
    if encoding.names != ["length", "angle"]:
        return side
    column = encoding.columns[0]
    length = side[..., :1] * column.scale + column.mean
    rms_length = float(np.hypot(column.mean, column.scale))
    return jnp.concatenate([side[..., :1], side[..., 1:] * length / rms_length], -1)


def _sample_tile_centers(side: Array, height: int, width: int) -> Array:
    rows, columns = (
        get_cell_indices(np.arange(0, size, MAP_TILE_SIZE) + MAP_TILE_SIZE // 2, size, count)
        for size, count in ((height, side.shape[1]), (width, side.shape[2]))
    )
    return side[:, rows][:, :, columns]
