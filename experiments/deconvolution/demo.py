"""`acnn demo`: trains three compact networks on scikit-image's images, and plots the results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure, FigureBase
from numpy.typing import NDArray

from acnn_jax import plots
from acnn_jax.inference.model import TrainedModel
from acnn_jax.paths import parse_local_path

from ..commands.runs import load_model
from ..common.image_metrics import compute_psnr
from ..studies.reproduction import get_run_directory, reproduce
from ..studies.results import to_markdown
from .blur import BLUR_FAMILIES, PSF_RADIUS
from .tables import TABLES

_EXAMPLES = ((2, 1), (1, 10))  # Pairs of a test blur's index and a test image's index.
_ANGLES = tuple(range(0, 180, 20))
_LENGTH = 8.0
_RESPONSE_RADIUS = 10
_IMPULSE_AMPLITUDE = 0.02
_NO_TICKS: dict[str, Any] = {"xticks": [], "yticks": []}


def run_demo(workdir: str | Path, overrides: Mapping[str, Any] | None = None) -> str:
    """Writes the runs and two figures in `workdir`, and returns the comparison as text."""
    workdir = parse_local_path(workdir, "workdir")
    result = reproduce("demo", "", workdir, overrides=overrides)
    models = {
        row.label: load_model(get_run_directory(workdir, row, 0)) for row in TABLES["demo"].rows
    }

    overview_figure, filter_figure = (
        Figure((11, height), layout="constrained") for height in (7.7, 6.5)
    )
    top, bottom = overview_figure.subfigures(2, squeeze=False, height_ratios=(4.9, 2.8))[:, 0]
    _plot_restorations(top, models)
    responses = {"impulse\nresponse": _compute_impulse_responses(models["ACNN"])}
    first_layer = enumerate(_compute_luma_filters(models["ACNN"])[:3], 1)
    _plot_filters(bottom, responses)
    sweeps = {f"layer 1,\nfilter {number}": sweep for number, sweep in first_layer}
    _plot_filters(filter_figure, responses | sweeps)
    paths = workdir / "restored.png", workdir / "filters.png"
    for figure, path in zip((overview_figure, filter_figure), paths, strict=True):
        figure.savefig(path, dpi=110)
    return f"{to_markdown(result)}\n\nThe figures are {paths[0]} and {paths[1]}."


def _plot_restorations(figure: FigureBase, models: Mapping[str, TrainedModel]) -> None:
    acnn = models["ACNN"]
    test = acnn.load_data().test
    image_count = len(test) // len(acnn.config.data.test.length)
    grid = figure.subplots(len(_EXAMPLES), len(models) + 2, subplot_kw=_NO_TICKS)
    for row, (blur_index, image_index) in zip(grid, _EXAMPLES, strict=True):
        indices = np.array([blur_index * image_count + image_index])
        batch = test.batch(indices, np.random.default_rng(0))
        side = acnn.side.row_to_dict(batch["side"][0])
        images = {"blurred": batch["image"]}
        images |= {name: model(batch["image"], side) for name, model in models.items()}
        images_by_title = {
            f"{name}, {compute_psnr(x, batch['sharp'])[0]:.1f} dB": x for name, x in images.items()
        }
        images_by_title["original"] = batch["sharp"]
        for axes, (title, image) in zip(row, images_by_title.items(), strict=True):
            axes.imshow(image[0].clip(0, 1), interpolation="nearest")
            axes.set_title(title, fontsize=11)
        row[0].set_ylabel(f"{side['length']:g} px at {side['angle']:g}°")


def _plot_filters(figure: FigureBase, sweeps: Mapping[str, NDArray[np.float32]]) -> None:
    """Plots one row for each of `sweeps`, a filter at each of `_ANGLES`. Red is positive."""
    figure.suptitle("The ACNN's filters turn with the blur", fontsize=11)
    blur_row, *rows = figure.subplots(len(sweeps) + 1, len(_ANGLES), subplot_kw=_NO_TICKS)
    center = slice(PSF_RADIUS - _RESPONSE_RADIUS, PSF_RADIUS + _RESPONSE_RADIUS + 1)
    for axes, angle in zip(blur_row, _ANGLES, strict=True):
        psf = BLUR_FAMILIES["motion"].compute_psf({"length": _LENGTH, "angle": angle})
        axes.imshow(psf[center, center], "gray")
        axes.set_title(f"{angle}°", fontsize=10)
    blur_row[0].set_ylabel("blur")
    for row, (label, sweep) in zip(rows, sweeps.items(), strict=True):
        limit = np.quantile(abs(sweep), 0.995)
        for axes, weights in zip(row, sweep, strict=True):
            axes.imshow(weights, "RdBu_r", vmin=-limit, vmax=limit)
        row[0].set_ylabel(label)


def _compute_impulse_responses(model: TrainedModel) -> NDArray[np.float32]:
    """Returns mean impulse responses [angles, size, size], by central differences on an image."""
    batch = model.load_data().validation.batch(np.zeros(1, np.intp), np.random.default_rng(0))
    image = batch["image"]
    size = 2 * _RESPONSE_RADIUS + 1  # It is odd, so the impulses cover all four pixel phases.
    count = image.shape[1] // size
    grid = slice(_RESPONSE_RADIUS, count * size, size)
    impulses = np.zeros_like(image)
    impulses[:, grid, grid] = _IMPULSE_AMPLITUDE
    responses = []
    for angle in _ANGLES:
        pair = np.concatenate([image + impulses, image - impulses])
        brighter, darker = model(pair, {"length": _LENGTH, "angle": angle})
        delta = (brighter - darker)[: count * size, : count * size] / (2 * _IMPULSE_AMPLITUDE)
        responses.append(delta.reshape(count, size, count, size, 3).mean((0, 2, 4)))
    return np.stack(responses)


def _compute_luma_filters(model: TrainedModel) -> NDArray[np.float32]:
    """Returns layer 1's luma filters [filters, angles, 10, 10], most angle-dependent first."""
    kernels = plots.sweep(
        model.variables,
        model.side,
        "angle",
        _ANGLES,
        at={"length": _LENGTH},
        model=model.task.model,
        x=np.zeros((1, 2, 2, 3), np.float32),
    ).kernels["head/conv"]
    # The 12 inputs are 3 colors at each pixel of a 2x2 patch.
    patches = kernels.reshape(len(_ANGLES), 5, 5, 3, 2, 2, -1).sum(3)
    filters = patches.transpose(5, 0, 1, 3, 2, 4).reshape(-1, len(_ANGLES), 10, 10)
    return np.asarray(filters[np.argsort(-filters.var(1).sum((1, 2)))])
