"""Assigns samples to splits, consistently with duplicates and with what a run has trained on."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from .identities import (
    Identities,
    find_near_duplicates,
    index_identities,
    label_components,
    stack_identities,
)
from .sources import SplitAssignment, compute_fingerprint

type Indices = NDArray[np.intp]

# In order of precedence: a sample that is related to several splits belongs to the lowest.
SPLITS = TRAIN, VALIDATION, TEST = range(3)
UNASSIGNED = len(SPLITS)
SPLIT_NAMES = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class SplitHistory:
    """What a run knows about samples before it loads a source.

    Attributes:
      assignment: the splits of the run and its `init_from` ancestors. None is for a run that stored
        none: its splits are the seeded draw alone, and its fingerprint excludes the pixels.
      is_evaluation: whether unseen samples are test samples, instead of being drawn.
    """

    assignment: SplitAssignment | None
    is_evaluation: bool = False


class PredefinedSplits(NamedTuple):
    """The `splits` [N] that the user chose. The other fields are for the message of a conflict."""

    splits: Indices
    describe_sample: Callable[[int], str]
    advice: str = ""


EMPTY_HISTORY = SplitHistory(SplitAssignment(stack_identities([]), np.zeros(0, np.intp)))
_history = contextvars.ContextVar("split_history", default=EMPTY_HISTORY)


@contextlib.contextmanager
def use_split_history(history: SplitHistory) -> Iterator[None]:
    """Applies `history` to `Task.load_data`, also through a user's wrapper of that function."""
    with _history.set(history):
        yield


def get_split_history() -> SplitHistory:
    return _history.get()


def assign_splits(
    identities: Identities,
    draw: Callable[[Indices], Indices],
    *,
    predefined: PredefinedSplits | None = None,
    keys: NDArray[Any] | None = None,
    group_near_duplicates: bool = True,
    advice: str = "",
) -> SplitAssignment:
    """Assigns N samples to splits. A sample of the current `SplitHistory` keeps its split.

    Args:
      identities: the samples' content. Identical samples are in one group.
      draw: returns a seeded split for each sample, given the index of its group's first sample.
        It must respect `predefined`.
      predefined: the splits that the user chose.
      keys: samples with equal keys are in one group.
      group_near_duplicates: whether near-duplicates are in one group too.
      advice: how to avoid the grouping of near-duplicates, for error messages.

    Returns:
      The assignment, whose first N rows are the samples. The history's other samples follow.
    """
    history, sample_count = get_split_history(), len(identities)
    key_leaders = np.arange(sample_count) if keys is None else _find_group_leaders(keys)
    if (stored := history.assignment) is None:
        return SplitAssignment(identities, draw(key_leaders))

    distinct, all_nodes = index_identities(np.concatenate([identities, stored.identities]))
    nodes, stored_nodes = np.split(all_nodes, [sample_count])
    components = _connect_images(distinct, nodes, key_leaders, group_near_duplicates)
    leaders = _find_group_leaders(components[nodes])
    if predefined:
        _check_groups_are_disjoint(predefined, leaders, nodes)

    known = _find_lowest_splits(components[stored_nodes], stored.splits, components[nodes])
    if group_near_duplicates:  # Similarity does not move a sample that is itself stored.
        exact = _find_lowest_splits(stored_nodes, stored.splits, nodes)
        known = np.where(exact == UNASSIGNED, known, exact)
    if history.is_evaluation:
        proposed = predefined.splits if predefined else np.full(sample_count, TEST)
    else:
        if group_near_duplicates:
            _check_no_dominant_group(components[np.unique(nodes)], advice)
        proposed = draw(leaders)
        if predefined and TEST in predefined.splits:  # A new run may train on former test samples.
            known[known == TEST] = UNASSIGNED
    splits = np.where(known == UNASSIGNED, proposed, known)
    is_absent = ~np.isin(stored_nodes, nodes)
    return SplitAssignment(
        np.concatenate([identities, stored.identities[is_absent]]),
        np.concatenate([splits, stored.splits[is_absent]]),
    )


