"""Scores `motion` and a tiled Wiener filter on rendered rotation and zoom blur.

    python -m acnn_jax.experiments.deconvolution.varying_blur --data=photos --workdir=runs/varying

It writes `varying-blur.json` and `varying-blur.png`, and prints the table.
"""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from acnn_jax.data.images import to_unit_range
from acnn_jax.files import write_json
from acnn_jax.inference.model import TrainedModel
from acnn_jax.paths import parse_local_path

from ..commands.runs import load_model, train
from ..common.image_metrics import compute_psnr
from ..studies.markdown import format_table
from .blur import BLUR_FAMILIES, PSF_RADIUS
from .camera_motion import CameraMotion, compute_side_maps, render_blur
from .classical import deconvolve_wiener
from .degradation import add_noise_and_compress
from .image_sources import crop_center, open_image_splits

type Image = NDArray[np.float32]

_CORNER_BLUR_LENGTH = 15
_CROP_SIZE = 352
_DEGRADATION = {"noise": 0.01, "quality": 70, "jpeg_shift": 0}
_WIENER_STRIDE, _WIENER_TILE_SIZE = 32, 88
_WIENER, _ACNN = "colour Wiener, tile by tile", "motion, with a side map"

_apply_wiener = jax.jit(deconvolve_wiener)


def evaluate_varying_blur(data: str, workdir: str | Path, size: int = _CROP_SIZE) -> dict[str, Any]:
    """Returns the mean PSNR gains on the central `size` pixels of the test images in `data`.

    Wiener's penalties are tuned for each length on the validation images, in `workdir`.
    """
    workdir, model = parse_local_path(workdir, "workdir"), load_model("motion")
    wiener_model = train(
        "deconvolution:frontier_colour_wiener", workdir / "wiener", {"data.source": data}
    )
    dataset = open_image_splits(data, size + 2 * PSF_RADIUS)
    rate, interior = (
        _CORNER_BLUR_LENGTH * math.sqrt(2) / size,
        np.s_[PSF_RADIUS:-PSF_RADIUS, PSF_RADIUS:-PSF_RADIUS],
    )
    gains: dict[str, dict[str, float]] = {}
    examples: dict[str, dict[str, Image]] = {}
    for motion in get_args(CameraMotion.__value__):
        side, scores = compute_side_maps(motion, (size, size), rate), []
        for index, read_pixels in enumerate(dataset.splits[2]):
            scene = to_unit_range(crop_center(read_pixels(), size + 2 * PSF_RADIUS))
            blurred = add_noise_and_compress(
                render_blur(scene, motion, rate)[interior],
                _DEGRADATION,
                np.random.default_rng(index),
            )
            images = {
                "blurred": blurred,
                _WIENER: apply_wiener_by_tile(blurred, side, wiener_model),
                _ACNN: model(blurred[None], side)[0],
                "original": scene[interior],
            }
            examples.setdefault(motion, images)
            scores.append(_compute_psnrs(images))
        gains[motion] = {
            name: float(np.mean([score[name] - score["blurred"] for score in scores]))
            for name in (_WIENER, _ACNN)
        }
    result = {"data": dataset.name, "photo_count": len(scores), "size": size, "gain_db": gains}
    write_json(workdir / "varying-blur.json", result)
    _plot_examples(examples).savefig(workdir / "varying-blur.png", dpi=130)
    return result


def format_result(result: Mapping[str, Any]) -> str:
    gains = result["gain_db"]
    rows = [[name, *(f"{gains[m][name]:.2f}" for m in gains)] for name in (_ACNN, _WIENER)]
    title = f"gain dB on {result['photo_count']} test photos of {result['data']}"
    return format_table([title, *gains], rows)


def apply_wiener_by_tile(
    image: Image, side: Mapping[str, NDArray[np.float64]], model: TrainedModel
) -> Image:
    """Deconvolves overlapping tiles, each with the blur at its center, and blends them linearly."""
    lengths, tuned_weights = model.config.data.test.length, model.variables["params"]["settings"]
    offsets = np.arange(_WIENER_TILE_SIZE)
    total, weights = np.zeros_like(image), np.zeros_like(image)
    centers = [[*range(0, size - 1, _WIENER_STRIDE), size - 1] for size in image.shape[:2]]
    for center in ((row, column) for row in centers[0] for column in centers[1]):
        rows, columns = (
            offsets + np.clip(position - _WIENER_TILE_SIZE // 2, 0, size - _WIENER_TILE_SIZE)
            for position, size in zip(center, image.shape, strict=False)
        )
        blur = {name: values[center] for name, values in side.items()}
        psf = BLUR_FAMILIES["motion"].compute_psf(blur)
        penalties = np.array(
            [np.interp(blur["length"], lengths, values) for values in tuned_weights.T]
        )
        window = np.ix_(rows, columns)
        restored = np.asarray(_apply_wiener(image[window][None], psf[None], penalties[None]))[0]
        distances = abs(rows - center[0]), abs(columns - center[1])
        blend = np.outer(*((1 - distance / _WIENER_STRIDE).clip(0) for distance in distances))
        total[window] += blend[..., None] * restored
        weights[window] += blend[..., None]
    return (total / weights).clip(0, 1)


def _compute_psnrs(images: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(compute_psnr(x[None], images["original"][None])[0])
        for name, x in images.items()
    }


def _plot_examples(examples: Mapping[str, Mapping[str, Image]]) -> Figure:
    figure = Figure((12, 6.5), layout="constrained")
    grid = figure.subplots(len(examples), 4, subplot_kw={"xticks": [], "yticks": []})
    for row, (motion, images) in zip(grid, examples.items(), strict=True):
        row[0].set_ylabel(motion)
        for axes, (name, score) in zip(row, _compute_psnrs(images).items(), strict=True):
            axes.imshow(images[name])
            axes.set_title(name if name == "original" else f"{name}, {score:.1f} dB", fontsize=10)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="the image source; by default scikit-image")
    parser.add_argument("--size", type=int, default=_CROP_SIZE, help="the crop size in pixels")
    parser.add_argument("--workdir", required=True)
    print(format_result(evaluate_varying_blur(**vars(parser.parse_args()))))
