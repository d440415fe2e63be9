"""The PyTorch baseline of one layer, and the helpers that all PyTorch baselines share.

Per-sample kernels are implemented as a grouped convolution with one group per sample. Each baseline
has a variant for every memory format that might be faster, and the fastest is reported.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from acnn_jax.data.sources import Batch

from .cases import Case
from .timing import BenchmarkFn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":  # As in XLA: autotune the algorithms, and multiply in TensorFloat-32.
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")

MEMORY_FORMATS = {  # By the number of spatial dimensions.
    1: (torch.contiguous_format,),
    2: (torch.contiguous_format, torch.channels_last),
    3: (torch.contiguous_format, torch.channels_last_3d),
}


def create_layer_benchmarks(case: Case) -> Iterator[BenchmarkFn]:
    """Yields the convolution alone, without the manifold or folding the batch into channels."""
    for memory_format in MEMORY_FORMATS[len(case.spatial_shape)]:
        yield _create_layer_benchmark(case, memory_format)


def create_optimizer_step(network: nn.Module, compute_loss: Callable[[], Tensor]) -> BenchmarkFn:
    """Returns a function that takes one step of fused AdamW."""
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def run_step() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return block_until_ready(loss)

    return run_step


def create_mlp(activation: type[nn.Module], *widths: int) -> nn.Sequential:
    """Returns an MLP with a linear output. `widths` includes the input's."""
    layers = []
    for in_features, out_features in itertools.pairwise(widths):
        layers += [nn.Linear(in_features, out_features), activation()]
    return nn.Sequential(*layers[:-1])


def to_tensors(batch: Batch, *names: str) -> list[Tensor]:
    return [torch.tensor(np.asarray(batch[name]), device=DEVICE) for name in names]


def block_until_ready[Result](result: Result) -> Result:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result


def _create_layer_benchmark(case: Case, memory_format: torch.memory_format) -> BenchmarkFn:
    x, kernel, dy = (torch.tensor(array, device=DEVICE) for array in case.create_arrays())
    x, dy = (
        tensor.movedim(-1, 1).flatten(0, 1)[None].contiguous(memory_format=memory_format)
        for tensor in (x, dy)
    )
    kernel = kernel.movedim((-1, -2), (1, 2)).flatten(0, 1).contiguous(memory_format=memory_format)
    operands = x.requires_grad_(), kernel.requires_grad_()
    convolve = getattr(functional, f"conv{len(case.spatial_shape)}d")

    def compute_forward_backward() -> tuple[Tensor, ...]:
        y = convolve(x, kernel, padding="same", groups=case.batch_size * case.groups)
        return block_until_ready((y, *torch.autograd.grad(y, operands, dy)))

    return compute_forward_backward
