"""Measures how often the input checks refuse valid and invalid digits, by noise level.

python -m acnn_jax.experiments.digits.measure_domain test MNIST_DIRECTORY
"""

import argparse
import functools
import io
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.images import to_uint8

from .config import get_config
from .data import load_data
from .domain import compute_statistics

type Pixels = NDArray[np.uint8]

_TRANSFORMED_COUNT = 500


def _compress_jpeg(image: Pixels, quality: int) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def _resize_twice(image: Pixels, resampling: Image.Resampling) -> Pixels:
    enlarged = Image.fromarray(image).resize((56, 56), resampling)
    return np.asarray(enlarged.resize((28, 28), resampling))


_TRANSFORMS: dict[str, Callable[[Pixels], Pixels]] = {
    "inverted": np.invert,
    "JPEG 100": functools.partial(_compress_jpeg, quality=100),
    "JPEG 95": functools.partial(_compress_jpeg, quality=95),
    "JPEG 75": functools.partial(_compress_jpeg, quality=75),
    "bilinear": functools.partial(_resize_twice, resampling=Image.Resampling.BILINEAR),
    "Lanczos": functools.partial(_resize_twice, resampling=Image.Resampling.LANCZOS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=["validation", "test"])
    parser.add_argument("source", help="as config.data.source")
    arguments = parser.parse_args()
    config = get_config().data
    data = load_data(config, arguments.source)
    split, limits = getattr(data, arguments.split), data.facts["limits"]

    def format_refusals(images: Pixels) -> str:
        exceeded = [values > limits[name] for name, values in compute_statistics(images).items()]
        return f"{np.any(exceeded, 0).sum()} of {len(images)}"

    print("Refused, with the limits", limits)
    print("noise", "valid", *_TRANSFORMS, sep=" | ")
    indices = np.arange(len(split)).reshape(len(config.levels), -1)
    for level, level_indices in zip(config.levels, indices, strict=True):
        images = to_uint8(split.batch(level_indices, np.random.default_rng(0))["image"][..., 0])
        transformed = (
            np.stack([transform(image) for image in images[:_TRANSFORMED_COUNT]])
            for transform in _TRANSFORMS.values()
        )
        print(level, *map(format_refusals, [images, *transformed]), sep=" | ")


if __name__ == "__main__":
    main()
