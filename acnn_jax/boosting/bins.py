"""Quantizes the training features to one byte per value, which is all that a stump depends on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.typing import NDArray

MAX_BINS = 256

_VALUES_PER_CHUNK = 2**17  # Keeps the temporary arrays of a sort in the CPU cache.


class BinnedFeatures(NamedTuple):
    """`x[n, f] > thresholds[f, t]` if and only if `bins[f, n] > t`. Unused thresholds are inf."""

    bins: NDArray[np.uint8]
    thresholds: NDArray[np.floating]


def compute_quantile_bins(
    x: Float[np.ndarray, "N F"], weights: Float[np.ndarray, " N"], max_bins: int
) -> BinnedFeatures:
    """Quantizes each feature into at most `max_bins` bins of approximately equal weight.

    A feature with at most `max_bins` distinct values gets one bin per value.
    """
    bins = np.empty(x.shape[::-1], np.uint8)
    thresholds = np.full((x.shape[1], max_bins - 1), np.inf, x.dtype)
    chunk_size = max(_VALUES_PER_CHUNK // len(x), 1)
    for start in range(0, x.shape[1], chunk_size):
        chunk = slice(start, start + chunk_size)
        columns = np.ascontiguousarray(x[:, chunk].T)
        order = columns.argsort()
        flat_indices = order + np.arange(0, columns.size, len(x))[:, None]
        sorted_values = columns.take(flat_indices)
        is_bin_start = _find_bin_starts(sorted_values, weights.take(order), max_bins)
        sorted_bins = is_bin_start.cumsum(1, np.uint8)
        bins[chunk].put(flat_indices, sorted_bins)
        feature, index = is_bin_start.nonzero()
        lower, upper = sorted_values[feature, index - 1], sorted_values[feature, index]
        midpoint = lower / 2 + upper / 2  # Can round to `upper` if the floats are adjacent.
        threshold = np.where(midpoint < upper, midpoint, lower)
        thresholds[start + feature, sorted_bins[feature, index] - 1] = threshold
    return BinnedFeatures(bins, thresholds)


def _find_bin_starts(
    sorted_values: NDArray[np.floating], weights: NDArray[np.float64], max_bins: int
) -> NDArray[np.bool_]:
    """Marks where each bin but the first starts in each row. Equal values are in the same bin."""
    is_start = np.zeros(sorted_values.shape, bool)
    is_start[:, 1:] = sorted_values[:, 1:] > sorted_values[:, :-1]
    cumulative_weights = weights.cumsum(1)
    quantiles = (cumulative_weights - weights) * max_bins / cumulative_weights[:, -1:]
    levels = np.maximum.accumulate(quantiles.clip(max=max_bins - 1).astype(np.uint8) * is_start, 1)
    has_bin_per_value = np.count_nonzero(is_start, 1)[:, None] < max_bins
    is_start[:, 1:] &= has_bin_per_value | (levels[:, 1:] > levels[:, :-1])
    return is_start


def merge_duplicate_samples(
    bins: UInt8[np.ndarray, "F N"],
    labels: Bool[np.ndarray, "N K"],
    weights: Float[np.ndarray, " N"],
) -> tuple[Int[np.ndarray, " U"], Float[np.ndarray, " U"]]:
    """Returns the first index and total weight of each group with identical bins and labels.

    Besides saving computation, this makes a fit independent of the sample order, and of whether a
    sample is repeated or weighted, including the rounding errors that break ties.
    """
    rows = np.ascontiguousarray(np.concatenate([bins.T, np.packbits(labels, 1)], 1))
    keys = rows.view(np.dtype((np.void, rows.shape[1])))[:, 0]
    _, first_indices, group_indices = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices, np.bincount(group_indices, weights).astype(np.float64)
