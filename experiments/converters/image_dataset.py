"""Writes the layout that the `folder` experiment reads: PNG files and a metadata.csv."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd
from PIL import Image

from acnn_jax.data.metadata import FILE_NAME
from acnn_jax.errors import UsageError
from acnn_jax.files import write_atomically


@dataclasses.dataclass(frozen=True)
class Record:
    """An image, its path relative to the output directory, and its other metadata columns."""

    file_name: str
    image: Image.Image
    columns: Mapping[str, str | float]


def find_files(source_directory: Path, pattern: str) -> list[Path]:
    """Returns the sorted files that match the glob `pattern`. There must be at least one."""
    if not (paths := sorted(source_directory.glob(pattern))):
        raise UsageError(f"source_directory {source_directory} has no file that matches {pattern}.")
    return paths


def write_image_dataset(records: Iterable[Record], output_directory: Path) -> Path:
    """Writes each record's image, and then metadata.csv, whose path it returns."""
    metadata_file = output_directory / "metadata.csv"
    if metadata_file.exists():
        raise UsageError(f"output_directory {output_directory} already has a metadata.csv.")
    rows = []
    for record in records:
        path = output_directory / record.file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        record.image.save(path)
        rows.append({FILE_NAME: record.file_name, **record.columns})
    table = pd.DataFrame(rows).to_csv(index=False, float_format="%.3f")
    write_atomically(metadata_file, table.encode())
    return metadata_file
