"""Ground-truth images in three splits, from Flickr8k, any directory, TFDS or scikit-image."""

import functools
import importlib.resources
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from acnn_jax.data import tfds
from acnn_jax.data.assignment import (
    SPLIT_NAMES,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    add_content_to_fingerprint,
    assign_published_splits,
    assign_splits,
    get_split_history,
)
from acnn_jax.data.cache import CACHE_BYTES, cache_images
from acnn_jax.data.identities import Identities, compute_identity, read_identities, stack_identities
from acnn_jax.data.images import find_images, read_image, read_image_size
from acnn_jax.data.lists import read_lines
from acnn_jax.data.sources import SplitAssignment, compute_fingerprint
from acnn_jax.data.splits import draw_splits
from acnn_jax.errors import UsageError

type ImageReader = Callable[[], NDArray[np.uint8]]
"""Returns one image [H, W, 3] on demand."""

_HOLDOUT_FRACTION = 0.1  # For validation, and again for testing, in data without splits.
_BYTES_PER_PIXEL = 3
_MIN_CACHED_SIZE = 512
_FLICKR_SPLIT_FILES = [f"Flickr_8k.{split}Images.txt" for split in ("train", "dev", "test")]
_SKIMAGE_SPLITS = (
    "motorcycle_left.png rocket.jpg ihc.png camera.png coins.png brick.png grass.png gravel.png",
    "coffee.png",
    "astronaut.png chelsea.png",
)
_log = logging.getLogger(__name__)


class ImageSplits(NamedTuple):
    name: str
    fingerprint: str
    splits: Sequence[Sequence[ImageReader]]  # Training, validation and test.
    assignment: SplitAssignment | None = None


def open_image_splits(source: str, min_size: int) -> ImageSplits:
    """Returns the images of `source` that are at least `min_size` pixels high and wide."""
    if not source:
        images = _open_skimage_samples(min_size)
    elif source.startswith(tfds.PREFIX):
        images = _open_tfds(source, min_size)
    else:
        images = _open_directory(Path(source).expanduser(), min_size)
    if not (images.splits[TEST] if get_split_history().is_evaluation else all(images.splits)):
        counts = ", ".join(str(len(split)) for split in images.splits)
        raise UsageError(
            f"{images.name} must have an image of at least {min_size}x{min_size} pixels in each of "
            f"its training, validation and test splits, got {counts}. To train on smaller images, "
            "reduce config.data.crop and config.data.test_crop. Duplicates and near-duplicates, "
            "such as the frames of one video, are in the same split, and an image that the model "
            "has trained on is never a test image."
        )
    return images


