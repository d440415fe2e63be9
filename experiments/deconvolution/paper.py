"""The paper's network (section 3.3): long vertical filters, long horizontal ones, and a fusion."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

from acnn_jax.conditioning import ConditionedConv, append_side
from acnn_jax.normalisation import BatchRenorm
from acnn_jax.runtime.sharding import BATCH_AXIS
from acnn_jax.variables import Params

NEGATIVE_SLOPE = 0.1
EPSILON = 1e-8

# The last batch norm sets the output's brightness, so its statistics must have low variance.
_MOMENTUM = 0.9995
_UPDATE_SCALES = {"vertical": 1.0, "horizontal": 0.2}
_TAP_WEIGHT_HALF_WIDTH = 16


class PaperNet(nn.Module):
    """Three convolutions, each followed by batch renormalization.

    Attributes:
      conditioning: as in `ConditionedConv`, except that "channels" applies to the input only.
      filters: the number of output channels of the first two layers.
      taps: the length of their filters.
      hidden: the widths of each manifold's hidden layers.
    """

    conditioning: str
    filters: int
    taps: int
    hidden: Sequence[int]

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> Array:
        x, conditioning = image - 0.5, self.conditioning
        if conditioning == "channels":
            x, conditioning = append_side(x, side), "none"

        def apply_layer(name: str, x: Array, features: int, kernel_size: tuple[int, int]) -> Array:
            conv = ConditionedConv(
                features,
                kernel_size,
                conditioning=conditioning,
                hidden=self.hidden,
                padding="VALID",
                use_bias=name != "fusion",
                name=name,
            )
            norm = BatchRenorm(_MOMENTUM, EPSILON, BATCH_AXIS, name=f"{name}_norm")
            return norm(conv(x, side), use_running_average=not train)

        x = _pad_with_edges(x, axis=1, pad_width=self.taps // 2)
        x = nn.leaky_relu(apply_layer("vertical", x, self.filters, (self.taps, 1)), NEGATIVE_SLOPE)
        x = _pad_with_edges(x, axis=2, pad_width=self.taps // 2)
        x = apply_layer("horizontal", x, self.filters, (1, self.taps))
        return nn.sigmoid(apply_layer("fusion", nn.leaky_relu(x, NEGATIVE_SLOPE), 3, (1, 1)))


def _pad_with_edges(x: Array, axis: int, pad_width: int) -> Array:
    """Replicates the edges, as zero padding causes ringing. `jnp.pad` has a slower gradient."""
    first, last = (jnp.repeat(lax.index_in_dim(x, i, axis), pad_width, axis) for i in (0, -1))
    return jnp.concatenate([first, x, last], axis)


def precondition_updates(updates: Params) -> Params:
    """Maps the long filters' updates to differences of adjacent taps, weighted toward the center.

    Natural images are dominated by low frequencies, so an unpreconditioned update of 121 taps
    changes the brightness far more than the detail, and no learning rate suits both.

    It also zeroes the update of each fixed bias that precedes a batch norm. That bias's gradient is
    only rounding error, which Adam would normalize to full-size steps.
    """

    def precondition_leaf(path: jax.tree_util.KeyPath[Any], update: Array) -> Array:
        layer = path[0].key
        if layer not in _UPDATE_SCALES:
            return update
        if path[-1].key == "bias" and path[-2].key in ("conv", "manifold"):
            return jnp.zeros_like(update)
        if update.ndim < 4:
            return update
        axis = update.ndim - (4 if layer == "vertical" else 3)
        taps = update.shape[axis]
        tap_weights = 1 / (1 + ((np.arange(taps) - taps // 2) / _TAP_WEIGHT_HALF_WIDTH) ** 2)
        differences = np.eye(taps) - 0.999 * np.roll(np.eye(taps), 1, 0)
        matrix = (differences * tap_weights * _UPDATE_SCALES[layer]).astype(np.float32)
        return jnp.moveaxis(jnp.tensordot(matrix, update, (1, axis)), 0, axis)

    preconditioned: Params = jax.tree.map_with_path(precondition_leaf, updates)
    return preconditioned
