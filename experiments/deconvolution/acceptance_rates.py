"""Measures how often blind deblurring processes an image, for each kind of blur and crop size.

    python -m acnn_jax.experiments.deconvolution.acceptance_rates --data=flickr8k

It runs the radius estimator and `has_disk_blur`, but not the restoration network.
"""

import argparse
import itertools

import numpy as np
from numpy.typing import NDArray

from acnn_jax.data.images import to_unit_range

from ..commands.runs import load_model
from .blur import BLUR_FAMILIES, PSF_RADIUS
from .degradation import NOISE_AND_JPEG_LIMITS, degrade_image
from .disk_evidence import has_disk_blur
from .image_sources import open_image_splits

_CROP_SHAPES = ((48, 48), (96, 96), (184, 184), (184, 368))
_RADII = (1, 2, 3, 5, 7, 9, 12, 15)
_SPLITS = {"validation": slice(1, 2), "test": slice(2, 3), "all": slice(3)}


def measure_acceptance_rates(
    model: str, data: str, split: str, image_count: int, max_width: int
) -> str:
    """Returns a Markdown table of the percentage of images that `model` processes."""
    trained, rng = load_model(model), np.random.default_rng(0)
    ranges = {name: trained.config.data.train[name] for name in NOISE_AND_JPEG_LIMITS}
    shapes = [shape for shape in _CROP_SHAPES if shape[1] <= max_width]
    scene_shape = tuple(size + 2 * PSF_RADIUS for size in shapes[-1])
    readers = itertools.chain(*open_image_splits(data, scene_shape[0]).splits[_SPLITS[split]])
    landscapes = (x if x.shape[0] < x.shape[1] else np.rot90(x) for x in (r() for r in readers))
    usable = (image for image in landscapes if image.shape[1] >= scene_shape[1])
    results = []
    for image in itertools.islice(usable, image_count):
        inputs = _create_inputs(to_unit_range(_crop_center(image, scene_shape)), ranges, rng)
        for shape in shapes:
            crops = np.stack([_crop_center(x, shape) for x in inputs.values()])
            estimates = map(trained.side.row_to_dict, trained.estimate_side(crops))
            results.append(list(map(has_disk_blur, crops, estimates, strict=True)))
    if not results:
        raise SystemExit(f"The {split} split has no image of at least {scene_shape} pixels.")
    accepted = np.reshape(results, (-1, len(shapes), len(inputs)))
    rows = [
        [f"Processed, % of {len(accepted)} images", *(f"{h}x{w}" for h, w in shapes)],
        ["---", *["--:"] * len(shapes)],
    ]
    for label, rates in zip(inputs, accepted.mean(0).T, strict=True):
        rows.append([label, *(f"{100 * rate:.0f}" for rate in rates)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _create_inputs(
    scene: NDArray[np.float32], ranges: dict[str, tuple[float, ...]], rng: np.random.Generator
) -> dict[str, NDArray[np.float32]]:
    """Returns `scene` and its blurred versions, with noise and JPEG settings from `ranges`."""
    sigma, length, angle = rng.uniform((1, 5, 0), (5, 25, 180))
    blurs = {f"Disk, radius {radius}": ("disk", {"radius": float(radius)}) for radius in _RADII}
    blurs["Gaussian, sigma 1 to 5"] = (
        "gaussian",
        {"sigma_along": sigma, "sigma_across": sigma, "angle": 0},
    )
    blurs["Motion, length 5 to 25"] = "motion", {"length": length, "angle": angle}
    inputs = {}
    for label, (family, parameters) in blurs.items():
        settings = {name: rng.uniform(min(x), max(x)) for name, x in ranges.items()}
        inputs[label] = degrade_image(scene, BLUR_FAMILIES[family], parameters | settings, rng)
    return inputs | {"Sharp": scene}


def _crop_center[T: np.generic](image: NDArray[T], shape: tuple[int, ...]) -> NDArray[T]:
    top, left = np.subtract(image.shape[:2], shape) // 2
    return image[top : top + shape[0], left : left + shape[1]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="deblur", help="a run with a radius estimator")
    parser.add_argument("--data", required=True, help="the image source")
    parser.add_argument("--split", choices=_SPLITS, default="test")
    parser.add_argument("--image-count", type=int, default=100)
    parser.add_argument("--max-width", type=int, default=184, help="of a crop; up to 368")
    print(measure_acceptance_rates(**vars(parser.parse_args())))
