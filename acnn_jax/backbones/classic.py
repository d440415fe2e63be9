"""AlexNet and VGG16: convolutions followed by the dense layers FC6, FC7 and FC8.

Both map RGB images in [0, 1] to every layer's activations after the ReLU, by layer name. Under
`jit`, dead code elimination removes the layers after the last one that is used.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import NDArray

from ..normalisation import local_response_norm
from ..pooling import relu_max_pool
from .imagenet import (
    CLASS_COUNT,
    LayerParams,
    NamedArrays,
    convert_to_flax_layout,
    standardize_image,
)
from .winograd import winograd_conv

DENSE_WIDTHS = {"fc6": 4096, "fc7": 4096, "fc8": CLASS_COUNT}

_MIN_WINOGRAD_CHANNELS = 128  # With fewer channels, the transforms cost more than they save.
_VGG_STAGE_LAYERS = {
    stage: [f"conv{stage}_{index + 1}" for index in range(depth)]
    for stage, depth in enumerate((2, 2, 3, 3, 3), start=1)
}
_CAFFE_BGR_MEAN = np.array([103.939, 116.779, 123.68], np.float32, ndmin=4)
# Output channels, kernel size, stride, padding and feature group count.
_ALEXNET_CONVS = {
    "conv1": (96, 11, 4, 0, 1),
    "conv2": (256, 5, 1, 2, 2),
    "conv3": (384, 3, 1, 1, 1),
    "conv4": (384, 3, 1, 1, 2),
    "conv5": (256, 3, 1, 1, 2),
}


class VGG16(nn.Module):
    """VGG16 (Simonyan and Zisserman, 2015). The pretrained weights require 224x224 images.

    >>> VGG16.layers[-4:]
    ('conv5_3', 'fc6', 'fc7', 'fc8')
    >>> params = load_params(VGG16(), "timm/vgg16.tv_in1k")  # doctest: +SKIP
    >>> VGG16().apply({"params": params}, jnp.ones((1, 224, 224, 3)))["fc7"].shape  # doctest: +SKIP
    (1, 4096)

    Attributes:
      layers: the layer names, which are the keys of the output.
      optimize_for_cpu: whether to use Winograd convolution, and to process one image at a time in
        the early stages. `FeatureExtractor` sets it on a CPU. The outputs differ only by rounding.
    """

    optimize_for_cpu: bool = False

    layers: ClassVar[tuple[str, ...]] = (
        *(name for names in _VGG_STAGE_LAYERS.values() for name in names),
        *DENSE_WIDTHS,
    )

    @nn.compact
    def __call__(
        self, image: Float[Array | np.ndarray, "B H W 3"]
    ) -> dict[str, Float[Array, "B ..."]]:
        """Returns each layer's activations by name, for RGB values in [0, 1]."""
        early_stages, x = (1, 2, 3), jnp.asarray(standardize_image(image))
        if self.optimize_for_cpu:
            # One image at a time keeps the large feature maps in the CPU cache, and reuses buffers.
            scan_images: Any = nn.scan(
                lambda module, _, x: ((), _apply_vgg_stages(module, x, early_stages)),
                variable_broadcast="params",
                split_rngs={"params": False},
            )
            _, stacked_outputs = scan_images(self, (), x[:, None])
            x, early_outputs = jax.tree.map(lambda y: y[:, 0], stacked_outputs)
        else:
            x, early_outputs = _apply_vgg_stages(self, x, early_stages)
        x, late_outputs = _apply_vgg_stages(self, x, (4, 5))
        return {**early_outputs, **late_outputs, **_apply_dense_layers(self, x)}

    @nn.nowrap
    def import_params(self, arrays: NamedArrays) -> dict[str, LayerParams]:
        """Returns this module's parameters, given `arrays` with timm's names."""
        conv_names = (f"features.{i}" for i in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28))
        timm_names = *conv_names, "pre_logits.fc1", "pre_logits.fc2", "head.fc"
        return {
            name: _convert_layer(name, arrays[f"{timm_name}.weight"], arrays[f"{timm_name}.bias"])
            for name, timm_name in zip(self.layers, timm_names, strict=True)
        }


