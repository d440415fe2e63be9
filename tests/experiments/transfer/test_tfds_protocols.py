"""The evaluation protocols on TFDS datasets, whose records are mocked."""

import numpy as np
import pytest
from acnn_jax.experiments.transfer.dataset import PRESENT
from acnn_jax.experiments.transfer.readers import read_dataset

from acnn_jax import UsageError
from acnn_jax.data import tfds

CLASSES = ["abbey", "beach", "257.clutter"]


@pytest.fixture
def prepare_splits(monkeypatch):
    """Returns a function of each split's images per class. A pixel holds its split index."""

    def prepare(**counts):
        splits = {
            name: [
                {"image": np.full((1, 1, 3), index, np.uint8), "label": label}
                for label in range(len(CLASSES))
            ]
            * count
            for index, (name, count) in enumerate(counts.items())
        }
        monkeypatch.setattr(tfds, "read_class_names", lambda name: CLASSES)
        monkeypatch.setattr(tfds, "open_prepared_splits", lambda name: splits)

    return prepare


@pytest.mark.parametrize(
    ("source", "protocol", "expected"),
    [
        ("tfds:sun397", "sun397", [[50] * 3, [50] * 3]),
        ("tfds:sun397/tfds:4.0.0", "", [[50] * 3, [50] * 3]),
        ("tfds:objects", "caltech256", [[60] * 2, [80] * 2]),
        ("tfds:sun397", "folder", [[98] * 3, [28] * 3]),
        ("tfds:objects", "", [[98] * 3, [28] * 3]),
    ],
)
def test_images_per_class_follow_protocol(prepare_splits, source, protocol, expected):
    prepare_splits(train=98, validation=14, test=28)
    data = read_dataset(source, protocol, seed=0)
    assert [(s.labels == PRESENT).sum(0).tolist() for s in (data.train, data.test)] == expected


def test_official_sun397_partition_is_kept(prepare_splits):
    prepare_splits(train=50, test=50)
    data = read_dataset("tfds:sun397/standard-part1-120k", "sun397", seed=3)
    for split_index, split in enumerate((data.train, data.test)):
        assert [read()[0, 0, 0] for read in split.images] == [split_index] * 150


def test_voc07_protocol_raises_usage_error(prepare_splits):
    prepare_splits(train=1, test=1)
    with pytest.raises(UsageError, match="voc07 requires a VOCdevkit directory, got tfds:objects"):
        read_dataset("tfds:objects", "voc07", seed=0)
