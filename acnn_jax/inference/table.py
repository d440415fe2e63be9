"""`predictions.csv`, which accumulates the rows of every `predict` into one output directory."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import UsageError
from ..files import write_atomically, write_json

PREDICTIONS_FILE = "predictions.csv"

_MANIFEST_FILE = ".predictions.json"
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_NUMBER_OR_SIGN = re.compile(r"[+-]((\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?)?")


class PredictionTable:
    """The table in `output_directory`, without any earlier rows of `files`.

    A manifest beside the table has its checksum, and the source of each row.

    Raises:
      UsageError: if `predict` did not write the table, or a name in `files` has another source.
    """

    def __init__(self, output_directory: Path, files: Mapping[str, Path]) -> None:
        self.path = output_directory / PREDICTIONS_FILE
        self._manifest_path = output_directory / _MANIFEST_FILE
        self._sources = {format_path(name): hash_path(path) for name, path in files.items()}
        self._rows: list[dict[str, str]] = []
        self._checksums: list[str] = []
        if not self.path.exists():
            return
        content = self.path.read_bytes()
        self._checksums = [hashlib.sha256(content).hexdigest()]
        earlier_sources = self._read_sources()
        for row in csv.DictReader(io.StringIO(content.decode(errors="surrogateescape"), "")):
            name = row["file_name"]
            if name not in self._sources:
                self._rows.append({column: cell for column, cell in row.items() if cell})
                self._sources[name] = earlier_sources[name]
            elif self._sources[name] != earlier_sources[name]:
                raise UsageError(
                    f"{self.path} has a row for another input named {name}, so is not replaced. "
                    "Choose another --out."
                )

    def append_row(self, row: Mapping[str, object]) -> None:
        self._rows.append({format_cell(column): format_cell(cell) for column, cell in row.items()})

    def write_files(self) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(["file_name", *(column for row in self._rows for column in row)])
        writer = csv.DictWriter(text, list(columns))
        writer.writeheader()
        writer.writerows(self._rows)
        content = text.getvalue().encode(errors="surrogateescape")
        # The old checksum stays valid, in case the process is killed between the two writes.
        checksums = [*self._checksums, hashlib.sha256(content).hexdigest()]
        write_json(self._manifest_path, {"checksums": checksums, "sources": self._sources})
        write_atomically(self.path, content)

    def _read_sources(self) -> dict[str, str]:
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
        except FileNotFoundError, ValueError:
            manifest = {"checksums": []}
        if self._checksums[0] not in manifest["checksums"]:
            raise UsageError(
                f"{self.path} is not from acnn or was edited, so is not replaced. "
                "Choose another --out."
            )
        return dict(manifest["sources"])


def hash_path(path: Path) -> str:
    """Identifies an input file, without disclosing its directory in the outputs."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]


def format_path(path: str) -> str:
    """Returns an equivalent relative path that a spreadsheet does not evaluate as a formula."""
    return f"./{path}" if path.lstrip().startswith(_FORMULA_PREFIXES) else path


def format_cell(value: object, digits: int = 9) -> str:
    """Formats `value`. Text that a spreadsheet would evaluate as a formula gets a leading `'`."""
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return value if _NUMBER_OR_SIGN.fullmatch(value) else f"'{value}"
    return str(value)
