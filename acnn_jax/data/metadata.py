"""Reads per-image metadata in the layouts of Hugging Face's ImageFolder, as one table."""

import collections
import dataclasses
import functools
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ..errors import UsageError
from ..side_parsing import TIMESTAMP_PERIODS, Transform, parse_float, parse_fraction
from .split_directories import infer_splits
from .table_formats import ENCODING_HINT, normalize_header, parse_csv, parse_json_lines
from .table_formats import FILE_NAME as FILE_NAME

SPLIT = "split"
MAX_ROWS = 20_000_000
MAX_BYTES = 2**31

_TABLE_NAMES = ("metadata.csv", "metadata.jsonl")


@dataclasses.dataclass(frozen=True)
class MetadataTable:
    """A parsed table. Column lookup ignores case, whitespace, underscores and hyphens.

    The `get_` methods raise `UsageError` if the column is missing or has an empty cell.

    Attributes:
      path: the file, or the directory whose subdirectories contain the files.
      cells: the cells as strings, indexed by the 1-based row numbers that a spreadsheet displays.
        The numbers restart in each file.
      row_paths: the file that contains each row.
      allows_decimal_comma: for each row, whether its file's separator is a semicolon or a tab.
    """

    path: Path
    cells: pd.DataFrame
    row_paths: NDArray[Any]
    allows_decimal_comma: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def directory(self) -> Path:
        """The root directory of the dataset."""
        return self.path if self.path.is_dir() else self.path.parent

    def format_row(self, index: int | np.integer) -> str:
        """Returns the file and the row number of the row at the 0-based `index`."""
        return f"{self.row_paths[index]}, row {self.cells.index[int(index)]}"

    def has_column(self, column: str) -> bool:
        return bool(self._match_headers(column))

    def get_strings(self, column: str) -> NDArray[Any]:
        """Returns the cells of `column` in Unicode normalization form NFC."""
        return np.asarray(self._get_cells(column).str.normalize("NFC"), object)

    def get_numbers(self, column: str) -> NDArray[np.float64]:
        """Returns the cells of `column` as finite numbers. 1/1000 and f/2.8 are numbers too."""
        cells = self._get_cells(column).str.replace("\N{MINUS SIGN}", "-")
        self.raise_on_invalid_rows(
            column,
            self.allows_decimal_comma & _find_ambiguous_numbers(cells),
            "could be thousands or a decimal. Remove the thousands separator, or append a 0 to "
            "the decimals",
        )
        cells = cells.mask(self.allows_decimal_comma, cells.str.replace(",", "."))
        values = np.array(pd.to_numeric(cells, errors="coerce"), np.float64)
        is_text = np.isnan(values)
        values[is_text] = list(map(parse_fraction, cells[is_text]))
        self.raise_on_invalid_rows(
            column, ~np.isfinite(values), "is not a plain number such as 0.5"
        )
        return values

    def get_side_values(self, column: str, transform: Transform) -> NDArray[np.float64]:
        """Returns the cells of a numeric side column, converted as by `parse_float`."""
        if transform in TIMESTAMP_PERIODS:
            cells = self._get_cells(column)
            is_decimal = self.allows_decimal_comma & cells.str.fullmatch(r"\d+,\d+")
            values = cells.mask(is_decimal, cells.str.replace(",", ".")).tolist()
        else:
            values = self.get_numbers(column).tolist()
        parse = functools.partial(parse_float, column, transform=transform)
        return np.array(self.map_rows(column, parse, values), np.float64)

    def check_category_spelling(self, column: str, remedy: str = "Use one spelling") -> None:
        """Raises `UsageError` if two cells differ only in case or whitespace.

        Single characters are exempt, because `a` and `A` are distinct in character recognition.
        """
        labels = self.get_strings(column)
        spellings: dict[str, str] = {}
        for label in pd.unique(labels):
            first = spellings.setdefault("".join(label.casefold().split()), label)
            if label != first and len(label) > 1:
                reason = f"differs from {first!r} only in case or whitespace. {remedy}"
                self.raise_on_invalid_rows(column, labels == label, reason)

    def get_paths(self, column: str = FILE_NAME, directory: Path | None = None) -> list[Path]:
        """Returns the existing files that `column` lists, with slashes or backslashes.

        Paths are relative to `directory`, which defaults to that of each row's file.
        """
        cells = self._get_cells(column).str.replace("\\", "/")
        rows = zip(self.row_paths, cells, strict=True)
        find_file = functools.cache(lambda row: _find_file(directory or row[0].parent, row[1]))
        return self.map_rows(column, find_file, rows)

    def map_rows[T, R](
        self, column: str, function: Callable[[T], R], values: Iterable[T]
    ) -> list[R]:
        """Applies `function` to one value per row, and adds the cell location to a `UsageError`."""
        results = []
        for index, value in zip(range(len(self)), values, strict=True):
            try:
                results.append(function(value))
            except UsageError as error:
                raise self._create_cell_error(index, column, str(error)) from None
        return results

    def raise_on_invalid_rows(self, column: str, is_invalid: ArrayLike, reason: str) -> None:
        """Raises `UsageError` with `reason` for the first row where `is_invalid` is true."""
        indices = np.flatnonzero(is_invalid).tolist()
        if not indices:
            return
        cell = self.cells[self._find_header(column)].iloc[indices[0]]
        message = f"{repr(cell) if cell else 'the cell'} {reason}."
        if len(indices) > 1:
            message += f" Other such rows: {len(indices) - 1:,}."
        raise self._create_cell_error(indices[0], column, message)

    def _create_cell_error(self, index: int, column: str, message: str) -> UsageError:
        return UsageError(f"{self.format_row(index)}, column {column}: {message}")

    def _match_headers(self, column: str) -> list[str]:
        key = normalize_header(column)
        return [header for header in self.cells.columns if normalize_header(header) == key]

    def _find_header(self, column: str) -> str:
        headers = self._match_headers(column)
        if len(headers) != 1:
            problem = "more than one column" if headers else "no column"
            names = ", ".join(filter(None, self.cells.columns))
            raise UsageError(f"{self.path} has {problem} {column!r}. Its columns are {names}.")
        return headers[0]

    def _get_cells(self, column: str) -> pd.Series:
        cells = self.cells[self._find_header(column)]
        self.raise_on_invalid_rows(column, cells == "", "is empty")
        return cells


