"""The paper's counting ACNN (v3) in PyTorch, applied to each patch separately.

Patches with the same side value share a generated kernel and one batched convolution. There are
variants for both kinds of padding: zeros, and the neighboring pixels.
"""

import functools
import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from acnn_jax.data.sources import Batch

from ..common.density.images import PAD_VALUE
from ..counting.patch_layers import COUNT_CLASSES, INPUT_SCALE, LRN_ALPHA, PatchLayout
from ..counting.patches import TRAINING_STRIDE
from .pytorch import (
    DEVICE,
    MEMORY_FORMATS,
    block_until_ready,
    create_mlp,
    create_optimizer_step,
    to_tensors,
)
from .timing import BenchmarkFn

KERNEL_SHAPES = [(32, 1, 5, 5), (32, 32, 5, 5)]

_LAYOUT = PatchLayout(len(KERNEL_SHAPES))
_VARIANTS = list(itertools.product((False, True), MEMORY_FORMATS[2]))


def create_network() -> nn.ModuleList:
    """Returns the two manifolds, the density head and the classification head."""
    output_sizes = [int(np.prod(shape)) + shape[0] for shape in KERNEL_SHAPES]
    manifolds = [create_mlp(nn.Tanh, 1, 10, 40, size) for size in output_sizes]
    heads = create_mlp(nn.ReLU, 2592, 512, 81, 1), create_mlp(nn.ReLU, 2592, 81, COUNT_CLASSES)
    return nn.ModuleList([*manifolds, *heads]).to(DEVICE)


@torch.no_grad()  # type: ignore[untyped-decorator]
def predict_density(
    network: nn.ModuleList,
    frame: Tensor,
    side: Tensor,
    stride: int,
    pad_with_neighbors: bool,
    memory_format: torch.memory_format,
) -> Tensor:
    """Returns the density head's outputs for `frame` [H, W] and `side` [H, 1]."""
    row_count, column_count = (-(-size // stride) for size in frame.shape)
    pad_before, field = _LAYOUT.center - stride // 2, _LAYOUT.receptive_field
    padded = functional.pad(frame, (pad_before, field) * 2, value=PAD_VALUE)
    strips = (
        padded[:, : _LAYOUT.compute_span(column_count, stride)]
        .unfold(0, field, stride)[:row_count]
        .mT
    )
    center_rows = (torch.arange(row_count) * stride + stride // 2).clamp(max=len(side) - 1)
    features = _compute_features(
        network, strips, side[center_rows], stride, pad_with_neighbors, memory_format
    )
    return block_until_ready(network[2](features).reshape(row_count, column_count))


def create_frame_benchmarks(
    frame: NDArray[np.float32], side: NDArray[np.float32], stride: int
) -> list[BenchmarkFn]:
    predict = functools.partial(
        predict_density,
        create_network(),
        frame=torch.tensor(frame, device=DEVICE),
        side=torch.tensor(side, device=DEVICE),
        stride=stride,
    )
    return [
        functools.partial(
            predict, pad_with_neighbors=pad_with_neighbors, memory_format=memory_format
        )
        for pad_with_neighbors, memory_format in _VARIANTS
    ]


def create_step_benchmarks(batch: Batch) -> dict[str, list[BenchmarkFn]]:
    return {
        "PyTorch": [
            _create_step_benchmark(batch, pad_with_neighbors, memory_format)
            for pad_with_neighbors, memory_format in _VARIANTS
        ]
    }


def _create_step_benchmark(
    batch: Batch, pad_with_neighbors: bool, memory_format: torch.memory_format
) -> BenchmarkFn:
    image, side, density, person_count = to_tensors(batch, "image", "side", "density", "people")
    network = create_network()

    def compute_loss() -> Tensor:
        features = _compute_features(
            network, image[..., 0], side, TRAINING_STRIDE, pad_with_neighbors, memory_format
        )
        loss = functional.mse_loss(network[2](features)[:, 0], density.flatten())
        loss += functional.cross_entropy(network[3](features), person_count.flatten().long())
        return loss

    return create_optimizer_step(network, compute_loss)


def _compute_features(
    network: nn.ModuleList,
    strips: Tensor,
    side: Tensor,
    stride: int,
    pad_with_neighbors: bool,
    memory_format: torch.memory_format,
) -> Tensor:
    """Returns [B * patches per strip, 2592] for `strips` [B, receptive field, width]."""
    patches = (
        ((strips - PAD_VALUE) * INPUT_SCALE)
        .unfold(2, _LAYOUT.receptive_field, stride)
        .transpose(1, 2)
    )
    if not pad_with_neighbors:
        start = _LAYOUT.center - _LAYOUT.patch_size // 2
        patches = patches[
            ..., start : start + _LAYOUT.patch_size, start : start + _LAYOUT.patch_size
        ]
    channels = torch.arange(32, device=DEVICE)
    # As a 1x1 convolution, the normalization is several times faster than `local_response_norm`.
    lrn_kernel = ((channels[:, None] - channels).abs() <= 2)[..., None, None] * (LRN_ALPHA / 5)
    features = []
    for x, *generated in zip(patches, network[0](side), network[1](side), strict=True):
        x = x[:, None]
        for layer_params, shape in zip(generated, KERNEL_SHAPES, strict=True):
            kernel, bias = layer_params.split([len(layer_params) - shape[0], shape[0]])
            x = x.contiguous(memory_format=memory_format)
            kernel = kernel.reshape(shape).to(memory_format=memory_format)
            x = functional.conv2d(x, kernel, bias, padding=0 if pad_with_neighbors else 2).relu()
            inverse_root = (1 + functional.conv2d(x * x, lrn_kernel)).rsqrt()
            x = functional.max_pool2d(x * inverse_root * inverse_root.sqrt(), 2, ceil_mode=True)
        features.append(x.flatten(1))
    return torch.cat(features)
