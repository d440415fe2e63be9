"""The tables that `acnn reproduce` makes for digits."""

from ..studies.table import Row, Table
from .config import PAPER_VARIANTS

_ERROR, _BLIND = "error %", "blind error %"
_COLUMNS = {_ERROR: "error_percent", _BLIND: "blind/error_percent"}
_LABELS = {
    "cnn": "CNN {}",
    "cnnrate": "CNN {}, tuned first-layer rate",
    "cnnx": "CNN-X {}",
    "film": "FiLM {}",
    "acnn": "ACNN {}",
    "shuffled": "ACNN {}, shuffled side",
}
_PAPER_ERRORS = {
    "cnn_2conv": {_ERROR: 8.66},
    "cnnx_2conv": {_ERROR: 8.49, _BLIND: 8.60},
    "acnn_2conv": {_ERROR: 7.55, _BLIND: 7.64},
    "cnn_4conv": {_ERROR: 3.58},
    "cnnx_4conv": {_ERROR: 3.57, _BLIND: 3.64},
    "acnn_4conv": {_ERROR: 2.92, _BLIND: 2.97},
}


def _create_table5_rows(recipe_suffix: str) -> list[Row]:
    return [
        Row(
            label.format(f"{depth}-conv"),
            f"digits:{name}_{depth}conv{recipe_suffix}",
            seed_count,
            _PAPER_ERRORS.get(f"{name}_{depth}conv", {}),
        )
        for depth, seed_count in ((2, 3), (4, 1))
        for name, label in _LABELS.items()
        if f"{name}_{depth}conv{recipe_suffix}" in PAPER_VARIANTS
    ]


TABLES = {
    "table5": Table(
        "Table 5: digits with salt-and-pepper noise", _COLUMNS, _create_table5_rows("")
    ),
    "table5-plain": Table(
        "Table 5 with the plain recipe: He initialization and Adam",
        _COLUMNS,
        _create_table5_rows("_plain"),
    ),
    "digits-best": Table(
        "Beyond the paper: digits with saturated pixels marked",
        _COLUMNS,
        [Row("ACNN, 5-conv", "digits:best", 1), Row("CNN, 5-conv", "digits:best_static", 1)],
    ),
}
