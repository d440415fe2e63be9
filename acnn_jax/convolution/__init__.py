"""Convolution with one kernel per sample.

`functions` is the public interface, `primitive` defines the derivatives, and `dispatch` selects one
of the methods `native`, `loop`, `patches`, `shifts` and `fourier`, or `stacked` on a device mesh.
Internally, each of K kernels is applied to N images, which covers both a kernel per sample (N = 1)
and a shared kernel (K = 1):

    x       [K, N, *spatial, C]
    kernel  [K, *window, C // groups, O]
    y, dy   [K, N, *output_spatial, O]

A tap is one position in the kernel's window, and `dy` is the cotangent of the output `y`.
"""

from .dispatch import METHODS
from .functions import adaptive_conv, adaptive_conv_transpose, static_conv

__all__ = ["METHODS", "adaptive_conv", "adaptive_conv_transpose", "static_conv"]
