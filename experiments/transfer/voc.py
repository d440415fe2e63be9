"""Reads VOC07, a multi-label dataset."""

import re
from pathlib import Path

import numpy as np

from acnn_jax.data.images import find_images
from acnn_jax.data.lists import read_lines
from acnn_jax.errors import UsageError

from .dataset import ClassificationDataset, Split, format_subset_name

_IMAGE_COUNTS = {"train": 2501, "val": 2510, "trainval": 5011, "test": 4952}


def read_voc(directory: Path, seed: int, train_per_class: int) -> ClassificationDataset:
    """Reads the splits trainval and test or, if there are no test images, train and val.

    The splits are fixed, so `seed` and `train_per_class` are unused.
    """
    root = find_voc_root(directory)
    if root is None:
        raise UsageError(f"{directory} is not VOC2007: it has no ImageSets/Main.")
    list_directory, image_directory = root / "ImageSets/Main", root / "JPEGImages"
    paths = find_images([image_directory])
    classes = sorted(file.name.rpartition("_")[0] for file in list_directory.glob("*_trainval.txt"))
    if not classes:
        raise UsageError(f"{list_directory} has no label lists such as cat_trainval.txt.")

    def read_split(split_name: str) -> Split:
        columns = [_read_labels(list_directory / f"{name}_{split_name}.txt") for name in classes]
        if any(column.keys() != columns[0].keys() for column in columns):
            raise UsageError(
                f"The {split_name} lists in {list_directory} must all name the same images."
            )
        file_names = [name for name in columns[0] if name in paths]
        labels = np.array([[column[name] for column in columns] for name in file_names], np.int8)
        return Split([paths[name] for name in file_names], labels.reshape(-1, len(classes)))

    has_test = (list_directory / f"{classes[0]}_test.txt").exists() and read_split("test").images
    split_names = ("trainval", "test") if has_test else ("train", "val")
    train, test = map(read_split, split_names)
    for split_name, split in zip(split_names, (train, test), strict=True):
        if not split.images:
            raise UsageError(f"{image_directory} has no images of the {split_name} split.")
    name = format_subset_name(
        f"VOC07 {' against '.join(split_names)}",
        found_count=len(train.images) + len(test.images),
        total_count=sum(_IMAGE_COUNTS[split_name] for split_name in split_names),
        unit="images",
    )
    return ClassificationDataset(name, classes, train, test, multilabel=True)


def find_voc_root(directory: Path) -> Path | None:
    candidates = directory, directory / "VOC2007", directory / "VOCdevkit/VOC2007"
    return next((root for root in candidates if (root / "ImageSets/Main").is_dir()), None)


def _read_labels(list_file: Path) -> dict[str, int]:
    """Returns one class's label for each image file name."""
    labels = {}
    for line in read_lines(list_file):
        if not (match := re.fullmatch(r"(\S+)\s+(-1|0|1)", line)):
            raise UsageError(f"{list_file} must have lines such as '000005 -1', got {line!r}.")
        labels[f"{match[1]}.jpg"] = int(match[2])
    return labels
