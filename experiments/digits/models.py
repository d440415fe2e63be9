"""The digit networks. In each classifier, only the first layer is conditioned on the noise."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from acnn_jax.conditioning import ConditionedConv
from acnn_jax.convolution import static_conv
from acnn_jax.errors import UsageError
from acnn_jax.manifold import he_normal
from acnn_jax.pooling import relu_max_pool

from .idx import CLASS_COUNT

FIRST_LAYER = "ConditionedConv_0"

Images = Float[Array, "B 28 28 1"]
Side = Float[Array, "#B 1"]


class _Classifier(nn.Module):
    conditioning: str
    filters: Sequence[int]
    dense: int
    hidden: Sequence[int]


class PaperNet(_Classifier):
    """The networks of Table 5, with two or four convolutions.

    Attributes:
      threshold_init: whether to initialize each first-layer filter as a threshold on one pixel.
        Otherwise the kernel is He normal and the bias is zero.
    """

    threshold_init: bool = True

    @nn.compact
    def __call__(self, image: Images, side: Side, train: bool = False) -> Float[Array, "B 10"]:
        if len(self.filters) not in (2, 4):
            raise UsageError(
                "config.model.filters must have 2 or 4 filter counts for the network 'paper', "
                f"got {self.filters}."
            )
        is_deep = len(self.filters) == 4
        first_layer = ConditionedConv(
            self.filters[0],
            (3, 3),
            self.conditioning,
            self.hidden,
            padding="SAME" if is_deep else "VALID",
            kernel_init=_initialize_threshold_kernel if self.threshold_init else he_normal,
            bias_init=_initialize_threshold_bias if self.threshold_init else nn.initializers.zeros,
            name=FIRST_LAYER,
        )
        x = 2 * image - 1
        if is_deep:
            x = relu_max_pool(_create_conv(self.filters[1], "VALID")(nn.relu(first_layer(x, side))))
            x = nn.relu(_create_conv(self.filters[2], "SAME")(x))
        else:
            x = relu_max_pool(first_layer(x[:, :-2, :-2], side))
        # The last pooling drops the odd row and column of an 11x11 map. The crops here and above
        # remove only the inputs of those, which saves computation without changing the output.
        x = relu_max_pool(_create_conv(self.filters[-1], "VALID")(x[:, :12, :12]))
        return _apply_dense_head(x, self.dense, CLASS_COUNT)


class MarkedNet(_Classifier):
    """The network of `digits:best`, with an input channel that marks uncorrupted pixels.

    Noise is exactly 0 or 1, so a pixel with any other value is uncorrupted foreground.
    """

    @nn.compact
    def __call__(self, image: Images, side: Side, train: bool = False) -> Float[Array, "B 10"]:
        if len(self.filters) != 5:
            raise UsageError(
                "config.model.filters must have 5 filter counts for the network 'marked', "
                f"got {self.filters}."
            )
        is_white = (image >= 1).astype(image.dtype)
        is_gray = (image > 0) - is_white
        x = jnp.concatenate([3 * is_gray, 3 * is_gray * image, is_white - 0.25], axis=-1)
        first_layer = ConditionedConv(
            self.filters[0], (5, 5), self.conditioning, self.hidden, strides=2, name=FIRST_LAYER
        )
        x = relu_max_pool(_create_conv(self.filters[1], "SAME")(nn.relu(first_layer(x, side))))
        for features, padding in zip(self.filters[2:], ("SAME", "VALID", "VALID"), strict=True):
            x = nn.relu(_create_conv(features, padding)(x))
        return _apply_dense_head(x, self.dense, CLASS_COUNT)


class NoiseEstimator(nn.Module):
    """The paper's two convolutions, one pooling and two dense layers, with widths chosen here."""

    @nn.compact
    def __call__(self, image: Images, side: Side, train: bool = False) -> Float[Array, "B 1"]:
        x = nn.relu(_create_conv(8, "VALID")(2 * image - 1))
        x = relu_max_pool(_create_conv(8, "VALID")(x))
        return _apply_dense_head(x, width=16, output_count=1)


NETWORKS = {"paper": PaperNet, "marked": MarkedNet}


def _create_conv(features: int, padding: str) -> nn.Conv:
    return nn.Conv(
        features, (3, 3), padding=padding, kernel_init=he_normal, conv_general_dilated=static_conv
    )


def _apply_dense_head(x: Array, width: int, output_count: int) -> Array:
    x = nn.relu(nn.Dense(width, kernel_init=he_normal)(x.reshape(len(x), -1)))
    return nn.Dense(output_count, kernel_init=nn.initializers.normal(0.01))(x)


# These two initializers make each first-layer filter a threshold on its center pixel's intensity.
# From there, training quickly learns to separate gray foreground from black and white noise.
def _initialize_threshold_kernel(
    key: Array, shape: Sequence[int], dtype: DTypeLike = float
) -> Array:
    signs = jax.random.rademacher(key, shape[-1:], dtype)
    return jnp.zeros(shape, dtype).at[1, 1, 0].set(math.sqrt(2) * signs)


def _initialize_threshold_bias(key: Array, shape: Sequence[int], dtype: DTypeLike = float) -> Array:
    return math.sqrt(2) * jax.random.uniform(key, shape, dtype, -1, 1)
