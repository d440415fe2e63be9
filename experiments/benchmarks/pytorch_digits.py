"""The paper's 2-conv digit ACNN in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from acnn_jax.data.sources import Batch

from .pytorch import DEVICE, MEMORY_FORMATS, create_mlp, create_optimizer_step, to_tensors
from .timing import BenchmarkFn


def create_step_benchmarks(batch: Batch) -> dict[str, list[BenchmarkFn]]:
    return {
        "PyTorch": [
            _create_step_benchmark(batch, memory_format) for memory_format in MEMORY_FORMATS[2]
        ]
    }


def create_network(memory_format: torch.memory_format) -> nn.ModuleList:
    """Returns the manifold and the static layers, for `compute_logits`."""
    manifold = create_mlp(nn.Tanh, 1, 10, 40, 320)
    static_layers = nn.Sequential(
        nn.Conv2d(32, 26, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        *create_mlp(nn.ReLU, 650, 128, 10),
    )
    return nn.ModuleList([manifold, static_layers]).to(DEVICE, memory_format=memory_format)


def compute_logits(
    network: nn.ModuleList, image: Tensor, side: Tensor, memory_format: torch.memory_format
) -> Tensor:
    """Applies `network` with the JAX model's optimizations: the crop, and ReLU after pooling."""
    manifold, static_layers = network
    batch_size = len(image)
    kernel, bias = manifold(side).split([288, 32], dim=1)
    x = (2 * image[None, :, :-2, :-2, 0] - 1).contiguous(memory_format=memory_format)
    x = functional.conv2d(x, kernel.reshape(-1, 1, 3, 3), bias.flatten(), groups=batch_size)
    x = functional.max_pool2d(x, 2).relu().reshape(batch_size, 32, 12, 12)
    return static_layers(x.contiguous(memory_format=memory_format))


def _create_step_benchmark(batch: Batch, memory_format: torch.memory_format) -> BenchmarkFn:
    image, side, label = to_tensors(batch, "image", "side", "label")
    network, label = create_network(memory_format), label.long()

    def compute_loss() -> Tensor:
        return functional.cross_entropy(compute_logits(network, image, side, memory_format), label)

    return create_optimizer_step(network, compute_loss)
