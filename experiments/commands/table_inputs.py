"""Reads a metadata.csv as the input of `predict`."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acnn_jax.data.metadata import FILE_NAME, read_metadata
from acnn_jax.errors import UsageError
from acnn_jax.inference.model import TrainedModel


def read_table_inputs(
    path: Path, model: TrainedModel, global_side: Mapping[str, Any]
) -> tuple[dict[str, Path], dict[str, dict[str, Any]]]:
    """Returns the files by name, and their rows' side values except those in `global_side`."""
    table = read_metadata(path)
    if not len(table):
        raise UsageError(f"{path} has no rows below its header.")
    names = list(table.get_strings(FILE_NAME))
    name_counts = collections.Counter(names)
    table.raise_on_invalid_rows(
        FILE_NAME, [name_counts[name] > 1 for name in names], "is in more than one row"
    )
    side_by_file: dict[str, dict[str, Any]] = {name: {} for name in names}
    for column in () if model.task.ignores_side else model.side.columns:
        if column.name not in global_side and table.has_column(column.name):
            if column.categories:
                values = table.get_strings(column.name).tolist()
            else:
                values = table.get_side_values(column.name, column.transform).tolist()
            table.map_rows(column.name, column.parse, values)
            for name, value in zip(names, values, strict=True):
                side_by_file[name][column.name] = value
    return dict(zip(names, table.get_paths(), strict=True)), side_by_file
