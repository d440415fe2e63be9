"""`acnn metadata`: a metadata.csv with the EXIF values of a directory of photos."""

import logging
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from acnn_jax.data.decoding import decode_image
from acnn_jax.data.exif import CaptureSettings, read_capture_settings
from acnn_jax.data.images import find_images
from acnn_jax.data.metadata import FILE_NAME, MetadataTable, find_tables, read_metadata
from acnn_jax.data.split_directories import infer_splits
from acnn_jax.data.table_formats import normalize_header
from acnn_jax.errors import UsageError
from acnn_jax.inference.table import format_cell, format_path
from acnn_jax.paths import parse_local_path

_LABEL = "label"
_SIDE_KINDS = {
    **dict.fromkeys(["iso", "exposure_time", "aperture", "focal_length"], "log"),
    "camera": "category",
    "hour": "24",
}
_MAX_OMITTED_FRACTION = 0.1  # Of the photos, to make one column complete.
_MAX_LISTED_NAMES = 5
# The table reader strips cells, reads a backslash as a separator, and requires UTF-8.
_UNREPRESENTABLE_NAME = re.compile(r"[\\\0-\x1f\ud800-\udfff]|^\s|\s$")
_log = logging.getLogger(__name__)


def write_metadata(
    directory: str | Path, out: str | Path | None = None, include_all: bool = False
) -> Path:
    """Writes a table of photos and their EXIF values, and logs the command that trains on it.

    If `directory` has a metadata file, the table has its rows and columns too. Otherwise the
    subdirectories, if any, become the column "label".

    Args:
      directory: the photos, which may be in subdirectories.
      out: a new CSV file, by default `metadata.csv` in `directory`. No file is overwritten.
      include_all: whether to also list the photos that would have empty cells: those that lack
        a value that at least 90% have, and those that are not in the existing metadata file.

    Returns:
      The path of the table.

    Example:
      >>> write_metadata("photos")  # doctest: +SKIP
      PosixPath('photos/metadata.csv')
    """
    directory = parse_local_path(directory, "directory").expanduser()
    out = directory / "metadata.csv" if out is None else parse_local_path(out, "out").expanduser()
    _validate_paths(directory, out)
    table = read_metadata(directory) if find_tables(directory) else None
    rows = _list_photos(directory, table, include_all)
    names = {
        path: Path(os.path.relpath(directory.resolve() / path, out.parent.resolve())).as_posix()
        for path in rows.index
    }
    settings = _read_settings(directory, names)
    if settings.empty:
        raise UsageError(f"{directory} contains no readable images.")
    if table is None and (labels := _infer_labels(settings.index)):
        rows = pd.DataFrame({_LABEL: labels}, settings.index)
        _log.info("The column %s has the name of each photo's directory.", _LABEL)

    rows, settings = _fill_existing_columns(rows[rows.index.isin(settings.index)], settings)
    settings = settings.loc[:, (settings != "").any()]
    if "camera" in settings:
        settings["camera"] = settings["camera"].replace("", "unknown")
    if not include_all:
        settings = _omit_incomplete_photos(settings)
    rows = rows[rows.index.isin(settings.index)]
    settings = settings.loc[rows.index]
    file_names = pd.Series([format_path(names[path]) for path in rows.index], rows.index)
    cells = pd.concat([file_names.rename(FILE_NAME), rows, settings], axis=1)

    has_decimal_comma = table is not None and table.allows_decimal_comma.any()
    text = cells.to_csv(index=False, sep=";" if has_decimal_comma else ",", lineterminator="\n")
    out.parent.mkdir(parents=True, exist_ok=True)
    # Excel reads other characters than ASCII as UTF-8 only after a byte order mark.
    with out.open("x", encoding="utf-8" if text.isascii() else "utf-8-sig") as file:
        file.write(text)
    _log_training_command(out, rows, settings)
    return out


def _validate_paths(directory: Path, out: Path) -> None:
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory.")
    if out.suffix.lower() != ".csv":
        raise UsageError(f"--out must end in .csv, got {out}.")
    if out.exists(follow_symlinks=False):
        raise UsageError(
            f"{out} exists, so is not replaced. Choose another --out. The new table includes the "
            f"columns of any metadata file in {directory}."
        )


