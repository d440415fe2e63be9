"""Office-Caltech (Gong, Shi, Sha and Grauman, 2012): object photos, given a random angle.

The source directory contains `Caltech` and `amazon`, each with a subdirectory for each class. The
laptops are left out, because Caltech-256 shares them with Caltech-101. The columns are `label`,
`angle` and `split`. With --rotate, each photo is rotated counterclockwise by its angle, and has
black corners. Otherwise the angle is a useless column.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from acnn_jax.data.images import read_image

from .image_dataset import Record, find_files

_SIZE = 96
_TRAINING_COUNT, _VALIDATION_COUNT = 700, 650


def read_office_caltech(source_directory: Path, rotate: bool, seed: int) -> Iterator[Record]:
    """Yields the central square of each photo, in random order, without duplicates."""
    paths = [
        path
        for domain in ("Caltech", "amazon")
        for path in find_files(source_directory, f"{domain}/*/*.jpg")
        if "laptop" not in path.parent.name
    ]
    rng, seen_pixels = np.random.default_rng(seed), set[bytes]()
    for position, index in enumerate(rng.permutation(len(paths))):
        path, angle = paths[index], rng.uniform(0, 360)
        image = ImageOps.fit(Image.fromarray(read_image(path, "RGB")), (_SIZE, _SIZE))
        if image.tobytes() in seen_pixels:
            continue
        seen_pixels.add(image.tobytes())
        yield Record(
            path.relative_to(source_directory).with_suffix(".png").as_posix(),
            image.rotate(angle if rotate else 0, Image.Resampling.BICUBIC),
            {"label": path.parent.name, "angle": angle, "split": _get_split(position)},
        )


def _get_split(position: int) -> str:
    if position < _TRAINING_COUNT:
        return "train"
    return "validation" if position < _TRAINING_COUNT + _VALIDATION_COUNT else "test"
