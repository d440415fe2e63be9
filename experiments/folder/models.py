"""Networks for arbitrary RGB images. `conditioning` has one mode for each conditioned layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from acnn_jax.backbones import ResNet18, load_params
from acnn_jax.conditioning import ConditionedConv, expand_conditioning
from acnn_jax.convolution import static_conv
from acnn_jax.data.sources import Dataset
from acnn_jax.errors import UsageError
from acnn_jax.manifold import he_normal
from acnn_jax.surgery import Adapted
from acnn_jax.variables import Params, Variables

from ..common.unet import UNet, depth_to_space, space_to_depth
from .rotation import undo_rotation

_INPUT_SCALE = 4.0  # Gives centered pixel values a standard deviation of about 1.
_POOLED_SIZE = 4
_BACKBONE_RATE_FACTOR = 0.01


class _Network(nn.Module):
    conditioning: Sequence[str]
    width: int
    hidden: Sequence[int]


class Encoder(_Network):
    """Maps each image to `output_count` values, multiplied by `output_scale`.

    With `pretrained` weights, the backbone is ResNet-18 with the first convolution of each stage
    conditioned. Otherwise it is a four-stage residual CNN. If `side` has the cosine and sine of
    the image's rotation at `rotation_offset`, the image is first turned upright. In training,
    Gaussian noise with a standard deviation of `side_noise` is added to `side`, so that the network
    cannot use it to memorize samples.
    """

    pretrained: str = ""
    output_count: int = 1
    output_scale: float = 1.0
    rotation_offset: int | None = None
    side_noise: float = 0.0

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> Array:
        modes = expand_conditioning(self.conditioning, 4)
        if (offset := self.rotation_offset) is not None:
            phasors = jnp.broadcast_to(side[..., offset : offset + 2], (len(image), 2))
            image = undo_rotation(image, phasors)
        if train and self.side_noise:
            side += self.side_noise * jax.random.normal(self.make_rng("dropout"), side.shape)
        x = (self._apply_resnet if self.pretrained else self._apply_convnet)(image, side, modes)
        x = nn.Dense(self.width if self.pretrained else 4 * self.width, kernel_init=he_normal)(x)
        output_layer = nn.Dense(self.output_count, kernel_init=nn.initializers.normal(0.01))
        return output_layer(nn.relu(x)) * self.output_scale

    @nn.nowrap
    def _apply_convnet(self, image: Array, side: Array, modes: Sequence[str]) -> Array:
        x = (image - 0.5) * _INPUT_SCALE
        residual_init = nn.initializers.variance_scaling(0.5, "fan_in", "normal")
        for stage, mode in enumerate(modes):
            width = (stage + 1) * self.width
            downsampling_conv = ConditionedConv(
                width, (3, 3), mode, self.hidden, strides=2, name=f"stage_{stage}"
            )
            residual_conv = nn.Conv(
                width, (3, 3), kernel_init=residual_init, conv_general_dilated=static_conv
            )
            x = nn.relu(downsampling_conv(x, side))
            x += nn.relu(residual_conv(x))
        # Pooling to a coarse grid preserves spatial layout, for any image size.
        pooled = jax.image.resize(x, (len(x), _POOLED_SIZE, _POOLED_SIZE, width), "linear")
        return lax.collapse(pooled, 1)

    @nn.nowrap
    def _apply_resnet(self, image: Array, side: Array, modes: Sequence[str]) -> Array:
        layers = tuple(
            f"block_{2 * stage}_first" for stage, mode in enumerate(modes) if mode != "none"
        )
        mode, *other_modes = set(modes) - {"none"} or {"none"}
        if other_modes:
            raise UsageError(
                "config.model.conditioning must use one mode for all conditioned layers of "
                f"ResNet-18, got {self.conditioning}."
            )
        resnet = ResNet18(frozen_stem=True, parent=None)
        backbone = Adapted(resnet, layers, self.hidden, conditioning=mode, name="backbone")
        features: Array = backbone(image, side)["stage4"].mean((1, 2))
        return features

    @nn.nowrap
    def load_pretrained_weights(self, variables: Variables, data: Dataset) -> Variables:
        """Returns `variables` with the backbone's weights replaced by those of `pretrained`."""
        pretrained = flatten_dict({"backbone": load_params(ResNet18(), self.pretrained)})
        return variables | {
            "params": unflatten_dict(flatten_dict(variables["params"]) | pretrained)
        }


def scale_backbone_updates(updates: Params) -> Params:
    """Lowers the backbone's learning rate.

    With frozen batch normalization, ResNet-18 collapses at the learning rate of the new head.
    """
    scaled = jax.tree.map(lambda update: _BACKBONE_RATE_FACTOR * update, updates["backbone"])
    return updates | {"backbone": scaled}


class Restorer(_Network):
    """A residual U-Net between conditioned layers, initialized to the identity function."""

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> Array:
        input_mode, middle_mode, output_mode = expand_conditioning(self.conditioning, 3)
        height, width = image.shape[1:3]
        planes = jnp.moveaxis((image - 0.5) * _INPUT_SCALE, -1, 1)
        x = space_to_depth(
            jnp.pad(planes, [(0, 0), (0, 0), (0, -height % 4), (0, -width % 4)], "edge")
        )
        x = ConditionedConv(
            self.width, (3, 3), input_mode, self.hidden, kernel_init=nn.initializers.lecun_normal()
        )(x, side)
        x += ConditionedConv(self.width, (3, 3), middle_mode, self.hidden)(nn.silu(x), side)
        x = UNet((self.width, 2 * self.width), (1, 1))(x)
        output_layer = ConditionedConv(
            12, (1, 1), output_mode, self.hidden, kernel_init=nn.initializers.zeros
        )
        residual = jnp.moveaxis(depth_to_space(output_layer(x, side)), 1, -1)[:, :height, :width]
        restored = image + residual / _INPUT_SCALE**2
        return restored if train else restored.clip(0, 1)
