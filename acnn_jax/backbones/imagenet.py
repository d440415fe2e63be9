"""Constants, input normalization and weight conversion that the ImageNet backbones share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import NDArray

type NamedArrays = Mapping[str, NDArray[Any]]
type LayerParams = dict[str, NDArray[Any]]

CLASS_COUNT = 1000
IMAGE_SIZE = 224

_MEAN = np.array([0.485, 0.456, 0.406], np.float32, ndmin=4)
_STANDARD_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32, ndmin=4)


def standardize_image(
    image: Float[Array | np.ndarray, "B H W #3"],
) -> Float[Array | np.ndarray, "B H W 3"]:
    """Standardizes RGB values in [0, 1] with ImageNet's channel statistics."""
    return (image - _MEAN) / _STANDARD_DEVIATION


def convert_to_flax_layout(weight: NDArray[Any], bias: NDArray[Any]) -> LayerParams:
    """Returns a Flax layer's parameters, given a `weight` [outputs, inputs, *kernel_size]."""
    return {"kernel": weight.transpose(*range(2, weight.ndim), 1, 0), "bias": bias}
