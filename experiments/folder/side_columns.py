"""Reads the side columns that `config.data.side` names."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from acnn_jax.data.metadata import MetadataTable
from acnn_jax.data.sources import DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.side import MAX_CATEGORIES, SideEncoding, format_categories
from acnn_jax.side_parsing import Transform

_ROTATION, _ROTATION_PERIOD = "rotation", 360.0
_TRANSFORMS: dict[str, Transform] = {"log": "log", "hour": "hour", "day": "day"}
_KINDS = ("category", "number", *_TRANSFORMS, _ROTATION)
_DESCRIPTIONS = {
    "log": "numeric on a log scale",
    "hour": "a cyclic hour of the day",
    "day": "a cyclic day of the year",
    _ROTATION: "the image's counterclockwise rotation in degrees",
}
_MISSING_VALUE = r"(?i)#?n/?a|nan|null|none|unknown|missing|\W+"
_PLAIN_NUMBER = r"[-+\N{MINUS SIGN}]?\d*[.,]?\d+"
_QUANTITY = "(?i)" + "|".join(
    [
        r"^\W*\d",  # 12 m, $5, 1/1000, 2024-06-01
        r"^(?:[fƒ]/|iso) ?\d",
        r"\d[.,:]\d",  # F2.8, Mon 10:30
        r"^(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d.*\d{4}",
    ]
)
_log = logging.getLogger(__name__)


class SideColumn(NamedTuple):
    """An entry `name:kind` of `config.data.side`. An empty `kind` is inferred from the cells."""

    name: str
    kind: str

    @property
    def period(self) -> float:
        """The declared period, or 0."""
        if self.kind == _ROTATION:
            return _ROTATION_PERIOD
        return float(self.kind) if self.kind.replace(".", "", 1).isdecimal() else 0.0

    @property
    def transform(self) -> Transform:
        return _TRANSFORMS.get(self.kind, "")


def parse_side_columns(spec: str) -> Sequence[SideColumn]:
    """Parses and validates a list such as "angle:360,iso:log,height,camera:category"."""
    entries = (entry.partition(":") for entry in spec.split(",") if entry.strip())
    columns = [SideColumn(name.strip(), kind.strip().casefold()) for name, _, kind in entries]
    kinds: dict[str, str] = {}
    for column in columns:
        if column.kind not in ("", *_KINDS) and not column.period:
            raise UsageError(
                f"The kind of {column.name} in config.data.side must be {', '.join(_KINDS)} or a "
                f"period such as 360, got {column.kind!r}."
            )
        if kinds.setdefault(column.name, column.kind) != column.kind:
            raise UsageError(
                f"config.data.side must give {column.name} one kind, got {spec!r}. For two, copy "
                "the column under another name."
            )
    if list(kinds.values()).count(_ROTATION) > 1:
        raise UsageError(f"config.data.side must have at most one rotation column, got {spec!r}.")
    return list(dict.fromkeys(columns))


def find_rotation_column(spec: str) -> str | None:
    """Returns the name of the column of the image's counterclockwise rotation in degrees."""
    return next((name for name, kind in parse_side_columns(spec) if kind == _ROTATION), None)


def read_side_values(
    table: MetadataTable, spec: str, info: DatasetInfo | None
) -> dict[str, NDArray[Any]]:
    """Returns each side column's labels, or its numbers in their original units."""
    values = {}
    for index, column in enumerate(parse_side_columns(spec)):
        name, kind = column
        if info and not kind:
            kind = "category" if info.side.columns[index].categories else "number"
        if kind == "category" or (not kind and not _is_quantitative(table.get_strings(name))):
            values[name] = _read_categories(table, name, kind)
        else:
            values[name] = _read_numbers(table, SideColumn(name, kind))
        if not info:
            _log.info("Side column %s is %s.", name, _describe_column(column, values[name]))
    return values


def fit_side_encoding(values: Mapping[str, NDArray[Any]], spec: str) -> SideEncoding:
    """Fits the encoding that `spec` declares to the training rows of `read_side_values`."""
    columns = parse_side_columns(spec)
    return SideEncoding.fit(
        values,
        periods={column.name: column.period for column in columns},
        transforms={column.name: column.transform for column in columns},
    )


def _describe_column(column: SideColumn, values: NDArray[Any]) -> str:
    if values.dtype == object:
        return f"categorical: {format_categories(sorted(set(values)))}"
    if column.period and column.kind != _ROTATION:
        return f"cyclic, with period {column.period:g}"
    description = _DESCRIPTIONS.get(column.kind, "numeric")
    return f"{description}, from {values.min():g} to {values.max():g}"


def _is_quantitative(cells: NDArray[Any]) -> bool:
    """Returns whether any cell is a number, or half of the non-missing cells are quantities.

    One-hot encoding such a column would discard the order of its values.
    """
    present = pd.Series(cells, dtype=object)
    present = present[~present.str.fullmatch(_MISSING_VALUE)]
    has_number = present.str.fullmatch(_PLAIN_NUMBER).any()
    return bool(has_number or present.str.contains(_QUANTITY).mean() >= 0.5)


def _read_categories(table: MetadataTable, name: str, kind: str) -> NDArray[Any]:
    labels = table.get_strings(name)
    if (category_count := len(set(labels))) > MAX_CATEGORIES:
        raise UsageError(
            f"The column {name} must have at most {MAX_CATEGORIES:,} categories, "
            f"got {category_count:,}."
        )
    if not kind:
        table.check_category_spelling(
            name, f"Use one spelling, or write {name}:category to keep both"
        )
    return labels


def _read_numbers(table: MetadataTable, column: SideColumn) -> NDArray[np.float64]:
    name, kind = column
    try:
        return table.get_side_values(name, column.transform)
    except UsageError as error:
        if kind:
            raise
        raise UsageError(
            f"{error} For a categorical column, write {name}:category, and for timestamps, "
            f"{name}:hour or {name}:day."
        ) from None
