"""The tables that `acnn reproduce` makes for counting."""

from ..studies.table import Row, Table

_MAE = "MAE"
_COLUMNS = {_MAE: "mae", "RMSE": "rmse"}
_BAND_COLUMNS = {"R1": "band1_mae", "R2": "band2_mae", "R3": "band3_mae", "mean": "band_mae"}
_PADDING_NOTE = "Patches read their real neighbours, unless model.padding is named here."


def _create_row(label: str, variant: str, paper_mae: float = 0, seed_count: int = 1) -> Row:
    return Row(label, f"counting:{variant}", seed_count, {_MAE: paper_mae} if paper_mae else {})


def _create_band_row(label: str, variant: str, *paper_maes: float) -> Row:
    return Row(label, f"counting:{variant}", 1, dict(zip(_BAND_COLUMNS, paper_maes, strict=False)))


TABLES = {
    "table2": Table(
        "Table 2's comparison: counting with the perspective",
        _COLUMNS,
        [
            _create_row("ACNN v3", "acnn_v3", 0.96, seed_count=2),
            _create_row("ACNN v3, shuffled side", "acnn_v3_shuffled", seed_count=2),
            _create_row("CNN", "cnn", 1.26, seed_count=2),
            _create_row("CNN-X", "cnnx", 1.20, seed_count=2),
            _create_row("ACNN v1", "acnn_v1", 1.23),
            _create_row("ACNN v2", "acnn_v2", 1.14),
            _create_row("CNN, normalized patch", "normalised", 1.26),
            _create_row("MCNN", "mcnn", 1.32),
            _create_row("LBP + ridge", "ridge"),
            _create_row("ACNN v3, 1 hidden layer", "acnn_v3_1hidden", 1.20),
        ],
        _PADDING_NOTE,
        paper_data="UCSD",
    ),
    "table3": Table(
        "Table 3's test: MAE in three bands, after training on R1 and R3",
        _BAND_COLUMNS,
        [
            _create_band_row("ACNN v3", "acnn_v3_bands", 1.15, 1.02, 0.63, 0.93),
            _create_band_row("ACNN v3, shuffled side", "acnn_v3_bands_shuffled"),
            _create_band_row("CNN", "cnn_bands", 1.83, 1.06, 0.62, 1.17),
            _create_band_row("CNN-X", "cnnx_bands", 1.33, 1.18, 0.61, 1.04),
        ],
        _PADDING_NOTE,
        paper_data="UCSD",
    ),
    "table4": Table(
        "Table 4's comparison: counting on cameras that were not in training",
        _COLUMNS,
        [
            _create_row("ACNN, AHP", "acnn_ahp", 8.00),
            _create_row("ACNN, AH", "acnn_ah", 8.35),
            _create_row("ACNN, AHP, shuffled side", "acnn_ahp_shuffled"),
            _create_row("CNN", "cnn_65", 8.72),
            _create_row("CNN-X, AHP", "cnnx_ahp", 8.45),
            _create_row("MCNN", "mcnn", 8.80),
            _create_row("LBP + ridge", "ridge", 23.97),
        ],
        _PADDING_NOTE,
        paper_data="CityUHK-X",
    ),
    "counting-best": Table(
        "Beyond the paper: a fully convolutional network with a side map",
        _COLUMNS,
        [_create_row("ResNet + ACNN", "best"), _create_row("ResNet + CNN", "best_static")],
    ),
}