class AlexNet(nn.Module):
    """Caffe's AlexNet (Krizhevsky et al., 2012), for 224x224 images as in the ONNX model zoo.

    It converts its input to BGR in [0, 255], and subtracts ImageNet's mean color.

    >>> AlexNet.layers
    ('conv1', 'conv2', 'conv3', 'conv4', 'conv5', 'fc6', 'fc7', 'fc8')
    >>> params = load_params(AlexNet(), "bvlcalexnet-12.onnx")  # doctest: +SKIP

    Attributes:
      layers: the layer names, which are the keys of the output.
    """

    layers: ClassVar[tuple[str, ...]] = (*_ALEXNET_CONVS, *DENSE_WIDTHS)

    @nn.compact
    def __call__(
        self, image: Float[Array | np.ndarray, "B H W 3"]
    ) -> dict[str, Float[Array, "B ..."]]:
        """Returns each layer's activations by name, for RGB values in [0, 1]."""
        x, outputs = jnp.asarray(image[..., ::-1] * 255 - _CAFFE_BGR_MEAN), {}
        max_pool = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))
        for name, (features, size, stride, padding, group_count) in _ALEXNET_CONVS.items():
            conv = nn.Conv(
                features, (size, size), stride, padding, feature_group_count=group_count, name=name
            )
            x = outputs[name] = nn.relu(conv(x))
            if name in ("conv1", "conv2"):
                x = max_pool(local_response_norm(x, alpha=1e-4))
        return outputs | _apply_dense_layers(self, max_pool(x, padding=((0, 1), (0, 1))))

    @nn.nowrap
    def import_params(self, arrays: NamedArrays) -> dict[str, LayerParams]:
        """Returns this module's parameters, given `arrays` with the ONNX model zoo's names."""
        return {
            name: _convert_layer(name, arrays[f"{name}_w_0"], arrays[f"{name}_b_0"])
            for name in self.layers
        }


def _apply_vgg_stages(
    module: VGG16, x: Array, stages: Sequence[int]
) -> tuple[Array, dict[str, Array]]:
    outputs = {}
    for stage in stages:
        features = min(32 << stage, 512)
        for name in _VGG_STAGE_LAYERS[stage]:
            use_winograd = module.optimize_for_cpu and x.shape[-1] >= _MIN_WINOGRAD_CHANNELS
            convolve = _apply_winograd_conv if use_winograd else lax.conv_general_dilated
            conv = nn.Conv(
                features, (3, 3), conv_general_dilated=convolve, parent=module, name=name
            )
            x = outputs[name] = nn.relu(conv(x))
        x = relu_max_pool(x)
    return x, outputs


def _apply_winograd_conv(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    return winograd_conv(x, kernel)


def _apply_dense_layers(module: nn.Module, x: Array) -> dict[str, Array]:
    """Applies FC6 to FC8 in the checkpoint layout: transposing 400 MB would slow down loading."""
    x, outputs = lax.collapse(jnp.moveaxis(x, -1, 1), 1), {}
    for name, width in DENSE_WIDTHS.items():
        layer_params = module.param(name, _initialize_dense_layer, (width, x.shape[1]))
        x = (layer_params["weight"] @ x.T).T + layer_params["bias"][None]
        x = outputs[name] = x if name == "fc8" else nn.relu(x)
    return outputs


def _initialize_dense_layer(key: Array, shape: tuple[int, int]) -> dict[str, Array]:
    return {"weight": nn.initializers.he_normal(-1, -2)(key, shape), "bias": jnp.zeros(shape[0])}


def _convert_layer(name: str, weight: NDArray[Any], bias: NDArray[Any]) -> LayerParams:
    if name in DENSE_WIDTHS:
        return {"weight": weight.reshape(len(weight), -1), "bias": bias}
    return convert_to_flax_layout(weight, bias)
