"""The multi-column CNN (MCNN) baseline of Zhang et al. (2016)."""

from typing import ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from acnn_jax.convolution import static_conv
from acnn_jax.pooling import relu_max_pool

from ..common.density.images import PAD_VALUE
from ..common.density.model import apply_calibration
from .patch_layers import INPUT_SCALE

# (channels, kernel size) of each layer of each column.
_COLUMNS = (
    ((16, 9), (32, 7), (16, 7), (8, 7)),
    ((20, 7), (40, 5), (20, 5), (10, 5)),
    ((24, 5), (48, 3), (24, 3), (12, 3)),
)


class MCNN(nn.Module):
    """Maps whole frames to the mean number of people per pixel in each `stride`-pixel cell."""

    density_scale: float
    stride: ClassVar[int] = 4

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> dict[str, Array]:
        columns = []
        for column in _COLUMNS:
            x = (_pad_to_multiple(image, self.stride) - PAD_VALUE) * INPUT_SCALE
            for depth, (channels, kernel_size) in enumerate(column):
                x = nn.Conv(
                    channels,
                    (kernel_size, kernel_size),
                    conv_general_dilated=static_conv,
                    kernel_init=nn.initializers.he_normal(),
                )(x)
                x = relu_max_pool(x) if depth < 2 else nn.relu(x)
            columns.append(x)
        fused = nn.Dense(1, kernel_init=nn.initializers.normal(0.01))(jnp.concatenate(columns, -1))
        return apply_calibration(self, fused[..., 0] / self.density_scale)


def _pad_to_multiple(image: Array, stride: int) -> Array:
    pad_widths = [(0, -size % stride) for size in image.shape[1:3]]
    return jnp.pad(image, [(0, 0), *pad_widths, (0, 0)], constant_values=PAD_VALUE)
