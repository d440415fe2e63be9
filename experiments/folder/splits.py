"""Assigns a table's rows to the training, validation and test splits."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data.assignment import (
    TEST,
    TRAIN,
    VALIDATION,
    PredefinedSplits,
    assign_splits,
    get_split_history,
)
from acnn_jax.data.identities import Identities
from acnn_jax.data.metadata import MetadataTable
from acnn_jax.data.sources import SplitAssignment
from acnn_jax.errors import UsageError
from acnn_jax.side import parse_float

_SPLIT_BY_NAME = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "val", "valid", "dev"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}
# Fractions of the remaining training rows, in this order: 70% train, 10% validation, 20% test.
_FRACTIONS = {TEST: 0.2, VALIDATION: 0.125}
_MAX_VALIDATION_ROWS = 2000  # More would slow training without improving checkpoint selection.


def should_group_near_duplicates(table: MetadataTable, config: ConfigDict) -> bool:
    """Returns whether near-duplicates are dependent: the user has not said which rows are."""
    return not (table.has_column("split") or config.data.group)


def split_rows(
    table: MetadataTable,
    identities: Identities,
    groups: NDArray[Any],
    config: ConfigDict,
    categorical_columns: Sequence[NDArray[Any]],
) -> SplitAssignment:
    """Returns an assignment that starts with the table's rows.

    A split that the table's "split" column and `config.data.hold_out` leave empty is drawn at
    random from the training rows. Near-duplicates share a split, unless `config.data.group` or
    the "split" column decides.

    Args:
      table: the rows.
      identities: the content of each row's image.
      groups: a key for each row. The random draw moves whole groups.
      config: a config of the `folder` experiment.
      categorical_columns: the random draw leaves every value of these in the training split.
    """
    hold_out = "" if get_split_history().is_evaluation else config.data.hold_out
    splits, has_column = _read_predefined_splits(table, hold_out), table.has_column("split")
    advice = (
        f"config.data.hold_out={hold_out!r} must select whole groups. config.data.group replaces "
        "the grouping of near-duplicates."
    )
    predefined = PredefinedSplits(splits, table.format_row, advice if hold_out else "")
    return assign_splits(
        identities,
        lambda leaders: _draw_splits(splits, groups[leaders], categorical_columns, config.seed),
        predefined=predefined if has_column or hold_out else None,
        keys=groups,
        group_near_duplicates=should_group_near_duplicates(table, config),
        advice="Name a column of independent groups in config.data.group, or add a split column.",
    )


def _draw_splits(
    predefined_splits: NDArray[np.intp],
    groups: NDArray[Any],
    categorical_columns: Sequence[NDArray[Any]],
    seed: int,
) -> NDArray[np.intp]:
    splits = predefined_splits.copy()
    rng, group_indices = np.random.default_rng(seed), pd.factorize(groups, sort=True)[0]
    row_ranks = rng.permutation(group_indices.max() + 1)[group_indices]
    for split, fraction in _FRACTIONS.items():
        if (splits == split).any():
            continue
        train_rows = np.flatnonzero(splits == TRAIN)
        train_ranks = row_ranks[train_rows]
        group_ranks, group_sizes = np.unique(train_ranks, return_counts=True)
        # The highest-ranked group stays in training, overall and for each categorical value.
        reserved_ranks = [
            pd.Series(train_ranks).groupby(values[train_rows]).max()
            for values in categorical_columns
        ]
        is_movable = ~np.isin(group_ranks, np.concatenate([group_ranks[-1:], *reserved_ranks]))
        target_count = fraction * len(train_rows)
        if split == VALIDATION:
            target_count = min(target_count, _MAX_VALIDATION_ROWS)
        preceding_counts = np.cumsum(group_sizes[is_movable]) - group_sizes[is_movable]
        moved_ranks = group_ranks[is_movable][preceding_counts < target_count]
        splits[train_rows[np.isin(train_ranks, moved_ranks)]] = split
    return splits


def _read_predefined_splits(table: MetadataTable, hold_out: str) -> NDArray[np.intp]:
    splits = np.full(len(table), TRAIN, np.intp)
    if table.has_column("split"):
        codes = pd.Series(table.get_strings("split")).str.casefold().map(_SPLIT_BY_NAME)
        table.raise_on_invalid_rows(
            "split", codes.isna().to_numpy(), "is not train, validation or test"
        )
        splits = np.array(codes, np.intp)
    if hold_out:
        if (splits == TEST).any():
            raise UsageError(
                "config.data.hold_out must be empty when the split column has test rows, "
                f"got {hold_out!r}."
            )
        splits[_select_held_out_rows(table, hold_out)] = TEST
    return splits


def _select_held_out_rows(table: MetadataTable, hold_out: str) -> NDArray[np.bool_]:
    if not (match := re.fullmatch(r"(.+)=(.+)\.\.(.+)", hold_out)):
        raise UsageError(
            f"config.data.hold_out must be a range such as angle=30..60, got {hold_out!r}."
        )
    low, high = parse_float(match[1], match[2]), parse_float(match[1], match[3])
    values = table.get_numbers(match[1].strip())
    if not (is_in_range := (low <= values) & (values <= high)).any():
        raise UsageError(f"config.data.hold_out={hold_out!r} matches no row of {table.path}.")
    return is_in_range
