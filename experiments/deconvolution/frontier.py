"""The inference cost of a deblurring model, and the plot of quality against that cost."""

import functools
import itertools
import timeit
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from acnn_jax.costs import count_macs
from acnn_jax.inference.model import TrainedModel
from acnn_jax.surgery import freeze

GAIN, MACS = "gain dB", "kMAC/pixel"

_TIMED_CALL_COUNT = 20
_MARKERS = "os^vDPX*"


def measure_frozen_costs(model: TrainedModel) -> dict[str, float]:
    """Measures the MACs and minimum latency of `model`, frozen at one blur, on one tile."""
    size = model.input_spec.tile_size or model.config.data.test_crop
    image = np.random.default_rng(0).random((1, size, size, 3), np.float32)
    side = model.side.encode([column.high for column in model.side.columns])
    frozen, variables = freeze(model.task.model, model.variables, image, side, train=False)
    apply = jax.jit(functools.partial(frozen.apply, train=False))
    variables, inputs = jax.device_put((variables, image))
    _, *seconds = timeit.repeat(  # The first call compiles.
        lambda: apply(variables, inputs).block_until_ready(), number=1, repeat=_TIMED_CALL_COUNT + 1
    )
    return {
        "kilomacs_per_pixel": count_macs(apply, variables, inputs) / size**2 / 1e3,
        "milliseconds_per_megapixel": min(seconds) / size**2 * 1e9,
    }


def plot_frontier(result: Mapping[str, Any]) -> Figure:
    """Plots PSNR gain against MACs. Rows whose labels differ only in width form one curve."""
    figure = Figure((7.6, 4.2), layout="constrained")
    axes = figure.subplots()
    rows = [row for row in result["rows"] if not row["config"].endswith("_specialist")]
    curves = itertools.groupby(rows, lambda row: row["label"].partition(", width")[0])
    for (label, curve), marker in zip(curves, itertools.cycle(_MARKERS), strict=False):
        points = [(row["ours"][MACS]["mean"], row["ours"][GAIN]["mean"]) for row in curve]
        line_style = "-" if len(points) > 1 else ""
        axes.plot(*zip(*points, strict=True), marker=marker, linestyle=line_style, label=label)
    axes.set(
        xscale="log",
        xlabel="Thousands of multiply-accumulates per pixel",
        ylabel="PSNR gain (dB)",
        title="Motion deblurring: quality against inference cost",
    )
    axes.set_xticks([2, 4, 8, 16, 32, 64], ["2", "4", "8", "16", "32", "64"])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure
