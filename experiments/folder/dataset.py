"""Builds a `Dataset` from a metadata.csv, and validates all its rows before training."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data.assignment import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    add_content_to_fingerprint,
    find_groups,
)
from acnn_jax.data.cache import cache_by_file_status, cache_images
from acnn_jax.data.identities import Identities, compute_identity, stack_identities
from acnn_jax.data.images import read_image, read_image_size
from acnn_jax.data.metadata import FILE_NAME, read_metadata
from acnn_jax.data.sources import Batch, Dataset, DatasetInfo, compute_fingerprint, stack_samples
from acnn_jax.errors import UsageError

from .side_columns import fit_side_encoding, read_side_values
from .splits import should_group_near_duplicates, split_rows

type RowLoader = Callable[[int, np.random.Generator | None], Batch]
"""Loads the sample at a row index. The generator is None outside training."""

type ImageReader = Callable[[Path], NDArray[np.uint8 | np.uint16]]

_CACHE_BYTES = 2**29
_log = logging.getLogger(__name__)
_read_size = cache_by_file_status(read_image_size)
_read_identity = cache_by_file_status(lambda path: compute_identity(read_image(path, "RGB")))


class DatasetBuilder:
    """The parts of a dataset that do not depend on the kind of target.

    Args:
      config: a config of the `folder` experiment.
      info: that of a run's training data, whose side encoding is reused; None to fit one.
      source: a metadata.csv, or its directory.
      path_column: the column of the images whose content identifies a row.
      class_column: if not empty, the training split keeps every value of this column.

    Attributes:
      table: the parsed metadata.csv, with N rows.
      files: the path of each row's image.
      sizes: [N, 2], the height and width of each row's image.
      splits: [N], each TRAIN, VALIDATION or TEST.
      is_training: [N], the mask of the training rows.
      encoding: the side encoding.
      side: [N, side values], in their original units.
    """

    def __init__(
        self,
        config: ConfigDict,
        info: DatasetInfo | None,
        source: str,
        path_column: str = FILE_NAME,
        class_column: str = "",
    ) -> None:
        if not source:
            raise UsageError(
                "config.data.source is empty. Pass a metadata.csv with --config.data.source or "
                "--data."
            )
        self.table = table = read_metadata(source)
        if not len(table):
            raise UsageError(f"{table.path} has no rows below its header.")
        self.files = table.get_paths()
        self.sizes = np.array(table.map_rows(FILE_NAME, _read_size, self.files))
        side_values = read_side_values(table, config.data.side, info)

        categorical = [values for values in side_values.values() if values.dtype == object]
        if class_column:
            categorical.append(table.get_strings(class_column))
        if group_column := config.data.group:
            groups = table.get_strings(group_column)
        else:
            groups = np.array([str(path) for path in table.get_paths(path_column)])
        self._identities = {
            column: self._read_identities(column)
            for column in dict.fromkeys([FILE_NAME, path_column])
        }
        identities = self._identities[path_column]
        self._find_groups = functools.partial(
            find_groups, identities, groups, should_group_near_duplicates(table, config)
        )
        self._assignment = split_rows(table, identities, groups, config, categorical)
        self.splits = self._assignment.splits[: len(table)]
        self.is_training = self.splits == TRAIN
        counts = np.bincount(self.splits, minlength=len(SPLITS))
        # A trained model needs only test rows.
        if not (counts[TEST] if info else counts.all()):
            raise UsageError(
                f"{table.path} must have rows in each split, got {counts[TRAIN]} training, "
                f"{counts[VALIDATION]} validation and {counts[TEST]} test rows. The training split "
                "keeps every class and category, and every image that the model has trained on. "
                f"Rows with the same {group_column or path_column} are in the same split, and so "
                "are near-duplicates such as video frames, unless config.data.group or a split "
                "column says which rows are independent."
            )

        if info:
            self.encoding = info.side
        else:
            train_values = {name: values[self.is_training] for name, values in side_values.items()}
            self.encoding = fit_side_encoding(train_values, config.data.side)
        _log.info("%s: %d training, %d validation and %d test rows.", table.path, *counts)
        parsed_columns = [
            table.map_rows(column.name, column.parse, side_values[column.name])
            for column in self.encoding.columns
        ]
        self.side = np.array(parsed_columns, np.float64).reshape(-1, len(table)).T

    def create_dataset[Facts: Mapping[str, Any]](
        self, load_row: RowLoader, targets: NDArray[Any], facts: Facts
    ) -> Dataset[Facts]:
        """Creates the dataset. `targets` is used only for its fingerprint."""
        file_sizes = np.array([file.stat().st_size for file in self.files])
        train, validation, test = (
            _RowSource(
                np.flatnonzero(self.splits == split),
                self.side,
                self._find_groups,
                load_row,
                split == TRAIN,
            )
            for split in SPLITS
        )
        if (bit_depth := facts.get("bit_depth", 16)) < 16:  # It determines the scale of the inputs.
            file_sizes = np.append(file_sizes, bit_depth)
        fingerprint = compute_fingerprint(file_sizes, self.sizes, self.side, self.splits, targets)
        fingerprint = add_content_to_fingerprint(fingerprint, *self._identities.values())
        name = self.table.directory.resolve().name
        return Dataset(
            name, fingerprint, self.encoding, train, validation, test, facts, self._assignment
        )

    def _read_identities(self, column: str) -> Identities:
        paths = self.table.get_paths(column)
        return stack_identities(self.table.map_rows(column, _read_identity, paths))


def cache_rgb_images(read: ImageReader, max_pixel_count: int) -> ImageReader:
    """Caches the most recently read images, up to `_CACHE_BYTES` in total."""
    return cache_images(read, max_image_bytes=3 * max_pixel_count, cache_bytes=_CACHE_BYTES)


@dataclasses.dataclass(frozen=True)
class _RowSource:
    row_indices: NDArray[np.intp]
    side: NDArray[np.float64]
    find_groups: Callable[[], NDArray[np.intp]]
    load_row: RowLoader
    is_training: bool

    def __len__(self) -> int:
        return len(self.row_indices)

    def get_side_values(self) -> NDArray[np.float64]:
        return self.side[self.row_indices]

    def get_groups(self) -> NDArray[np.intp]:
        return self.find_groups()[self.row_indices]

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        rows = self.row_indices[indices]
        samples = [self.load_row(row, rng if self.is_training else None) for row in rows.tolist()]
        return stack_samples(samples) | {"side": self.side[rows]}
