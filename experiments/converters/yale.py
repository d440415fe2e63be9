"""Cropped Extended Yale B (Georghiades et al., 2001; Lee et al., 2005): faces under 64 lights.

The source directory is `CroppedYale`. The columns are `person`, the light's `azimuth` and
`elevation` in degrees, `light`, which names that pair, and `split`. A random quarter of the lights
is for testing, and an eighth for validation. Ambient images and `.bad` files are left out.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from .image_dataset import Record, find_files

_FILE_PATTERN = "yaleB*/yaleB*_P00A[+-][0-9][0-9][0-9]E[+-][0-9][0-9].pgm"
_SPLIT_CYCLE = ("train", "test", "validation", "train", "train", "test", "train", "train")


def read_yale(source_directory: Path, seed: int) -> Iterator[Record]:
    """Yields every lit image. `seed` assigns the lights to the splits."""
    lights = {
        path: path.stem.partition("_P00")[2] for path in find_files(source_directory, _FILE_PATTERN)
    }
    shuffled_lights = np.random.default_rng(seed).permutation(sorted(set(lights.values())))
    splits = dict(zip(shuffled_lights, np.resize(_SPLIT_CYCLE, len(shuffled_lights)), strict=True))
    for path, light in lights.items():
        person = path.parent.name
        azimuth, elevation = map(int, light.removeprefix("A").split("E"))
        angles = {"azimuth": azimuth, "elevation": elevation}
        with Image.open(path) as image:
            yield Record(
                f"{person}/{light}.png",
                image.copy(),
                {"person": person, **angles, "light": light, "split": splits[light]},
            )
