"""Plots of whole layers: the PCA projection of a manifold, and each layer's relative change."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .sweeps import Sweep, escape_mathtext, format_side_value, tile_rows


def projection(sweep: Sweep, layer: str = "") -> Figure:
    """Plots a layer's kernels in their first two principal components.

    >>> projection(sweep).savefig("projection.png")  # doctest: +SKIP

    Args:
      sweep: the result of `plots.sweep`.
      layer: a key of `sweep.kernels`, by default `sweep.select_layer()`.

    Returns:
      A figure with one point per side value, and a circle at each of `sweep.training_values`.
    """
    layer = sweep.select_layer(layer)
    kernels = sweep.kernels[layer].reshape(len(sweep.values), -1)
    mean_kernel = kernels.mean(0)
    _, singular_values, components = np.linalg.svd(kernels - mean_kernel, full_matrices=False)
    variance_ratios = np.pad(singular_values**2 / ((singular_values**2).sum() or 1), (0, 1))
    basis = np.pad(components, [(0, 1), (0, 0)])[:2].T
    rows = tile_rows(sweep.encoding, sweep.rows[0], sweep.column, sweep.training_values)
    training_kernels = sweep.generate_kernels(rows)[layer].reshape(len(rows), -1)
    training_points = (training_kernels - mean_kernel) @ basis
    points = (kernels - mean_kernel) @ basis

    figure = Figure((5.6, 4), layout="constrained")
    axes = figure.subplots()
    if not sweep.column.categories:
        axes.plot(*points.T, color="0.75", zorder=0)
    scatter = axes.scatter(points[:, 0], points[:, 1], s=22, c=sweep.values)
    axes.scatter(
        training_points[:, 0], training_points[:, 1], s=110, facecolors="none", edgecolors="black"
    )
    for value, point in zip(sweep.training_values, training_points, strict=True):
        axes.annotate(
            format_side_value(sweep.column, value),
            xy=point,
            xytext=(0, np.copysign(14, point[1])),  # Outward: the curve bends around the origin.
            textcoords="offset points",
            ha="center",
            va="center",
        )
    axes.set_xlabel(f"first component, {variance_ratios[0]:.1%} of the variance")
    axes.set_ylabel(f"second component, {variance_ratios[1]:.1%}")
    axes.set_title(escape_mathtext(f"{layer}: the manifold"), fontsize="medium")
    axes.set_aspect("equal", "datalim")
    axes.margins(0.16)
    figure.colorbar(scatter, label=escape_mathtext(sweep.column.name))
    return figure


def strengths(sweep: Sweep) -> Figure:
    """Plots each kernel's RMS deviation over the sweep, as a fraction of its RMS value.

    >>> strengths(sweep).savefig("strengths.png")  # doctest: +SKIP

    Args:
      sweep: the result of `plots.sweep`.

    Returns:
      A bar chart with one bar per adaptive layer.
    """
    changes = sweep.compute_relative_changes()
    figure = Figure((5.6, 1.1 + 0.3 * len(changes)), layout="constrained")
    axes = figure.subplots()
    labels = list(map(escape_mathtext, changes))
    axes.barh(labels, list(changes.values()), height=0.6, color="#4878a8")
    axes.set_xlabel(f"change with {escape_mathtext(sweep.column.name)}, relative to the kernel")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure
