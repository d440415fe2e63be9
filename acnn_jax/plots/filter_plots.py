"""Plots of individual filters: those of one layer with the highest variance over a sweep."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from .sweeps import (
    Sweep,
    escape_mathtext,
    find_column,
    format_side_value,
    sample_training_range,
    tile_rows,
)

_SQUARE_AXES_OPTIONS: dict[str, Any] = {"xticks": [], "yticks": [], "box_aspect": 1}
_CELL_SIZE_INCHES = 0.95


def filters(sweep: Sweep, layer: str = "", count: int = 4, steps: int = 7) -> Figure:
    """Plots the filters with the highest variance, as in the paper's Figures 1 and 6.

    >>> filters(sweep, count=3).savefig("filters.png")  # doctest: +SKIP

    Args:
      sweep: the result of `plots.sweep`.
      layer: a key of `sweep.kernels`, by default `sweep.select_layer()`.
      count: the maximum number of filters.
      steps: the maximum number of side values.

    Returns:
      A figure with one row per filter and one column per side value.
    """
    layer = sweep.select_layer(layer)
    indices, column_labels = _subsample_values(sweep, steps)
    names, images = select_most_varying_filters(sweep.kernels[layer], count)
    return _plot_image_grid(
        images[:, indices],
        row_labels=names,
        column_labels=column_labels,
        title=f"{layer}: filters by {sweep.column.name}",
        color_limits=abs(images).max((1, 2, 3)),
    )


def grid(sweep: Sweep, other: str, layer: str = "", steps: int = 5) -> Figure:
    """Plots the filter with the highest variance as a function of two side features.

    >>> grid(sweep, other="angle").savefig("grid.png")  # doctest: +SKIP

    Args:
      sweep: the result of `plots.sweep`.
      other: the name of the second side feature, which varies across its training range.
      layer: a key of `sweep.kernels`, by default `sweep.select_layer()`.
      steps: the maximum number of values of each side feature.

    Returns:
      A figure with one row per value of `other` and one column per value of the sweep.
    """
    layer = sweep.select_layer(layer)
    other_column = find_column(sweep.encoding, other, parameter_name="other")
    indices, column_labels = _subsample_values(sweep, steps)
    other_values = sample_training_range(other_column, steps)
    rows = tile_rows(sweep.encoding, sweep.rows[indices], other_column, other_values)
    (name,), (images,) = select_most_varying_filters(sweep.generate_kernels(rows)[layer], 1)
    return _plot_image_grid(
        images.reshape(len(other_values), len(indices), *images.shape[1:]),
        row_labels=[format_side_value(other_column, value) for value in other_values],
        column_labels=column_labels,
        title=f"{layer}, {name}\n{sweep.column.name} across, {other} down",
        color_limits=np.full(len(other_values), abs(images).max()),
    )


def responses(sweep: Sweep, layer: str = "", count: int = 3) -> Figure:
    """Plots filters along their longest axis, and their frequency responses (the paper's Figure 8).

    A 2-D filter is summed over its shorter axis, which gives its response to an input that is
    constant along that axis.

    >>> responses(sweep).savefig("responses.png")  # doctest: +SKIP

    Args:
      sweep: the result of `plots.sweep`.
      layer: a key of `sweep.kernels`, by default `sweep.select_layer()`.
      count: the maximum number of filters.

    Returns:
      A figure with one row per filter and one curve per side value.
    """
    layer = sweep.select_layer(layer)
    names, images = select_most_varying_filters(sweep.kernels[layer], count)
    curves = images.sum(3 if images.shape[2] > images.shape[3] else 2)
    tap_offsets = np.arange(curves.shape[-1]) - curves.shape[-1] // 2
    fft_size = max(256, 4 * len(tap_offsets))
    frequencies = np.fft.rfftfreq(fft_size)
    figure = Figure((8, 0.8 + 1.7 * len(names)), layout="constrained")
    axes_grid = figure.subplots(len(names), 2, sharex="col", squeeze=False)
    color_scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(), "viridis")
    color_scale.set_clim(sweep.values.min(), sweep.values.max())
    for (weight_axes, gain_axes), name, filter_curves in zip(axes_grid, names, curves, strict=True):
        for value, curve in zip(sweep.values, filter_curves, strict=True):
            style = {"color": color_scale.to_rgba(value), "linewidth": 0.9}
            weight_axes.plot(tap_offsets, curve, **style)
            gain_axes.plot(frequencies, abs(np.fft.rfft(curve, fft_size)), **style)
        weight_axes.set_ylabel(name)
    axes_grid[0, 0].set_title("weights")
    axes_grid[0, 1].set_title("gain")
    axes_grid[-1, 0].set_xlabel("tap")
    axes_grid[-1, 1].set_xlabel("cycles per pixel")
    figure.colorbar(color_scale, ax=axes_grid, label=escape_mathtext(sweep.column.name), aspect=35)
    figure.suptitle(escape_mathtext(layer))
    return figure


def animation(sweep: Sweep, layer: str = "", count: int = 6) -> FuncAnimation:
    """Animates the filters with the highest variance, forward and then backward over the sweep.

    >>> animation(sweep).save("filters.gif")  # doctest: +SKIP

    Args:
      sweep: the result of `plots.sweep`.
      layer: a key of `sweep.kernels`, by default `sweep.select_layer()`.
      count: the maximum number of filters.

    Returns:
      A Matplotlib animation. Export it with `.save(path)` or `.to_jshtml()`.
    """
    names, images = select_most_varying_filters(sweep.kernels[sweep.select_layer(layer)], count)
    figure = Figure((max(1.2 * len(names), 3), 1.9), layout="constrained")
    (axes_row,) = figure.subplots(1, len(names), squeeze=False, subplot_kw=_SQUARE_AXES_OPTIONS)
    artists = [
        _draw_filter(axes, frames[0], abs(frames).max())
        for axes, frames in zip(axes_row, images, strict=True)
    ]

    def draw_frame(index: int) -> list[AxesImage]:
        value_label = format_side_value(sweep.column, sweep.values[index])
        figure.suptitle(f"{escape_mathtext(sweep.column.name)} = {value_label}")
        for artist, frames in zip(artists, images, strict=True):
            artist.set_data(frames[index])
        return artists

    indices = range(len(sweep.values))
    return FuncAnimation(figure, draw_frame, [*indices, *indices[-2:0:-1]], interval=80)


def select_most_varying_filters(
    kernels: NDArray[np.float32], count: int
) -> tuple[list[str], NDArray[np.float32]]:
    """Returns the names and images [count, S, height, width] of the highest-variance filters.

    Each output channel contributes at most one filter. The image of a 3-D filter is its central
    slice. For a window of size 1, the only image is the layer's whole weight matrix.
    """
    if np.prod(kernels.shape[1:-2]) == 1:
        return ["inputs by outputs"], kernels.reshape(1, len(kernels), *kernels.shape[-2:])
    variances = kernels.var(0).reshape(-1, *kernels.shape[-2:]).sum(0)
    output_indices = np.argsort(-variances.max(0))[:count]
    input_indices = variances.argmax(0)[output_indices]
    images = np.moveaxis(kernels[..., input_indices, output_indices], -1, 0)
    if images.ndim == 5:
        axis = 2 + int(np.argmin(images.shape[2:]))
        images = images.take(images.shape[axis] // 2, axis)
    names = [
        f"in {input_index}, out {output_index}"
        for input_index, output_index in zip(input_indices, output_indices, strict=True)
    ]
    return names, images[:, :, None] if images.ndim == 3 else images


def _subsample_values(sweep: Sweep, count: int) -> tuple[NDArray[np.intp], list[str]]:
    """Returns the indices and labels of at most `count` evenly spaced entries of `sweep.values`."""
    indices = np.unique(np.linspace(0, len(sweep.values) - 1, count).round().astype(int))
    return indices, [format_side_value(sweep.column, value) for value in sweep.values[indices]]


def _plot_image_grid(
    images: NDArray[np.float32],
    row_labels: list[str],
    column_labels: list[str],
    title: str,
    color_limits: NDArray[np.float32],
) -> Figure:
    """Plots `images` [rows, columns, height, width], with one of `color_limits` per row."""
    width = max(_CELL_SIZE_INCHES * len(column_labels) + 0.3, 3)
    height = _CELL_SIZE_INCHES * len(row_labels) + 0.35 + 0.2 * len(title.splitlines())
    figure = Figure((width, height), layout="compressed")
    figure.suptitle(escape_mathtext(title), fontsize="medium")
    axes_grid = figure.subplots(
        len(row_labels), len(column_labels), squeeze=False, subplot_kw=_SQUARE_AXES_OPTIONS
    )
    for row, column in np.ndindex(axes_grid.shape):
        _draw_filter(axes_grid[row, column], images[row, column], float(color_limits[row]))
    for axes, label in zip(axes_grid[:, 0], row_labels, strict=True):
        axes.set_ylabel(label, fontsize="small")
    for axes, label in zip(axes_grid[0], column_labels, strict=True):
        axes.set_title(label, fontsize="small")
    return figure


def _draw_filter(axes: Axes, image: NDArray[np.float32], color_limit: float) -> AxesImage:
    """Draws `image` with positive weights in red and negative weights in blue."""
    color_limit = color_limit or 1
    return axes.imshow(image, "RdBu_r", vmin=-color_limit, vmax=color_limit, aspect="auto")
