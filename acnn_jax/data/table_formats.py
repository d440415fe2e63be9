"""Parses CSV and JSON Lines files to tables of strings, indexed by 1-based row number.

A CSV file's header is the first row that contains `file_name`, and it determines the separator.
"""

import csv
import io
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import UsageError

FILE_NAME = "file_name"

_SEPARATORS = ",;\t"
_HEADER_SEARCH_ROWS = 1000
ENCODING_HINT = "Save it as 'CSV UTF-8'."


def parse_csv(path: Path, lines: list[str]) -> tuple[pd.DataFrame, str]:
    """Returns the cells of the non-empty rows below the header, and the separator."""
    header_index, separator = _find_header_row(path, lines)
    lines, header_row = lines[header_index:], header_index + 1
    try:
        # With enough column names for the longest line, pandas infers no index column from it.
        cells = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=separator,
            names=range(max(line.count(separator) for line in lines) + 1),
            dtype=str,
            skipinitialspace=True,
            keep_default_na=False,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError as error:
        if match := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise _create_quote_error(path, header_row + int(match[1])) from None
        raise UsageError(f"Cannot read {path} below its row {header_row}: {error}") from None
    cells = cells.apply(lambda column: column.fillna("").str.strip())
    cells = cells.set_axis(cells.index + header_row)
    headers, cells = cells.iloc[0], cells.iloc[1:]
    _check_quotes(path, list(headers), cells, separator)
    column_count = len(next(csv.reader([lines[0]], delimiter=separator)))
    has_extra_cells = (cells.iloc[:, column_count:] != "").any(axis=1)
    if has_extra_cells.any():
        raise UsageError(
            f"{path}, row {has_extra_cells.idxmax()} has more cells than the header. "
            f"Quote each cell that contains {separator!r}."
        )
    return cells[(cells != "").any(axis=1)].set_axis(list(headers), axis=1), separator


def parse_json_lines(path: Path, lines: list[str]) -> pd.DataFrame:
    """Returns a row for each non-blank line. A null or a missing key is an empty cell."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    records = {}
    for row, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        requirement = f"{path}, row {row} must be one JSON object"
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{requirement}: {getattr(error, 'msg', error)}.") from None
        if not isinstance(record, dict):
            raise UsageError(f"{requirement}, got {line[:40]!r}.")
        records[row] = {key: _format_json_value(value) for key, value in record.items()}
    return pd.DataFrame(list(records.values()), index=list(records), dtype=str).fillna("")


def _format_json_value(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _check_quotes(path: Path, headers: list[str], cells: pd.DataFrame, separator: str) -> None:
    """Raises `UsageError` if a multi-line cell has a field with the extension of a listed file."""
    is_name = [normalize_header(header) == normalize_header(FILE_NAME) for header in headers]
    names = pd.Series(cells.loc[:, is_name].to_numpy().ravel(), dtype=str)
    extensions = "|".join(set(names.str.extract(r"\.(\w+)$")[0].dropna()))
    file_field = re.compile(rf"\.(?:{extensions}) *(?:{separator}|$)", re.IGNORECASE | re.MULTILINE)
    for _, column in cells.items():
        for row, cell in column[column.str.contains("\n", regex=False)].items():
            if separator in cell and file_field.search(cell):
                raise _create_quote_error(path, row)


def _create_quote_error(path: Path, row: object) -> UsageError:
    return UsageError(
        f"Cannot read {path}: row {row} opens a quotation mark that encloses the rows below it. "
        'Remove the mark, or write a literal one as "" inside a quoted cell.'
    )


def _find_header_row(path: Path, lines: list[str]) -> tuple[int, str]:
    """Returns the index of the header in `lines`, and its separator."""
    for index, line in enumerate(lines[:_HEADER_SEARCH_ROWS]):
        for separator in _SEPARATORS:
            cells = (cell.strip().strip('"') for cell in line.split(separator))
            if normalize_header(FILE_NAME) in map(normalize_header, cells):
                return index, separator
    raise UsageError(
        f"No row of {path} names the column {FILE_NAME}, between commas, semicolons or tabs. "
        f"If it has that column: {ENCODING_HINT}"
    )


def normalize_header(header: str) -> str:
    """Returns `header` without case, whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", header).casefold())
