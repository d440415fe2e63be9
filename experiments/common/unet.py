"""A small U-Net, and the space-to-depth transform that lets it run at half resolution."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from acnn_jax.convolution import static_conv

_RESIDUAL_INIT = nn.initializers.variance_scaling(0.1, "fan_in", "normal")


class UNet(nn.Module):
    """A U-Net of residual blocks. Each level has half the resolution of the previous one.

    Attributes:
      widths: the number of channels at each level.
      blocks: the number of residual blocks at each level.
    """

    widths: Sequence[int]
    blocks: Sequence[int]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        (width, *inner_widths), encoder_block_count = self.widths, self.blocks[0] // 2
        for _ in range(encoder_block_count):
            x = _GatedBlock()(x)
        if inner_widths:
            batch_size, rows, columns, _ = x.shape
            patches = x.reshape(batch_size, rows // 2, 2, columns // 2, 2 * width).swapaxes(2, 3)
            coarse = nn.Dense(inner_widths[0], name="down")(patches.reshape(-1, 4 * width))
            inner_unet = UNet(inner_widths, self.blocks[1:], name="_UNet_0")
            coarse = inner_unet(coarse.reshape(*patches.shape[:3], -1))
            upsample = nn.Dense(4 * width, kernel_init=_RESIDUAL_INIT, name="up")
            fine = upsample(coarse.reshape(-1, inner_widths[0]))
            x += fine.reshape(patches.shape).swapaxes(2, 3).reshape(x.shape)
        for _ in range(self.blocks[0] - encoder_block_count):
            x = _GatedBlock()(x)
        return x


class _GatedBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = functools.partial(nn.Conv, x.shape[-1], (3, 3), conv_general_dilated=static_conv)
        value, gate = jnp.split(conv()(x), 2, -1)
        return x + conv(kernel_init=_RESIDUAL_INIT)(2 * value * nn.sigmoid(2 * gate))


def space_to_depth(planes: Array) -> Array:
    """Moves each 2x2 patch into the channels: [B, C, H, W] -> [B, H / 2, W / 2, 4 C]."""
    batch_size, channels, height, width = planes.shape
    patches = planes.reshape(batch_size, channels, height // 2, 2, width // 2, 2)
    return lax.collapse(patches.transpose(0, 2, 4, 1, 3, 5), 3)


def depth_to_space(x: Array) -> Array:
    """Inverts `space_to_depth`: [B, H / 2, W / 2, 4 C] -> [B, C, H, W]."""
    batch_size, rows, columns, _ = x.shape
    patches = x.reshape(batch_size, rows, columns, -1, 2, 2).transpose(0, 3, 1, 4, 2, 5)
    return patches.reshape(batch_size, -1, 2 * rows, 2 * columns)
