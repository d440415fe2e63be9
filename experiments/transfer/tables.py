"""The table that `acnn reproduce` makes for transfer learning, and its plot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..studies.table import Row, Table

_SPLITS = 5
_PAPER_DATA = ("Caltech-256", "VOC07", "SUN397")
_PAPER = {
    "fc6": (69.5, 67.4, 47.3),
    "fc7": (72.5, 70.0, 47.4),
    "fc8": (70.8, 69.1, 42.9),
    "all": (72.8, 71.0, 49.1),
}
_NAMES = {"fc6": "FC6", "fc7": "FC7", "fc8": "FC8", "all": "all three"}
_ALL = f"stumps, {_NAMES['all']}"


def _plot_selected_features(result: Mapping[str, Any]) -> Figure:
    """Plots a bar for the mean over seeds, and a point for each seed."""
    scores = [
        run["scores"] for row in result["rows"] if row["label"] == _ALL for run in row["runs"]
    ]
    keys = [key for key in scores[0] if key.startswith("selected_")]
    counts = np.array([[score[key] for key in keys] for score in scores])
    names = [key.removeprefix("selected_").upper() for key in keys]
    figure = Figure(figsize=(6, 1.2 + 0.4 * len(keys)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, counts.mean(0), color="#7aa6c9")
    axes.scatter(counts.ravel(), np.tile(np.arange(len(keys)), len(counts)), 10, "#1c3144")
    axes.set(xlabel="features that the stumps select from all layers together")
    axes.set_title(scores[0]["data"], fontsize="medium")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _create_stumps_row(layer: str) -> Row:
    paper = dict(zip(_PAPER_DATA, _PAPER[layer], strict=True))
    return Row(f"stumps, {_NAMES[layer]}", f"transfer:stumps_{layer}", _SPLITS, paper)


# All layers come first: one pass of the network then fills the cache for every row.
_ORDER = ("all", "fc6", "fc7", "fc8")
TABLES = {
    "transfer": Table(
        "Alikhanov et al., Table 1: one layer against several",
        {"accuracy %": "accuracy", "mAP %": "map", "selected": "selected"}
        | dict.fromkeys(_PAPER_DATA, ""),
        [
            *map(_create_stumps_row, _ORDER),
            *(Row(f"SVM, {_NAMES[layer]}", f"transfer:svm_{layer}", _SPLITS) for layer in _ORDER),
        ],
        "The paper's figures are for AlexNet on the whole data sets.",
        {"selected": 0},
        plot=_plot_selected_features,
    ),
}