def crop_center(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Returns the center of `image`, at most `size` high and wide. Offsets are rounded down."""
    top, left = (max(length - size, 0) // 2 for length in image.shape[:2])
    return image[top : top + size, left : left + size]


def _open_skimage_samples(min_size: int) -> ImageSplits:
    """Reads scikit-image's bundled images. They are few, so the held-out ones are tiled."""
    directory = Path(str(importlib.resources.files("skimage") / "data"))
    train, *held_out = (
        [read_image(directory / name, "RGB") for name in names.split()] for names in _SKIMAGE_SPLITS
    )
    splits = [[image for image in train if min(image.shape[:2]) >= min_size]] + [
        [tile for image in split for tile in _split_into_tiles(image, min_size)]
        for split in held_out
    ]
    readers = [[functools.partial(np.asarray, image) for image in split] for split in splits]
    fingerprint = compute_fingerprint(np.array(_SKIMAGE_SPLITS))
    return ImageSplits("scikit-image's photos", fingerprint, readers)


def _split_into_tiles(image: NDArray[np.uint8], size: int) -> list[NDArray[np.uint8]]:
    tops, lefts = (range(0, length - size + 1, size) for length in image.shape[:2])
    corners = itertools.product(tops, lefts)
    return [image[top : top + size, left : left + size] for top, left in corners]


def _open_directory(directory: Path, min_size: int) -> ImageSplits:
    if directory.is_file():
        raise UsageError(f"The data source must be a directory, got the file {directory}.")
    paths = list(find_images([directory]).values())
    sizes = {path: read_image_size(path) for path in paths}
    usable = {path for path in sizes if min(sizes[path]) >= min_size}
    _warn_about_small_images(len(sizes) - len(usable), min_size)
    official_splits = _read_flickr_splits(directory, paths)
    listed_paths = list(itertools.chain(*official_splits)) if official_splits else paths
    samples = [path for path in listed_paths if path in usable]
    identities = read_identities(functools.partial(read_image, mode="RGB"), samples)
    official_sizes = [sum(path in usable for path in split) for split in official_splits or ()]
    splits, assignment = _split_images(samples, identities, official_sizes)

    # Decoding a full-resolution image takes longer than a training step, so cache the largest
    # center crops that fit in memory.
    pixels_per_image = CACHE_BYTES // _BYTES_PER_PIXEL // len(sizes)
    crop_size = max(min_size, _MIN_CACHED_SIZE, math.isqrt(pixels_per_image))
    max_pixels = max(min(h, crop_size) * min(w, crop_size) for h, w in sizes.values())

    def read_center_crop(path: Path) -> NDArray[np.uint8]:
        return crop_center(read_image(path, "RGB"), crop_size).copy()

    read_cached = cache_images(read_center_crop, _BYTES_PER_PIXEL * max_pixels, CACHE_BYTES)
    identifiers = [
        [f"{path.name} {path.stat().st_size}" for path in split]
        for split in official_splits or splits
    ]
    readers = [[functools.partial(read_cached, path) for path in split] for split in splits]
    fingerprint = compute_fingerprint(*map(np.array, identifiers))
    fingerprint = add_content_to_fingerprint(fingerprint, identities)
    return ImageSplits(directory.resolve().name, fingerprint, readers, assignment)


def _read_flickr_splits(directory: Path, paths: Sequence[Path]) -> list[list[Path]] | None:
    """Returns Flickr8k's official splits, or None if `directory` lacks its split files."""
    train_file = next(directory.rglob(_FLICKR_SPLIT_FILES[0]), None)
    if train_file is None:
        return None
    paths_by_name, splits = {path.name: path for path in paths}, []
    for file in map(train_file.with_name, _FLICKR_SPLIT_FILES):
        try:
            splits.append([paths_by_name[name] for name in read_lines(file)])
        except KeyError as error:
            message = f"{file} lists {error}, which is not an image in {directory}."
            raise UsageError(message) from None
    return splits


def _open_tfds(source: str, min_size: int) -> ImageSplits:
    """Uses the dataset's splits if it has all of `SPLIT_NAMES`, and seeded splits otherwise."""
    usable: dict[str, list[tuple[ImageReader, bytes]]] = {}
    all_shapes = []
    for name, records in tfds.open_prepared_splits(source.removeprefix(tfds.PREFIX)).items():
        usable[name] = []
        for index in range(len(records)):
            read = functools.partial(tfds.read_rgb, source, records, index)
            pixels = read()
            all_shapes.append(pixels.shape[:2])
            if min(pixels.shape[:2]) >= min_size:
                usable[name].append((read, compute_identity(pixels)))
    _warn_about_small_images(len(all_shapes) - sum(map(len, usable.values())), min_size)
    is_official = usable.keys() >= set(SPLIT_NAMES)
    samples = [
        pair for name in (SPLIT_NAMES if is_official else sorted(usable)) for pair in usable[name]
    ]
    identities = stack_identities(identity for _, identity in samples)
    official_sizes = [len(usable[name]) for name in SPLIT_NAMES] if is_official else []
    splits, assignment = _split_images([read for read, _ in samples], identities, official_sizes)
    fingerprint = compute_fingerprint(np.array(source), np.array(all_shapes))
    fingerprint = add_content_to_fingerprint(fingerprint, identities)
    return ImageSplits(source, fingerprint, splits, assignment)


def _split_images[Item](
    items: Sequence[Item], identities: Identities, official_sizes: Sequence[int]
) -> tuple[list[list[Item]], SplitAssignment]:
    """Splits `items` into consecutive `official_sizes` or, if that is empty, at random."""
    order = np.arange(len(items))
    if official_sizes:
        assignment = assign_published_splits(identities, np.repeat(SPLITS, official_sizes))
    else:
        assignment = assign_splits(
            identities, _draw_group_splits, advice="Use images of more scenes."
        )
        # An image's index in its split seeds its noise, so keep the order of the draw.
        order = np.random.default_rng(0).permutation(order)
    splits = [[items[i] for i in order[assignment.splits[order] == split]] for split in SPLITS]
    return splits, assignment


def _draw_group_splits(leaders: NDArray[np.intp]) -> NDArray[np.intp]:
    groups, splits = np.unique(leaders).tolist(), np.full(len(leaders), TRAIN, np.intp)
    count = max(1, round(_HOLDOUT_FRACTION * len(groups)))
    test, validation, _ = draw_splits(groups, [count, count], np.random.default_rng(0))
    splits[test], splits[validation] = TEST, VALIDATION
    return splits[leaders]


def _warn_about_small_images(count: int, min_size: int) -> None:
    if count:
        _log.warning("Skipped %d images that are smaller than %dx%d.", count, min_size, min_size)
