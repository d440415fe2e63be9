"""ResNet-18 (He et al., 2016), with each batch norm folded into a scale and a bias."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax
from jaxtyping import Float

from ..convolution import static_conv
from .imagenet import (
    CLASS_COUNT,
    LayerParams,
    NamedArrays,
    convert_to_flax_layout,
    standardize_image,
)

STAGE_NAMES = ("stage1", "stage2", "stage3", "stage4")

_BLOCK_COUNT = 8
_BATCH_NORM_EPSILON = 1e-5


class ResNet18(nn.Module):
    """ResNet-18, optionally truncated after its first `blocks` residual blocks.

    A stage consists of two blocks. The first stage has an output stride of 4 and 64 channels, and
    each later stage doubles both.

    >>> import jax
    >>> image = jnp.ones((1, 32, 32, 3))
    >>> outputs, _ = jax.eval_shape(ResNet18(blocks=2).init_with_output, jax.random.key(0), image)
    >>> outputs["stage1"].shape
    (1, 8, 8, 64)

    Attributes:
      blocks: the number of residual blocks. The classifier is included only with all 8.
      frozen_stem: whether to stop the gradient before the first convolution, which also avoids
        backpropagation through the max pooling.
      layers: the output keys of the full network: "stage1" to "stage4", "block0" to "block7", and
        "fc" for the logits.
    """

    blocks: int = _BLOCK_COUNT
    frozen_stem: bool = False
    layers: ClassVar[tuple[str, ...]] = (
        *STAGE_NAMES,
        *(f"block{index}" for index in range(_BLOCK_COUNT)),
        "fc",
    )

    @nn.compact
    def __call__(
        self, image: Float[Array | np.ndarray, "B H W #3"]
    ) -> dict[str, Float[Array, "B ..."]]:
        """Returns each layer's activations by name, for RGB values in [0, 1]."""
        x = _ScaledConv(64, 7, 2, name="stem")(jnp.asarray(standardize_image(image)))
        x = lax.stop_gradient(x) if self.frozen_stem else x
        x = _max_pool_nonnegative(nn.relu(x))
        outputs = {}
        for block in range(self.blocks):
            width = 64 * 2 ** (block // 2)
            stride = width // x.shape[-1]
            y = nn.relu(_ScaledConv(width, 3, stride, name=f"block_{block}_first")(x))
            if stride > 1:
                x = _ScaledConv(width, 1, stride, name=f"block_{block}_shortcut")(x)
            x = nn.relu(x + _ScaledConv(width, 3, 1, name=f"block_{block}_second")(y))
            outputs[f"block{block}"] = x
            if block % 2:
                outputs[STAGE_NAMES[block // 2]] = x
        if self.blocks == _BLOCK_COUNT:
            outputs["fc"] = nn.Dense(CLASS_COUNT, name="fc")(x.mean((1, 2)))
        return outputs

    @nn.nowrap
    def import_params(self, arrays: NamedArrays) -> dict[str, LayerParams]:
        """Returns this module's parameters, given `arrays` with timm's or torchvision's names."""
        timm_names = {"stem": ("conv1", "bn1")}
        for block in range(self.blocks):
            prefix = f"layer{block // 2 + 1}.{block % 2}"
            timm_names[f"block_{block}_first"] = f"{prefix}.conv1", f"{prefix}.bn1"
            timm_names[f"block_{block}_second"] = f"{prefix}.conv2", f"{prefix}.bn2"
            if block and block % 2 == 0:
                shortcut = f"{prefix}.downsample"
                timm_names[f"block_{block}_shortcut"] = f"{shortcut}.0", f"{shortcut}.1"
        params = {
            name: _fold_batch_norm(arrays, conv_name, norm_name)
            for name, (conv_name, norm_name) in timm_names.items()
        }
        if self.blocks == _BLOCK_COUNT:
            params["fc"] = convert_to_flax_layout(arrays["fc.weight"], arrays["fc.bias"])
        return params


class _ScaledConv(nn.Module):
    features: int
    kernel_size: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = nn.Conv(
            self.features,
            kernel_size=(self.kernel_size, self.kernel_size),
            strides=self.stride,
            padding=self.kernel_size // 2,
            use_bias=False,
            conv_general_dilated=static_conv,
        )
        nn.share_scope(self, conv)
        y = conv(x)
        scale = self.param("scale", nn.initializers.ones, (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return y * jnp.expand_dims(scale, (0, 1, 2)) + jnp.expand_dims(bias, (0, 1, 2))


def _max_pool_nonnegative(x: Array) -> Array:
    """Applies 3x3 max pooling with stride 2 to `x` >= 0. `nn.max_pool` is slower on a CPU."""
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    for axis in (1, 2):
        before, center, after = (
            lax.slice_in_dim(x, offset, x.shape[axis] - 2 + offset, 2, axis) for offset in range(3)
        )
        x = jnp.maximum(jnp.maximum(before, center), after)
    return x


def _fold_batch_norm(arrays: NamedArrays, conv_name: str, norm_name: str) -> LayerParams:
    kernel = arrays[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
    variance = arrays[f"{norm_name}.running_var"]
    scale = arrays[f"{norm_name}.weight"] / np.sqrt(variance + _BATCH_NORM_EPSILON)
    bias = arrays[f"{norm_name}.bias"] - scale * arrays[f"{norm_name}.running_mean"]
    # Rescale the filters to unit RMS norm, as at initialization, so default learning rates apply.
    rms_norm = np.sqrt((kernel**2).sum() / kernel.shape[-1])
    return {"kernel": kernel / rms_norm, "scale": scale * rms_norm, "bias": bias}
