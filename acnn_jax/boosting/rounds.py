"""The boosting loop. Each round scores all its candidate stumps with one matrix product."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float
from numpy.typing import NDArray

from .algorithms import ALGORITHMS
from .bins import compute_quantile_bins, merge_duplicate_samples

_ROUNDS_PER_DISPATCH = 50  # A fit can stop early or be interrupted between dispatches.
_COMPARISONS_PER_CHUNK = 2**23
_ROW_MULTIPLE = 32  # Padding lets the folds of a cross-validation reuse one compilation.

type _StumpArrays = tuple[Array, Array, Array]
"""The feature indices, threshold indices and leaf values of stumps."""


class Stumps(NamedTuple):
    """R decision stumps, as either NumPy or JAX arrays.

    Stump r adds `leaves[r, 1]` to the scores where `x[features[r]] > thresholds[r]`, and
    `leaves[r, 0]` elsewhere.
    """

    features: Any
    thresholds: Any
    leaves: Any

    def compute_scores(self, x: Float[np.ndarray | Array, "N F"]) -> Any:
        """Returns the sum [N, K] of the stumps' outputs, in the array type of the stumps."""
        is_above = (x[:, self.features] > self.thresholds[None]).astype(self.leaves.dtype)
        return is_above @ (self.leaves[:, 1] - self.leaves[:, 0]) + self.leaves[:, 0].sum(0)[None]

    def iterate_outputs(self, x: Float[np.ndarray, "N F"]) -> Iterator[Float[np.ndarray, "N K"]]:
        """Yields each stump's contribution to the scores."""
        for feature, threshold, leaves in zip(*self, strict=True):
            yield leaves[(x[:, feature] > threshold).astype(np.intp)]


class Hyperparameters(NamedTuple):
    """`max_features` and `max_thresholds` limit the candidates per round. None is no limit."""

    algorithm: str
    learning_rate: float
    max_bins: int
    max_features: int | None
    max_thresholds: int | None


class _TrainingData(NamedTuple):
    bins: Array  # [F, N]
    threshold_counts: Array  # [F]
    y: Array  # [N, K]
    log_prior: Array  # [N]
    smoothing: Array


