"""Seeded random splits of a list."""

import itertools
from collections.abc import Sequence

import numpy as np


def draw_splits[Item](
    items: Sequence[Item], sizes: Sequence[int], rng: np.random.Generator | np.random.RandomState
) -> list[list[Item]]:
    """Shuffles `items`, and returns one list for each of `sizes` and one with the remainder.

    >>> [len(split) for split in draw_splits("abcdefg", [1, 2], np.random.default_rng(0))]
    [1, 2, 4]
    """
    shuffled = [items[index] for index in rng.permutation(len(items)).tolist()]
    bounds = [0, *itertools.accumulate(sizes), len(items)]
    return [shuffled[start:stop] for start, stop in itertools.pairwise(bounds)]
