"""Operations on a Flax model's nested variables."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from numpy.typing import NDArray

type Params = dict[str, Any]
type Variables = dict[str, Any]
"""Collections by name, such as "params" and "batch_stats"."""


def count_parameters(variables: Mapping[str, Any]) -> int:
    """Counts the elements of "params". Its leaves may be arrays or `jax.ShapeDtypeStruct`s."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(variables["params"]))


def flatten_variables(variables: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Returns C-contiguous arrays by their slash-separated paths, as safetensors needs them."""
    leaves = flatten_dict(variables, sep="/")
    return {path: np.array(leaf, order="C") for path, leaf in leaves.items()}
