"""Measures how often the scene check refuses a camera's frames, and accepts other images.

python -m acnn_jax.experiments.counting.measure_scene test mall_dataset ucsd --photos DIRECTORY
"""

import argparse
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.images import find_images, read_image

from .config import get_config
from .readers import read_dataset
from .scene import MIN_SIMILARITY, compute_signature, compute_similarity

type Pixels = NDArray[np.uint8]


def _reduce_and_compress(pixels: Pixels) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(pixels).reduce(2).save(buffer, "JPEG", quality=30)
    return np.asarray(Image.open(buffer))


_TRANSFORMS: dict[str, Callable[[Pixels], Pixels]] = {
    "unchanged": lambda pixels: pixels,
    "exposure x0.5": lambda pixels: pixels // 2,
    "exposure x2": lambda pixels: pixels.clip(0, 127) * np.uint8(2),
    "half size, JPEG quality 30": _reduce_and_compress,
}


def _print_scores(label: str, scores: Sequence[float]) -> None:
    accepted_count = sum(score >= MIN_SIMILARITY for score in scores)
    print(
        f"{label}: {accepted_count} of {len(scores)} accepted, "
        f"similarity {min(scores):.2f} to {max(scores):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=["validation", "test"])
    parser.add_argument("sources", nargs="+", help="datasets with one camera each")
    parser.add_argument("--photos", nargs="*", default=[], type=Path, help="unrelated images")
    parser.add_argument("--step", default=1, type=int, help="the stride through frames and photos")
    arguments = parser.parse_args()
    config = get_config().data
    config.ucsd_holdout = "last" if arguments.split == "validation" else config.ucsd_holdout
    datasets = [read_dataset(source, config) for source in arguments.sources]
    signatures = {dataset.name: compute_signature(dataset.train) for dataset in datasets}

    # The aspect ratio is ignored, so the counts of accepted photos are upper bounds.
    scores: dict[str, list[float]] = {}

    def record_scores(label: str, pixels: Pixels) -> None:
        for name, signature in signatures.items():
            score = compute_similarity(signature, pixels)
            scores.setdefault(f"Camera {name}; {label}", []).append(score)

    for dataset in datasets:
        for frame in getattr(dataset, arguments.split)[:: arguments.step]:
            pixels = frame.read_pixels()
            for name, transform in _TRANSFORMS.items():
                record_scores(f"frames of {dataset.name}; {name}", transform(pixels))
    for directory in arguments.photos:
        for path in list(find_images([directory]).values())[:: arguments.step]:
            record_scores(directory.name, read_image(path, "RGB"))
    for label in sorted(scores):
        _print_scores(label, scores[label])


if __name__ == "__main__":
    main()