def find_groups(identities: Identities, keys: NDArray[Any], group_near_duplicates: bool) -> Indices:
    """Returns the index of each sample's group, in order of appearance. See `assign_splits`."""
    distinct, nodes = index_identities(identities)
    components = _connect_images(distinct, nodes, _find_group_leaders(keys), group_near_duplicates)
    return np.unique(_find_group_leaders(components[nodes]), return_inverse=True)[1]


def assign_published_splits(
    identities: Identities, splits: Indices, is_drawn: bool = False
) -> SplitAssignment:
    """Keeps a protocol's `splits`, duplicates included, unless the run has trained on other data.

    In that case, the samples that it trained or validated on are not test samples.
    """
    history, count = get_split_history(), len(splits)
    if (stored := history.assignment) is None or not len(stored.splits):
        return SplitAssignment(identities, splits)
    if np.array_equal(identities, stored.identities[:count]):
        return stored
    _, nodes = index_identities(np.concatenate([identities, stored.identities]))
    known = _find_lowest_splits(nodes[count:], stored.splits, nodes[:count])
    if is_drawn and history.is_evaluation:
        splits = np.full(count, TEST)
    return SplitAssignment(
        np.concatenate([identities, stored.identities]),
        np.concatenate([np.minimum(splits, known), stored.splits]),
    )


def add_content_to_fingerprint(fingerprint: str, *identities: Identities) -> str:
    """Extends `fingerprint` with the pixels, unless the run's stored fingerprint excludes them."""
    if get_split_history().assignment is None:
        return fingerprint
    return compute_fingerprint(np.array(fingerprint), *identities)


def _connect_images(
    distinct: Identities, nodes: Indices, key_leaders: Indices, group_near_duplicates: bool
) -> Indices:
    """Returns a component label for each of `distinct`. `nodes` are the samples' indices in it."""
    links = np.stack([nodes, nodes[key_leaders]])
    if group_near_duplicates:
        links = np.concatenate([links, find_near_duplicates(distinct)], 1)
    return label_components(len(distinct), links)


def _find_group_leaders(keys: NDArray[Any]) -> Indices:
    """Returns, for each key, the index of its first occurrence."""
    _, first_indices, indices = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[indices]


def _find_lowest_splits(labels: Indices, splits: Indices, queries: Indices) -> Indices:
    """Returns, for each of `queries`, the lowest of the `splits` with that label, or UNASSIGNED."""
    lowest = np.full(len(labels) + len(queries), UNASSIGNED, np.intp)
    np.minimum.at(lowest, labels, splits)
    return lowest[queries]


def _check_no_dominant_group(groups: Indices, advice: str) -> None:
    """The images outside a group of more than half of them are too few to fill the other splits."""
    if (size := np.bincount(groups).max(initial=0)) > max(len(groups) / 2, 1):
        raise UsageError(
            f"{size:,} of {len(groups):,} images are near-duplicates, such as the frames of one "
            f"video, so a random split would test on what it trains on. {advice}".rstrip()
        )


def _check_groups_are_disjoint(
    predefined: PredefinedSplits, leaders: Indices, nodes: Indices
) -> None:
    splits, describe_sample, advice = predefined
    if (conflicts := np.flatnonzero(splits != splits[leaders])).size:
        pair = [int(leaders[conflicts[0]]), int(conflicts[0])]
        first, second = (f"{describe_sample(i)} ({SPLIT_NAMES[splits[i]]})" for i in pair)
        is_identical = nodes[pair[0]] == nodes[pair[1]]
        relation = "the same image" if is_identical else "near-duplicates or in the same group"
        raise UsageError(
            f"{first} and {second} are {relation}, so they must be in the same split. "
            f"Other such samples: {len(conflicts) - 1:,}. {advice}".rstrip()
        )