def _list_photos(directory: Path, table: MetadataTable | None, include_all: bool) -> pd.DataFrame:
    """Returns the other columns of `table`, indexed by path relative to `directory`.

    The cells of a photo that `table` does not list are NaN.
    """
    found = pd.Index(list(find_images([directory])))
    if table is None:
        return pd.DataFrame(index=found)
    if not (len(table) or include_all):
        raise UsageError(f"{table.path} has no rows below its header. To add all, pass --all.")
    _log.info("Copying the columns of %s.", table.path)
    paths = [Path(os.path.relpath(path, directory)).as_posix() for path in table.get_paths()]
    is_copied = [
        normalize_header(header) != normalize_header(FILE_NAME) and (header or column.any())
        for header, column in (table.cells != "").items()
    ]
    rows = table.cells.loc[:, list(map(bool, is_copied))].set_axis(paths)
    unlisted = found.difference(paths)
    if include_all:
        return pd.concat([rows, pd.DataFrame(index=unlisted, columns=rows.columns, dtype=str)])
    _log_omitted(unlisted, f"that are not in {table.path}, unless you pass --all")
    return rows


def _read_settings(directory: Path, names: Mapping[str, str]) -> pd.DataFrame:
    """Returns the EXIF cells of the usable photos. `names` has their `file_name` cells by path."""
    records = {}
    for path, name in names.items():
        if _UNREPRESENTABLE_NAME.search(name):
            _log.warning("Omitted %r: a table cannot hold this file name. Rename the file.", path)
            continue
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of each damaged tag.
            try:
                decode_image(directory / path, min_size=1)  # Training refuses a truncated file.
            except UsageError as error:
                _log.warning("Omitted a file. %s", error)
                continue
            records[path] = list(map(_format_setting, read_capture_settings(directory / path)))
    return pd.DataFrame(list(records.values()), list(records), CaptureSettings._fields, str)


def _format_setting(value: float | str | None) -> str:
    """Formats a cell. A spreadsheet could read 1/60 as a date, and 1.125 as 1,125."""
    if isinstance(value, float):
        return format_cell(round(value, 2)) if value >= 1 else format_cell(value, digits=6)
    return format_cell(value or "")


def _infer_labels(paths: Iterable[str]) -> list[str]:
    """Returns the name of each photo's directory, or [] if those cannot be classes."""
    labels = [Path(path).parent.name for path in paths]
    are_splits = infer_splits([f"{label}/" for label in labels]) is not None
    are_classes = all(labels) and len(set(labels)) > 1 and not are_splits
    return list(map(format_cell, labels)) if are_classes else []


def _fill_existing_columns(
    rows: pd.DataFrame, settings: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Removes from `settings` each column that `rows` has, and uses it for that column's NaNs."""
    rows, columns = rows.copy(), {normalize_header(column): column for column in settings}
    existing = []
    for index, header in enumerate(rows.columns):
        if column := columns.get(normalize_header(header)):
            cells = rows.iloc[:, index]
            rows.isetitem(index, cells.mask(cells.isna(), settings[column][rows.index].to_numpy()))
            existing.append(column)
            _log.info("Kept the existing column %s in place of the EXIF values.", header)
    return rows, settings.drop(columns=existing)


def _omit_incomplete_photos(settings: pd.DataFrame) -> pd.DataFrame:
    """Omits the photos that lack a value that nearly all have: training refuses an empty cell."""
    is_missing = settings == ""
    is_missing = is_missing.loc[:, is_missing.any() & (is_missing.mean() <= _MAX_OMITTED_FRACTION)]
    is_omitted = is_missing.any(axis=1)
    columns = ", ".join(is_missing.columns)
    _log_omitted(settings.index[is_omitted], f"that lack one of {columns}, unless you pass --all")
    return settings[~is_omitted]


def _log_omitted(paths: pd.Index, reason: str) -> None:
    if len(paths):
        names = [*paths[:_MAX_LISTED_NAMES], *["..."] * (len(paths) > _MAX_LISTED_NAMES)]
        _log.warning("Omitted the photos %s (%d): %s", reason, len(paths), ", ".join(names))


def _log_training_command(out: Path, rows: pd.DataFrame, settings: pd.DataFrame) -> None:
    """Logs the columns that cannot be side columns, and a command that uses the others."""
    side = []
    for column, kind in _SIDE_KINDS.items():
        if column not in settings:
            continue
        if missing_count := (settings[column] == "").sum():
            _log.warning(
                "%s is empty in %d of %d rows. To use it, fill in or delete those rows.",
                *(column, missing_count, len(rows)),
            )
        elif settings[column].nunique() > 1:
            side.append(f"{column}:{kind}")
    if not side:
        _log.warning("%d rows. No added EXIF column is complete and varies.", len(rows))
        return
    has_label = _LABEL in map(normalize_header, rows.columns)
    _log.info(
        "%d rows. %s\n  acnn compare --config=folder:classify --config.data.source=%s "
        "--config.data.side=%s --workdir=runs/photos",
        len(rows),
        "To train on them:" if has_label else f"Add a column {_LABEL}, and then run:",
        shlex.quote(str(out)),
        ",".join(side),
    )
