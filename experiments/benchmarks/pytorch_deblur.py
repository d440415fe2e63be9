"""The paper's deblurring ACNN in PyTorch: with grouped convolutions, and with FFTs."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from acnn_jax.data.sources import Batch

from ..deconvolution.paper import EPSILON, NEGATIVE_SLOPE
from .pytorch import DEVICE, create_mlp, create_optimizer_step, to_tensors
from .timing import BenchmarkFn

type ConvolveFn = Callable[[Tensor, Tensor], Tensor]
"""Convolves x [B, C, H, W] with kernels [B, O, C, h, w], without padding."""

# Output channels, input channels, height, width.
KERNEL_SHAPES = [(12, 3, 121, 1), (12, 12, 1, 121), (3, 12, 1, 1)]


def create_step_benchmarks(batch: Batch) -> dict[str, list[BenchmarkFn]]:
    # There is no channels-last variant: on a CPU, it makes these convolutions 40 times slower.
    fft_variants = (functools.partial(convolve_fft, use_matmul=value) for value in (False, True))
    return {
        "PyTorch": [_create_step_benchmark(batch, convolve_grouped)],
        "PyTorch FFT": [_create_step_benchmark(batch, convolve) for convolve in fft_variants],
    }


def convolve_grouped(x: Tensor, kernels: Tensor) -> Tensor:
    y = functional.conv2d(x.flatten(0, 1)[None], kernels.flatten(0, 1), groups=len(kernels))
    return y[0].unflatten(0, kernels.shape[:2])


def convolve_fft(x: Tensor, kernels: Tensor, use_matmul: bool = True) -> Tensor:
    """Contracts the channels with one matrix product per frequency, or else with a sum."""
    if kernels.shape[-2:] == (1, 1):
        return (kernels[..., 0, 0] @ x.flatten(2)).unflatten(2, x.shape[2:])
    if kernels.shape[-1] == 1:
        return convolve_fft(x.mT, kernels.mT, use_matmul).mT
    fft_size = -(-x.shape[-1] // 32) * 32
    spectrum, response = torch.fft.rfft(x, fft_size), torch.fft.rfft(kernels, fft_size).conj()
    if use_matmul:
        left, right = spectrum.permute(0, 3, 2, 1), response[..., 0, :].permute(0, 3, 2, 1)
        product = (left.contiguous() @ right.contiguous()).permute(0, 3, 2, 1)
    else:
        channels = zip(spectrum.unbind(1), response.unbind(2), strict=True)
        product = sum(channel[:, None] * channel_response for channel, channel_response in channels)
    return torch.fft.irfft(product, fft_size)[..., : x.shape[-1] - kernels.shape[-1] + 1]


def create_network() -> nn.ModuleList:
    """Returns a manifold and a batch norm for each layer, for `restore_image`."""
    layers = []
    for shape in KERNEL_SHAPES:
        bias_size = 0 if shape == KERNEL_SHAPES[-1] else shape[0]
        manifold = create_mlp(nn.Tanh, 1, 4, 8, int(np.prod(shape)) + bias_size)
        layers.append(nn.ModuleList([manifold, nn.BatchNorm2d(shape[0], EPSILON)]))
    return nn.ModuleList(layers).to(DEVICE)


def restore_image(
    network: nn.ModuleList, image: Tensor, side: Tensor, convolve: ConvolveFn
) -> Tensor:
    """Deblurs `image` [B, 3, H, W]. The output has the same shape."""
    x = image - 0.5
    for (manifold, norm), shape in zip(network, KERNEL_SHAPES, strict=True):
        kernels, bias = manifold(side).tensor_split([int(np.prod(shape))], 1)
        if shape == KERNEL_SHAPES[-1]:
            break
        x = functional.pad(x, [shape[3] // 2] * 2 + [shape[2] // 2] * 2, "replicate")
        x = convolve(x, kernels.unflatten(1, shape)) + bias[..., None, None]
        x = functional.leaky_relu(norm(x), NEGATIVE_SLOPE)
    return norm(convolve(x, kernels.unflatten(1, shape))).sigmoid()


def _create_step_benchmark(batch: Batch, convolve: ConvolveFn) -> BenchmarkFn:
    image, sharp, side = to_tensors(batch, "image", "sharp", "side")
    image, sharp = (tensor.movedim(-1, 1).contiguous() for tensor in (image, sharp))
    network = create_network()

    def compute_loss() -> Tensor:
        restored = restore_image(network, image, side, convolve)
        return ((restored - sharp) ** 2).mean((1, 2, 3)).log().mean()

    return create_optimizer_step(network, compute_loss)
