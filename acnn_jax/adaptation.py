"""The parts of `adapt` and `freeze` that are the same for Linen and NNX."""

import fnmatch
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import manifold
from .convolution.chunks import find_largest_divisor
from .errors import UsageError
from .functional import SideValues


def is_selected(path: str, patterns: Sequence[str]) -> bool:
    """Returns whether `path` matches one of the shell-style `patterns`."""
    return any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


def check_patterns(patterns: Sequence[str], conv_paths: Sequence[str]) -> None:
    """Raises `UsageError` if one of `patterns` matches none of `conv_paths`."""
    if unmatched := [pattern for pattern in patterns if not fnmatch.filter(conv_paths, pattern)]:
        raise UsageError(
            f"layers must match paths of Conv modules ({', '.join(conv_paths)}), got {unmatched}."
        )


def refuse_wrapped_layer(path: str, wrapper_name: str) -> NoReturn:
    """Raises `UsageError` for a layer whose parameters a wrapper such as `WeightNorm` rewrites."""
    raise UsageError(
        f"Layer {path!r} cannot be adapted or frozen, because it is inside {wrapper_name}, which "
        "transforms its parameters and not the kernels that they generate."
    )


def count_blocks(output_channels: int, block_width: int) -> int:
    """Returns the smallest number of equal blocks with at most `block_width` channels each."""
    return output_channels // find_largest_divisor(output_channels, block_width)


def parse_side_vector(side: SideValues) -> tuple[float, ...]:
    """Returns the values of `side`, which must be one side vector."""
    side = np.asarray(side, np.float32)
    if side.ndim == 0 or side.size != side.shape[-1]:
        raise UsageError(f"side must be one side vector [Z], got shape {side.shape}.")
    return tuple(side.ravel().tolist())


@jax.jit
def generate_weights(params: manifold.Params, sides: ArrayLike) -> dict[str, Array]:
    """Returns the "kernel" and any "bias" of one layer or a stack, for `sides` [*stack, Z]."""
    sides = jnp.asarray(sides, params["kernel"].dtype)
    apply_fn = manifold.apply
    for _ in sides.shape[:-1]:
        apply_fn = jax.vmap(apply_fn)
    weights = zip(manifold.WEIGHT_NAMES, apply_fn(params, sides), strict=True)
    return {name: value for name, value in weights if value is not None}
