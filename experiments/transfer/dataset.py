"""`ClassificationDataset`: labeled images in a train and a test split, predefined or random."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from acnn_jax.backbones.extractor import ImageSource
from acnn_jax.data.assignment import (
    TEST,
    TRAIN,
    PredefinedSplits,
    assign_published_splits,
    assign_splits,
    get_split_history,
)
from acnn_jax.data.identities import compute_identity, stack_identities
from acnn_jax.data.images import read_image
from acnn_jax.data.sources import SplitAssignment
from acnn_jax.data.splits import draw_splits
from acnn_jax.errors import UsageError

PRESENT, DIFFICULT, ABSENT = 1, 0, -1

_TEST_FRACTION = 0.2

type ImagesByClass = Mapping[str, Sequence[ImageSource]]


class Split(NamedTuple):
    """N images and their `labels` [N, classes]: PRESENT, ABSENT or, in VOC, DIFFICULT."""

    images: Sequence[ImageSource]
    labels: NDArray[np.int8]


class ClassificationDataset(NamedTuple):
    name: str
    classes: Sequence[str]
    train: Split
    test: Split
    multilabel: bool = False
    is_drawn: bool = False  # Whether the splits are random.
    is_published: bool = True  # Whether a protocol defines the splits, duplicates included.


def split_randomly(
    name: str,
    images_by_class: ImagesByClass,
    seed: int,
    train_per_class: int,
    max_test_per_class: int | None = None,
) -> ClassificationDataset:
    """Creates a dataset with a stratified random split.

    Args:
      name: the dataset's name.
      images_by_class: all the images.
      seed: the seed of the split.
      train_per_class: the number of training images in each class, or 0 for 80% of the class.
      max_test_per_class: a limit on the remaining images, which form the test split.
    """
    rng, train, test = np.random.default_rng(seed), {}, {}
    for class_name, images in sorted(images_by_class.items()):
        default_test_count = max(round(_TEST_FRACTION * len(images)), 1)
        train_count = train_per_class or max(len(images) - default_test_count, 1)
        if len(images) <= train_count:
            raise UsageError(
                f"{name}: the class {class_name} has {len(images)} images, too few to train on "
                f"{train_count} and test on the rest. config.data.train_per_class sets that count."
            )
        train[class_name], remainder = draw_splits(images, [train_count], rng)
        test[class_name] = remainder[:max_test_per_class]
    return create_dataset(name, train, test)._replace(is_drawn=True)


def apply_split_history(
    data: ClassificationDataset,
) -> tuple[ClassificationDataset, SplitAssignment]:
    """Moves duplicates to one split, and the images that the run knows to their stored splits."""
    images = [*data.train.images, *data.test.images]
    labels = np.concatenate([data.train.labels, data.test.labels])
    splits = np.repeat([TRAIN, TEST], [len(data.train.images), len(data.test.images)])
    identities = stack_identities(
        compute_identity(image() if callable(image) else read_image(Path(image), "RGB"))
        for image in images
    )
    if data.is_published:
        assignment = assign_published_splits(identities, splits, data.is_drawn)
    elif data.is_drawn:
        assignment = assign_splits(
            identities,
            lambda leaders: _draw_group_splits(splits, leaders),
            advice="Use train/ and test/ directories.",
        )
    else:
        predefined = PredefinedSplits(splits, lambda index: str(images[index]))
        assignment = assign_splits(
            identities, lambda leaders: splits, predefined=predefined, group_near_duplicates=False
        )
    is_test = assignment.splits[: len(images)] == TEST
    train, test = (
        Split(list(itertools.compress(images, mask)), labels[mask]) for mask in (~is_test, is_test)
    )
    had_class, has_class = ((split.labels == PRESENT).any(0) for split in (data.train, train))
    lacks_class = (had_class & ~has_class).any() and not get_split_history().is_evaluation
    if lacks_class or not test.images:
        raise UsageError(
            f"{data.name} must have test images, and training images of every class, got "
            f"{len(test.images)} test images and {has_class.sum()} of {len(has_class)} classes. "
            "An image that the model has trained on is never a test image. Near-duplicates such "
            "as video frames are in the same split, unless train/ and test/ directories decide."
        )
    return data._replace(train=train, test=test), assignment


def _draw_group_splits(splits: NDArray[np.intp], leaders: NDArray[np.intp]) -> NDArray[np.intp]:
    """Moves whole groups, and keeps the test count close to that of `splits`."""
    group_splits, sizes = splits.copy(), np.bincount(leaders, minlength=len(splits))
    test_counts = np.bincount(leaders, splits == TEST, len(splits))
    deficit = 0.0
    for leader in np.flatnonzero((test_counts > 0) & (test_counts < sizes)):
        deficit += test_counts[leader]
        if 2 * deficit >= sizes[leader]:
            group_splits[leader], deficit = TEST, deficit - sizes[leader]
        else:
            group_splits[leader] = TRAIN
    return group_splits[leaders]


def create_dataset(name: str, train: ImagesByClass, test: ImagesByClass) -> ClassificationDataset:
    """Creates a single-label dataset from predefined splits."""
    classes = sorted(train)
    if len(classes) < 2:
        raise UsageError(f"{name} must have at least two classes, got {classes}.")
    if unknown := sorted(test.keys() - train.keys()):
        raise UsageError(f"{name} has no training images of the classes {unknown}.")
    return ClassificationDataset(
        name, classes, _create_split(train, classes), _create_split(test, classes)
    )


def format_subset_name(name: str, found_count: int, total_count: int, unit: str) -> str:
    """Returns `name`, with a note of the counts if the data is incomplete."""
    if found_count >= total_count:
        return name
    return f"{name} (a subset: {found_count:,} of {total_count:,} {unit})"


def _create_split(images_by_class: ImagesByClass, classes: Sequence[str]) -> Split:
    groups = [images_by_class.get(class_name, ()) for class_name in classes]
    class_indices = np.repeat(np.arange(len(classes)), [len(group) for group in groups])
    labels = np.where(class_indices[:, None] == np.arange(len(classes)), PRESENT, ABSENT)
    return Split([image for group in groups for image in group], labels.astype(np.int8))
