"""Reads labeled images by the paper's protocols, from class directories, or from TFDS."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from acnn_jax.backbones.extractor import ImageSource
from acnn_jax.data import tfds
from acnn_jax.data.images import find_images
from acnn_jax.data.lists import read_lines
from acnn_jax.errors import UsageError

from .dataset import (
    ClassificationDataset,
    ImagesByClass,
    create_dataset,
    format_subset_name,
    split_randomly,
)
from .voc import find_voc_root, read_voc

_SUN_IMAGES_PER_CLASS, _SUN_CLASS_COUNT, _SUN_PARTITION_COUNT = 50, 397, 10
_CALTECH_TRAIN_PER_CLASS, _CALTECH_CLASS_COUNT = 60, 256


def read_dataset(
    source: str, protocol: str, seed: int, train_per_class: int = 0
) -> ClassificationDataset:
    """Lists the images and labels of a dataset.

    Args:
      source: a directory, or "tfds:NAME".
      protocol: sun397, caltech256, voc07 or folder, or "" to detect it from the directory layout
        or the TFDS name.
      seed: selects the split, unless the dataset has a fixed one.
      train_per_class: the number of training images in each class, or 0 for the protocol's.
    """
    if not source:
        raise UsageError("config.data.source is empty. Set it with --config.data.source or --data.")
    if protocol and protocol not in _READERS:
        raise UsageError(
            f"config.data.protocol must be one of {', '.join(_READERS)}, got {protocol!r}."
        )
    if source.startswith(tfds.PREFIX):
        return _read_tfds(source, protocol, seed, train_per_class)
    directory = Path(source).expanduser()
    if not directory.is_dir():
        raise UsageError(f"The data source {directory} is not a directory.")
    protocol = protocol or _detect_protocol(directory)
    data = _READERS[protocol](directory, seed, train_per_class)
    return data._replace(is_published=protocol != "folder")


def _detect_protocol(directory: Path) -> str:
    if find_voc_root(directory):
        return "voc07"
    if (directory / "ClassName.txt").exists():
        return "sun397"
    return "caltech256" if directory.resolve().name == "256_ObjectCategories" else "folder"


def _read_class_directories(
    directory: Path, seed: int, train_per_class: int
) -> ClassificationDataset:
    name, train_directory = directory.resolve().name, directory / "train"
    candidates = [directory / split for split in ("test", "val", "valid", "validation")]
    if train_directory.is_dir() and (test_directory := next(filter(Path.is_dir, candidates), None)):
        return create_dataset(
            name, _group_by_subdirectory(train_directory), _group_by_subdirectory(test_directory)
        )
    return split_randomly(name, _group_by_subdirectory(directory), seed, train_per_class)


def _read_caltech(directory: Path, seed: int, train_per_class: int) -> ClassificationDataset:
    return _split_caltech("Caltech-256", _group_by_subdirectory(directory), seed, train_per_class)


def _split_caltech(
    name: str, images_by_class: ImagesByClass, seed: int, train_per_class: int
) -> ClassificationDataset:
    objects = {
        key: images for key, images in images_by_class.items() if not key.endswith(".clutter")
    }
    name = format_subset_name(name, len(objects), _CALTECH_CLASS_COUNT, "classes")
    return split_randomly(name, objects, seed, train_per_class or _CALTECH_TRAIN_PER_CLASS)


def _read_sun(directory: Path, seed: int, train_per_class: int) -> ClassificationDataset:
    """Uses the official partition `seed + 1` if it is complete, and otherwise a random split."""
    paths = {f"/{name}": path for name, path in find_images([directory]).items()}
    images_by_class = _group_by_sun_class(sorted(paths), paths)
    name = format_subset_name("SUN397", len(images_by_class), _SUN_CLASS_COUNT, "classes")
    if seed < _SUN_PARTITION_COUNT and not train_per_class:
        partition = f"{seed % _SUN_PARTITION_COUNT + 1:02}"
        expected_count = _SUN_IMAGES_PER_CLASS * len(images_by_class)
        for parent in (directory, directory / "Partitions", directory.parent / "Partitions"):
            list_files = [parent / f"{split}_{partition}.txt" for split in ("Training", "Testing")]
            train, test = (read_lines(file) if file.exists() else [] for file in list_files)
            if all(len(paths.keys() & names) == expected_count for names in (train, test)):
                return create_dataset(
                    name, _group_by_sun_class(train, paths), _group_by_sun_class(test, paths)
                )
    return _split_sun(name, images_by_class, seed, train_per_class)


def _split_sun(
    name: str, images_by_class: ImagesByClass, seed: int, train_per_class: int
) -> ClassificationDataset:
    return split_randomly(
        name,
        images_by_class,
        seed,
        train_per_class=train_per_class or _SUN_IMAGES_PER_CLASS,
        max_test_per_class=_SUN_IMAGES_PER_CLASS,
    )


def _group_by_sun_class(names: Sequence[str], paths: Mapping[str, Path]) -> ImagesByClass:
    """Groups names of the form /INITIAL/CLASS/FILE, where CLASS may contain slashes."""
    images_by_class: dict[str, list[ImageSource]] = {}
    for name in names:
        if name in paths and (match := re.fullmatch(r"/\w/(.+)/[^/]+", name)):
            images_by_class.setdefault(match[1], []).append(paths[name])
    return images_by_class


def _read_tfds(
    source: str, protocol: str, seed: int, train_per_class: int
) -> ClassificationDataset:
    """Uses the dataset's own splits if the protocol allows them, and otherwise a random split."""
    protocol = protocol or ("sun397" if re.match(rf"{tfds.PREFIX}sun397\b", source) else "folder")
    if protocol == "voc07":
        raise UsageError(f"The protocol voc07 requires a VOCdevkit directory, got {source}.")
    splits = _group_tfds_splits(source)
    train, test = splits.get("train"), splits.get("test") or splits.get("validation")
    if train and test and not train_per_class:
        counts = {len(images) for split in (train, test) for images in split.values()}
        if protocol == "folder" or (protocol == "sun397" and counts == {_SUN_IMAGES_PER_CLASS}):
            return create_dataset(source, train, test)
    pooled: dict[str, list[ImageSource]] = {}
    for split in sorted(splits):
        for class_name, images in splits[split].items():
            pooled.setdefault(class_name, []).extend(images)
    if protocol == "folder":
        return split_randomly(source, pooled, seed, train_per_class)._replace(is_published=False)
    split_by_protocol = _split_sun if protocol == "sun397" else _split_caltech
    return split_by_protocol(source, pooled, seed, train_per_class)


def _group_tfds_splits(source: str) -> Mapping[str, ImagesByClass]:
    name = source.removeprefix(tfds.PREFIX)
    classes = tfds.read_class_names(name)
    splits: dict[str, dict[str, list[ImageSource]]] = {}
    for split, records in tfds.open_prepared_splits(name).items():
        for index in range(len(records)):
            if (label := records[index]["label"]) >= 0:  # TFDS marks withheld labels as -1.
                image = functools.partial(tfds.read_rgb, source, records, index)
                splits.setdefault(split, {}).setdefault(classes[label], []).append(image)
    return splits


def _group_by_subdirectory(directory: Path) -> ImagesByClass:
    images_by_class: dict[str, list[ImageSource]] = {}
    for name, path in find_images([directory]).items():
        class_name, separator, _ = name.partition("/")
        if not separator:
            raise UsageError(
                f"{path} is not in a class directory. {directory} must have one subdirectory for "
                "each class."
            )
        images_by_class.setdefault(class_name, []).append(path)
    return images_by_class


_READERS: dict[str, Callable[[Path, int, int], ClassificationDataset]] = {
    "sun397": _read_sun,
    "caltech256": _read_caltech,
    "voc07": read_voc,
    "folder": _read_class_directories,
}
