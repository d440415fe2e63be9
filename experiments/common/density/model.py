"""A fully convolutional density network that is conditioned on a side map."""

from collections.abc import Sequence
from typing import ClassVar

from flax import linen as nn
from jax import Array

from acnn_jax.backbones.resnet import ResNet18
from acnn_jax.backbones.weights import load_params
from acnn_jax.conditioning import ConditionedConv, expand_conditioning
from acnn_jax.data.sources import Dataset
from acnn_jax.side_maps import to_side_map
from acnn_jax.variables import Variables

_LOGIT_OFFSET = -4.0  # Most cells are empty.


class MapNet(nn.Module):
    """The first blocks of ResNet-18, then dilated convolutions conditioned on a side map.

    Its output "density" is the mean number of people per pixel in each `stride`-pixel cell.

    Attributes:
      conditioning: one mode, or one for each dilated convolution.
      block_count: the number of ResNet-18 blocks, 3 or 4.
      pretrained: the source of their weights; empty for random initialization.
      width: the number of channels of the dilated convolutions.
      dilations: the dilation of each of them.
      hidden: the hidden layer sizes of their filter-manifold networks.
    """

    conditioning: str | Sequence[str]
    block_count: int
    pretrained: str
    width: int
    dilations: Sequence[int]
    hidden: Sequence[int]
    stride: ClassVar[int] = 8

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> dict[str, Array]:
        backbone = ResNet18(self.block_count, frozen_stem=bool(self.pretrained), name="backbone")
        x = nn.Dense(self.width, name="narrow")(backbone(image)[f"block{self.block_count - 1}"])
        side = to_side_map(side, image.shape[:1], 2)[:, :: self.stride, :: self.stride]
        modes = expand_conditioning(self.conditioning, len(self.dilations))
        for index, (dilation, mode) in enumerate(zip(self.dilations, modes, strict=True)):
            conv = ConditionedConv(
                features=self.width,
                kernel_size=(3, 3),
                conditioning=mode,
                hidden=self.hidden,
                kernel_dilation=dilation,
                name=f"conv_{index}",
            )
            x += conv(nn.silu(nn.RMSNorm()(x)), side)
        zeros = nn.initializers.zeros
        logits = nn.Dense(1, kernel_init=zeros, name="count")(nn.silu(nn.RMSNorm()(x)))[..., 0]
        return apply_calibration(self, nn.softplus(logits + _LOGIT_OFFSET) / self.stride**2)

    @nn.nowrap
    def load_pretrained_backbone(self, variables: Variables, data: Dataset) -> Variables:
        backbone = load_params(ResNet18(self.block_count), self.pretrained)
        return variables | {"params": variables["params"] | {"backbone": backbone}}


def apply_calibration(network: nn.Module, density: Array) -> dict[str, Array]:
    """Returns `network`'s outputs: `density` times any gain fitted on the validation split."""
    return {"density": density * network.get_variable("calibration", "gain", 1.0)}
