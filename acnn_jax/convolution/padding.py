"""Converts the padding, stride and dilation arguments of Flax's convolutions to integer tuples."""

import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .geometry import PaddingPairs, Shape, dilate_shape

type Steps = int | Sequence[int] | None  # Strides or dilations, for all axes or for each.
type Padding = str | int | Sequence[int | Sequence[int]]

_BORDER_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def broadcast_steps(name: str, steps: Steps, rank: int) -> Shape:
    """Returns one positive integer per spatial axis. `name` is the parameter to report."""
    values = np.asarray(1 if steps is None else steps)
    if values.shape not in ((), (rank,)) or values.dtype.kind != "i":
        raise ValueError(f"{name} must be an integer or {rank} integers, got {steps!r}.")
    if (values < 1).any():
        raise ValueError(f"{name} must be positive, got {steps!r}.")
    return tuple(np.broadcast_to(values, rank).tolist())


def resolve_padding(
    x: Array, padding: Padding, dilated_window: Shape, strides: Shape, input_dilation: Shape
) -> tuple[Array, PaddingPairs]:
    """Returns `x` with any CIRCULAR or REFLECT padding applied, and the remaining zero padding."""
    rank = len(dilated_window)
    if not isinstance(padding, str):
        return x, _parse_explicit_padding(padding, rank)
    mode = padding.upper()
    if mode in ("SAME", "SAME_LOWER", "VALID"):
        spatial_shape = dilate_shape(x.shape[1:-1], input_dilation)
        pairs = lax.padtype_to_pads(spatial_shape, dilated_window, strides, mode)
        return x, tuple((int(low), int(high)) for low, high in pairs)
    if mode in _BORDER_MODES:
        borders = [((size - 1) // 2, size // 2) for size in dilated_window]
        return jnp.pad(x, [(0, 0), *borders, (0, 0)], _BORDER_MODES[mode]), ((0, 0),) * rank
    if mode == "CAUSAL" and rank == 1:
        return x, ((dilated_window[0] - 1, 0),)
    raise ValueError(
        "padding must be SAME, SAME_LOWER, VALID, CIRCULAR, REFLECT, CAUSAL (1-D only), "
        f"an integer, or (low, high) for each axis, got {padding!r}."
    )


def resolve_transposed_padding(
    x: Array, padding: Padding, dilated_window: Shape, strides: Shape, transpose_kernel: bool
) -> tuple[Array, PaddingPairs]:
    """Returns the same as `resolve_padding`, for an input that is dilated by `strides`."""
    if not isinstance(padding, str):
        return x, _parse_explicit_padding(padding, len(dilated_window))
    borders, pairs = [], []
    for size, window, stride in zip(x.shape[1:-1], dilated_window, strides, strict=True):
        excess = max(window - stride, 0)  # A VALID output has the size `size * stride + excess`.
        match padding.upper():
            case "VALID":
                low, output_size, border = window - 1, size * stride + excess, 0
            case "SAME":
                low, output_size, border = window - 1 - excess // 2, size * stride, 0
            case "CIRCULAR":
                # Without `transpose_kernel`, Flax puts the odd pixel on the opposite side.
                start = (excess + transpose_kernel) // 2
                low, output_size, border = window - 1 - start, size * stride, -(-window // stride)
            case _:
                raise ValueError(
                    "padding of a transposed convolution must be SAME, VALID, CIRCULAR, "
                    f"an integer, or (low, high) for each axis, got {padding!r}."
                )
        high = output_size + window - 1 - low - ((size - 1) * stride + 1)
        borders.append((border, border))
        pairs.append((low - border * stride, high - border * stride))
    return jnp.pad(x, [(0, 0), *borders, (0, 0)], "wrap"), tuple(pairs)


def _parse_explicit_padding(
    padding: int | Sequence[int | Sequence[int]], rank: int
) -> PaddingPairs:
    entries = padding if isinstance(padding, Sequence) else [padding] * rank
    pairs = [tuple(entry) if isinstance(entry, Sequence) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must have an integer or a (low, high) pair for each of {rank} axes, "
            f"got {padding!r}."
        )
    return tuple((operator.index(low), operator.index(high)) for low, high in pairs)
