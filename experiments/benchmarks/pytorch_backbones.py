"""VGG16 and ResNet-18 in PyTorch, on timm's weights. Tests use them as references."""

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from acnn_jax.backbones.imagenet import NamedArrays

from .pytorch import DEVICE, MEMORY_FORMATS
from .timing import BenchmarkFn

type _Weights = Mapping[str, Tensor]


def create_feature_benchmarks(
    backbone_name: str, arrays: NamedArrays, images: NDArray[np.float32]
) -> Iterator[BenchmarkFn]:
    """Yields feature extraction in each memory format, for `images` [B, H, W, 3] from 0 to 1."""
    apply_backbone = {"vgg16": _apply_vgg16, "resnet18": _apply_resnet18}[backbone_name]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)

    def extract_features(weights: _Weights, memory_format: torch.memory_format) -> object:
        with torch.inference_mode():
            x = ((torch.tensor(images, device=DEVICE) - mean) / std).movedim(-1, 1)
            outputs = apply_backbone(weights, x.contiguous(memory_format=memory_format))
            return torch.cat(outputs, 1).cpu().numpy()

    for memory_format in MEMORY_FORMATS[2]:
        weights = {key: _convert_weight(key, array, memory_format) for key, array in arrays.items()}
        yield functools.partial(extract_features, weights, memory_format)


def _apply_vgg16(weights: _Weights, x: Tensor) -> list[Tensor]:
    for indices in ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)):
        for index in indices:
            kernel, bias = _get_weight_and_bias(weights, f"features.{index}")
            x = functional.conv2d(x, kernel, bias, padding=1).relu_()
        x = functional.max_pool2d(x, 2)
    outputs = [x.flatten(1)]
    for name in ("pre_logits.fc1", "pre_logits.fc2", "head.fc"):
        y = functional.linear(outputs[-1], *_get_weight_and_bias(weights, name))
        outputs.append(y if name == "head.fc" else y.relu_())
    return outputs[1:]


def _apply_resnet18(weights: _Weights, x: Tensor) -> list[Tensor]:
    def apply_conv_norm(x: Tensor, conv_name: str, norm_name: str, stride: int = 1) -> Tensor:
        kernel = weights[f"{conv_name}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        keys = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, **{key: weights[f"{norm_name}.{key}"] for key in keys})

    x = functional.max_pool2d(apply_conv_norm(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    stage_features = []
    for stage, block in itertools.product(range(4), range(2)):
        name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = apply_conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu_()
        if stride == 2:
            x = apply_conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + apply_conv_norm(y, f"{name}.conv2", f"{name}.bn2")).relu_()
        if block == 1:
            stage_features.append(x.mean((2, 3)))
    logits = functional.linear(stage_features[-1], *_get_weight_and_bias(weights, "fc"))
    return [*stage_features, logits]


def _convert_weight(
    key: str, array: NDArray[np.generic], memory_format: torch.memory_format
) -> Tensor:
    tensor = torch.as_tensor(array, device=DEVICE)
    if tensor.ndim < 4:
        return tensor
    if "pre_logits" in key:  # timm stores VGG16's dense layers as convolutions.
        return tensor.flatten(1)
    return tensor.contiguous(memory_format=memory_format)


def _get_weight_and_bias(weights: _Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]
