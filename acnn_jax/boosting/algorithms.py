"""Three boosting algorithms, each defined by its sample weights, split gain and leaf values.

`y` [N, K] marks which of K labels each sample has, `scores` [N, K] are log odds, and `log_prior`
[N] is the logarithm of the initial sample weights. Summing `weights` [N, C] over the samples below
and above a threshold gives `leaf_weights` [2, ..., C].
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Algorithm(NamedTuple):
    """The functions that define a boosting algorithm.

    Attributes:
      compute_weights: maps `(scores, y, log_prior)` to `weights`.
      compute_gain: maps `(leaf_weights, smoothing)` to the split criterion, which is maximized.
      compute_leaves: maps `(leaf_weights, smoothing)` to the leaf values [2, K]. `smoothing` is a
        small weight that keeps the value of a pure leaf finite.
    """

    compute_weights: Callable[[Array, Array, Array], Array]
    compute_gain: Callable[[Array, Array], Array]
    compute_leaves: Callable[[Array, Array], Array]


def _normalize_log_weights(log_weights: Array) -> Array:
    weights = jnp.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _compute_log_ratio(numerator: Array, denominator: Array, smoothing: Array) -> Array:
    return jnp.log((numerator + smoothing) / (denominator + smoothing))


def _compute_mh_weights(scores: Array, y: Array, log_prior: Array) -> Array:
    """Computes AdaBoost.MH weights (Schapire and Singer, 1999): K positive, then K negative."""
    weights = _normalize_log_weights(log_prior[:, None] - jnp.where(y, scores, -scores) / 2)
    return jnp.concatenate([weights * y, weights * ~y], 1)


def _compute_real_gain(leaf_weights: Array, smoothing: Array) -> Array:
    positive, negative = jnp.split(leaf_weights + smoothing, 2, -1)
    return -jnp.sqrt(positive * negative).sum((0, -1))


def _compute_real_leaves(leaf_weights: Array, smoothing: Array) -> Array:
    positive, negative = jnp.split(leaf_weights, 2, -1)
    return _compute_log_ratio(positive, negative, smoothing)


def _compute_edges(leaf_weights: Array) -> Array:
    """Computes each label's weighted accuracy minus error, if predicted above the threshold."""
    positive, negative = jnp.split(leaf_weights[1] - leaf_weights[0], 2, -1)
    return positive - negative


def _compute_discrete_gain(leaf_weights: Array, smoothing: Array) -> Array:
    return abs(_compute_edges(leaf_weights)).sum(-1)


def _compute_discrete_leaves(leaf_weights: Array, smoothing: Array) -> Array:
    edge = jnp.minimum(_compute_discrete_gain(leaf_weights, smoothing), 1)
    signs = jnp.sign(_compute_edges(leaf_weights))
    votes = signs * _compute_log_ratio((1 + edge) / 2, (1 - edge) / 2, smoothing)
    return jnp.stack([-votes, votes])


def _compute_samme_weights(scores: Array, y: Array, log_prior: Array) -> Array:
    """Computes SAMME weights (Zhu et al., 2009): one per sample, in the column of its class."""
    return _normalize_log_weights(log_prior - (scores * y).sum(1))[:, None] * y


def _compute_samme_gain(leaf_weights: Array, smoothing: Array) -> Array:
    return leaf_weights.max(-1).sum(0)


def _compute_samme_leaves(leaf_weights: Array, smoothing: Array) -> Array:
    accuracy = jnp.minimum(_compute_samme_gain(leaf_weights, smoothing), 1)
    class_count = leaf_weights.shape[-1]
    vote = _compute_log_ratio(accuracy, 1 - accuracy, smoothing) + jnp.log(class_count - 1)
    return vote * jnp.eye(class_count, dtype=leaf_weights.dtype)[leaf_weights.argmax(-1)]


ALGORITHMS = {
    "real": Algorithm(_compute_mh_weights, _compute_real_gain, _compute_real_leaves),
    "discrete": Algorithm(_compute_mh_weights, _compute_discrete_gain, _compute_discrete_leaves),
    "samme": Algorithm(_compute_samme_weights, _compute_samme_gain, _compute_samme_leaves),
}
