"""Groups the samples of a split by side value, for the scores of each group."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..side import SideEncoding, SideFeature

type Groups = dict[str, NDArray[np.bool_]]
"""Masks of the samples by label, in increasing order of the side value."""

type GroupFn = Callable[[SideFeature, NDArray[np.float64]], Groups]

_MAX_LEVELS, _MAX_RANGES = 32, 8
_MIN_GROUP_SIZE = 10
_LABEL_DIGITS = range(3, 18)


def decode_columns(sides: NDArray[np.float32], encoding: SideEncoding) -> list[NDArray[np.float64]]:
    """Returns each feature's values [N], rounded to remove the error of float32 encoding."""
    return [
        np.array([f"{value:.4g}" for value in column], np.float64)
        if feature.transform == "log"  # Its error is relative to each value.
        else np.round(column, 5 - int(np.log10(abs(np.nan_to_num(column)).max() or 1))) + 0.0
        for feature, column in zip(encoding.columns, encoding.decode(sides).T, strict=True)
    ]


def group_by_level(feature: SideFeature, values: NDArray[np.float64]) -> Groups:
    """Returns a group for each distinct value, or none if there are many."""
    if not np.isfinite(values).all() or len(levels := np.unique(values)) > _MAX_LEVELS:
        return {}
    return {_format_level(feature.format_value(level)): values == level for level in levels}


def group_by_range(feature: SideFeature, values: NDArray[np.float64]) -> Groups:
    """Returns quantile bins of a numeric feature, or none if each level has enough samples."""
    level_count = len(np.unique(values))
    bin_count = min(max(len(values) // _MIN_GROUP_SIZE, 2), _MAX_RANGES)
    max_level_count = max(bin_count, min(len(values) // _MIN_GROUP_SIZE, _MAX_LEVELS))
    if feature.categories or not np.isfinite(values).all() or level_count <= max_level_count:
        return {}
    edges = np.quantile(values, np.arange(1, bin_count) / bin_count, method="inverted_cdf")
    # A value that spans several quantiles, such as a default setting, gets a bin of its own.
    repeated_edges = edges[1:][np.diff(edges) == 0]
    bins = np.searchsorted(edges, values) + np.searchsorted(repeated_edges, values, "right")
    masks = [bins == index for index in np.unique(bins)]
    bounds = [sorted({float(values[mask].min()), float(values[mask].max())}) for mask in masks]
    return dict(zip(_format_ranges(bounds), masks, strict=True))


def _format_level(level: float | str) -> str:
    return level if isinstance(level, str) else f"{level:g}"


def _format_ranges(bounds: list[list[float]]) -> list[str]:
    """Uses the fewest significant digits that distinguish the lower bounds and the upper bounds."""
    for digits in _LABEL_DIGITS:
        texts = [
            [np.format_float_positional(x, digits, fractional=False, trim="-") for x in pair]
            for pair in bounds
        ]
        if all(len({pair[end] for pair in texts}) == len(texts) for end in (0, -1)):
            break
    return [" to ".join(dict.fromkeys(pair)) for pair in texts]
