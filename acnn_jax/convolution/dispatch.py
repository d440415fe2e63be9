"""Selects a convolution method. Only the CPU heuristics are based on benchmarks."""

import math
import os

from ..errors import UsageError
from . import fourier, loop, native, patches, shifts, stacked
from .chunks import ChunkedMethod, Method
from .geometry import Geometry, Shape

METHODS: dict[str, Method] = {
    "native": native,
    "loop": loop,
    "patches": patches,
    "shifts": shifts,
    "fourier": fourier,
}

_MIN_FOURIER_TAPS = 48  # Smaller windows do not amortize the cost of the FFTs.
_CHUNK_FLOATS = 2**18  # The temporary buffer of one CPU chunk: 1 MB.
_MIN_MATMUL_ROWS = 256  # With fewer rows, packing the kernel dominates a matrix product.


def get_method_override() -> str:
    """Returns ACNN_CONV_METHOD, the method that replaces "auto", or "" if it is unset."""
    name = os.environ.get("ACNN_CONV_METHOD", "")
    if name and name not in METHODS:
        raise UsageError(f"ACNN_CONV_METHOD must be one of {', '.join(METHODS)}, got {name!r}.")
    return name


def select_method(x_shape: Shape, features: int, geometry: Geometry, platform: str) -> str:
    """Returns the name of the method for an input of `x_shape` and `features` output channels."""
    tap_count = math.prod(geometry.window)
    group_channels, group_features = x_shape[-1] // geometry.groups, features // geometry.groups
    is_depthwise = group_channels == 1 and geometry.groups > 1
    taps_per_input = tap_count // math.prod(geometry.strides)
    is_large_window = max(geometry.window) >= 15 and taps_per_input >= _MIN_FOURIER_TAPS
    if is_large_window and platform != "tpu":
        return "fourier"
    if platform != "cpu":
        # `native` has a group for each kernel, and XLA does not take a symbolic group count.
        is_static = isinstance(x_shape[0], int)
        return "native" if x_shape[0] == 1 or (is_depthwise and is_static) else "patches"
    # `shifts` skips the zeros of a dilated input, and computes outputs that a stride then discards.
    shifts_cost = group_features * math.prod(geometry.strides) / math.prod(geometry.input_dilation)
    has_small_fan_in = (
        group_channels <= shifts.MAX_FUSED_CHANNELS and tap_count * group_channels <= 32
    )
    if has_small_fan_in or is_depthwise or 4 * shifts_cost <= group_channels:
        return "shifts"
    return "patches" if len(geometry.window) == 3 else "loop"


def select_partitionable_method(name: str, kernel_count: int, geometry: Geometry) -> Method:
    """Returns the method that replaces `name` in a program that XLA partitions over devices.

    XLA gathers the axis that a loop runs over, and the operands of a grouped convolution.
    """
    if name == "fourier":
        return fourier
    return native if kernel_count == geometry.groups == 1 else stacked


def create_method(
    name: str, channels: int, features: int, geometry: Geometry, platform: str
) -> Method:
    """Returns the method `name`, wrapped in `ChunkedMethod` if that is faster on `platform`."""
    is_fused = name == "shifts" and channels // geometry.groups <= shifts.MAX_FUSED_CHANNELS
    if platform != "cpu" or name in ("native", "fourier") or is_fused:
        return METHODS[name]
    buffer_channels = features if name == "shifts" else channels
    position_count = _CHUNK_FLOATS // (math.prod(geometry.window) * buffer_channels)
    return ChunkedMethod(METHODS[name], max(position_count, _MIN_MATMUL_ROWS))