def fit_stumps(
    x: Float[np.ndarray, "N F"],
    y: Bool[np.ndarray, "N K"],
    weights: Float[np.ndarray, " N"],
    round_count: int,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> Iterator[Stumps]:
    """Yields the stumps for labels `y` and positive `weights`, one dispatch of rounds at a time.

    AdaBoost.MH initializes the scores to each label's prior log odds, which are added to the leaves
    of the first stump.
    """
    bins, thresholds = compute_quantile_bins(x, weights, hyperparameters.max_bins)
    threshold_counts = np.isfinite(thresholds).sum(1, np.int32)
    data, initial_scores = _prepare_training_data(bins, threshold_counts, y, weights)
    if hyperparameters.algorithm == "samme":
        initial_scores = np.zeros_like(initial_scores)
    # Constant features have no threshold. Feature 0 is a placeholder if all are constant.
    candidates = np.flatnonzero(threshold_counts) if threshold_counts.any() else np.zeros(1, int)
    features_per_round = min(hyperparameters.max_features or len(candidates), len(candidates))
    thresholds_per_feature = min(
        hyperparameters.max_thresholds or hyperparameters.max_bins,
        max(int(threshold_counts.max()), 1),
    )
    scores = np.tile(initial_scores, (len(data.y), 1)).astype(np.float32)
    for first_round in range(0, round_count, _ROUNDS_PER_DISPATCH):
        sampled_features = np.empty((_ROUNDS_PER_DISPATCH, features_per_round), np.int32)
        for row in sampled_features:
            row[:] = np.sort(rng.choice(candidates, features_per_round, replace=False))
        stump_count = min(_ROUNDS_PER_DISPATCH, round_count - first_round)
        scores, stumps = _run_rounds(
            data,
            scores,
            sampled_features,
            sampled_offsets=rng.random(sampled_features.shape, np.float32),
            round_count=stump_count,
            learning_rate=hyperparameters.learning_rate,
            algorithm_name=hyperparameters.algorithm,
            thresholds_per_feature=thresholds_per_feature,
        )
        features, threshold_indices, leaves = (np.asarray(array)[:stump_count] for array in stumps)
        leaves = leaves.astype(np.float64)
        if first_round == 0:
            leaves[0] += initial_scores
        yield Stumps(features, thresholds[features, threshold_indices], leaves)


def _prepare_training_data(
    bins: NDArray[np.uint8],
    threshold_counts: NDArray[np.int32],
    y: NDArray[np.bool_],
    weights: NDArray[np.float64],
) -> tuple[_TrainingData, NDArray[np.float64]]:
    """Returns the deduplicated, padded data on the device, and each label's prior log odds."""
    indices, weights = merge_duplicate_samples(bins, y, weights)
    prior, y, padding = weights / weights.sum(), y[indices], -len(indices) % _ROW_MULTIPLE
    log_prior = np.pad(np.log(prior), (0, padding), constant_values=-np.inf)
    data = _TrainingData(
        bins=jax.device_put(bins.take(np.pad(indices, (0, padding)), 1)),
        threshold_counts=jax.device_put(threshold_counts),
        y=jax.device_put(np.pad(y, [(0, padding), (0, 0)])),
        log_prior=jax.device_put(log_prior.astype(np.float32)),
        smoothing=jax.device_put(np.float32(1 / y.size)),
    )
    pseudocount = 0.5 / len(y)  # Keeps the log odds finite if all samples have a label, or none.
    return data, np.log((prior @ y + pseudocount) / (prior @ ~y + pseudocount))


@functools.partial(jax.jit, static_argnames=("algorithm_name", "thresholds_per_feature"))
def _run_rounds(
    data: _TrainingData,
    scores: Array,
    sampled_features: Array,
    sampled_offsets: Array,
    round_count: int | Array,
    learning_rate: float | Array,
    algorithm_name: str,
    thresholds_per_feature: int,
) -> tuple[Array, _StumpArrays]:
    def run_round(index: Array, state: tuple[Array, _StumpArrays]) -> tuple[Array, _StumpArrays]:
        scores, stumps = state
        features, offsets = sampled_features[index], sampled_offsets[index]
        # Systematic sampling: one threshold from each of `thresholds_per_feature` equal strata.
        # This selects all thresholds of a feature that has no more than that.
        counts = data.threshold_counts[features, None]
        strata = jnp.arange(thresholds_per_feature)[None] * counts
        candidates = (strata + (offsets[:, None] * counts).astype(int)) // thresholds_per_feature
        feature, threshold_index, leaves = _find_best_stump(
            data, scores, features, candidates, algorithm_name
        )
        leaves *= learning_rate
        scores += jnp.where(data.bins[feature, :, None] > threshold_index, leaves[1:], leaves[:1])
        stump = feature, threshold_index, leaves
        return scores, jax.tree.map(lambda array, value: array.at[index].set(value), stumps, stump)

    indices = jnp.zeros(_ROUNDS_PER_DISPATCH, jnp.int32)
    stumps = indices, indices, jnp.zeros((_ROUNDS_PER_DISPATCH, 2, scores.shape[1]), scores.dtype)
    state: tuple[Array, _StumpArrays] = lax.fori_loop(0, round_count, run_round, (scores, stumps))
    return state


def _find_best_stump(
    data: _TrainingData,
    scores: Array,
    features: Array,
    threshold_indices: Array,
    algorithm_name: str,
) -> _StumpArrays:
    """Searches `features` [M] at `threshold_indices` [M, T]. A tie selects the first candidate."""
    algorithm = ALGORITHMS[algorithm_name]
    weights = algorithm.compute_weights(scores, data.y, data.log_prior)
    total_weights = weights.sum(0)[None]

    def search_chunk(chunk: tuple[Array, Array]) -> tuple[Array, ...]:
        features, indices = chunk
        is_above = data.bins[features][:, None] > indices[..., None].astype(jnp.uint8)
        is_above = lax.collapse(is_above, 0, 2).astype(weights.dtype)
        upper_weights = jnp.matmul(is_above, weights, precision=lax.Precision.HIGHEST)
        leaf_weights = jnp.stack([jnp.maximum(total_weights - upper_weights, 0), upper_weights])
        gains = algorithm.compute_gain(leaf_weights, data.smoothing)
        best = gains.argmax()
        feature = features[best // indices.shape[1]]
        return gains[best], feature, indices.ravel()[best], leaf_weights[:, best]

    comparison_count = threshold_indices.size * len(weights)
    chunk_count = min(-(-comparison_count // _COMPARISONS_PER_CHUNK), len(features))
    rows = np.resize(np.arange(len(features)), (chunk_count, -(-len(features) // chunk_count)))
    gains, *chunk_results = lax.map(search_chunk, (features[rows], threshold_indices[rows]))
    feature, threshold_index, leaf_weights = (array[gains.argmax()] for array in chunk_results)
    leaves = algorithm.compute_leaves(leaf_weights, data.smoothing)
    return feature, threshold_index.astype(jnp.int32), leaves