def read_metadata(path: str | Path) -> MetadataTable:
    """Reads a table, a directory's table, or the tables of its subdirectories.

    A file without a "split" column gets one if the images are in directories such as `train` and
    `test`.
    """
    path = Path(path).expanduser()
    tables = [read_table(file) for file in (find_tables(path) if path.is_dir() else [path])]
    if not tables:
        raise UsageError(
            f"Neither {path} nor its subdirectories contain a {' or a '.join(_TABLE_NAMES)}. "
            "`acnn metadata` writes one."
        )
    root = path if path.is_dir() else path.parent
    prefixes = [table.directory.relative_to(root).as_posix() for table in tables]
    splits = infer_splits(
        [
            f"{prefix}/{name}"
            for prefix, table in zip(prefixes, tables, strict=True)
            for name in (table.get_strings(FILE_NAME) if len(table) else ())
        ]
    )
    if splits:
        offsets = np.cumsum([len(table) for table in tables])[:-1]
        for table, values in zip(tables, np.split(np.array(splits), offsets), strict=True):
            if not table.has_column(SPLIT):
                table.cells[SPLIT] = values
    return tables[0] if prefixes == ["."] else _concatenate_tables(path, tables)


def read_table(path: Path) -> MetadataTable:
    """Reads one file: JSON Lines if its suffix is `.jsonl`, and otherwise CSV."""
    lines = _read_text(path).split("\n")
    if path.suffix.lower() == ".jsonl":
        cells, separator = parse_json_lines(path, lines), ","
    else:
        cells, separator = parse_csv(path, lines)
    row_paths = np.full(len(cells), path, object)
    return MetadataTable(path, cells, row_paths, np.full(len(cells), separator != ","))


def find_tables(directory: Path) -> list[Path]:
    """Returns the tables nearest to `directory`, down to `data/train/`, one per subdirectory."""
    for prefix in ("", "[!.]*/", "[!.]*/[!.]*/"):
        paths: dict[Path, Path] = {}
        for name in _TABLE_NAMES:
            for path in directory.glob(prefix + name):
                paths.setdefault(path.parent, path)
        if paths:
            return sorted(paths.values())
    return []


def _concatenate_tables(directory: Path, tables: Sequence[MetadataTable]) -> MetadataTable:
    """Aligns columns by normalized header. A column that a file lacks has empty cells."""
    headers: dict[str, str] = {}
    frames = []
    for table in tables:
        counts: collections.Counter[str] = collections.Counter()
        keys = []
        for header in table.cells.columns:
            name = normalize_header(header)
            counts[name] += 1
            keys.append(f"{name} {counts[name]}")
            headers.setdefault(keys[-1], header)
        frames.append(table.cells.set_axis(keys, axis=1))
    return MetadataTable(
        directory,
        pd.concat(frames).fillna("").rename(columns=headers),
        np.concatenate([table.row_paths for table in tables]),
        np.concatenate([table.allows_decimal_comma for table in tables]),
    )


def _find_ambiguous_numbers(cells: pd.Series) -> NDArray[np.bool_]:
    """Selects cells such as 1,600 and 1.600, unless other cells show that the mark is decimal."""
    is_ambiguous = cells.str.fullmatch(r"(?:.*/ *)?[-+]?[1-9]\d{0,2}[.,]\d{3}")
    marks = [mark for mark in ".," if cells.str.contains(mark, regex=False).any()]
    is_decimal = len(marks) == 1 and cells[~is_ambiguous].str.fullmatch(r"[^.,]*[.,][^.,]*").any()
    return np.asarray(is_ambiguous & (not is_decimal), bool)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB.")
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. {ENCODING_HINT}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if text.count("\n") > MAX_ROWS:
        raise UsageError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")
    return text


def _find_file(directory: Path, name: str) -> Path:
    # macOS stores file names in decomposed Unicode (NFD), and other systems composed (NFC).
    for form in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if os.path.isfile(directory / form):  # noqa: PTH113 (`os.path.isfile` never raises)
            return directory / form
    raise UsageError(f"there is no file {directory / name}.")
