"""The tables that `acnn reproduce` makes for deblurring."""

from ..studies.table import Row, Table
from .frontier import GAIN, MACS, measure_frozen_costs, plot_frontier

_SEEN, _UNSEEN, _BLIND, _SSIM = "seen", "unseen", "blind", "SSIM"
_INPUT_NOTE = (
    "The blurred input has a PSNR of {input_psnr_db:.2f} dB and an SSIM of {input_ssim:.3f}."
)


def _create_paper_row(label: str, variant: str, **paper_scores: float) -> Row:
    published = {GAIN if name == "gain" else name: value for name, value in paper_scores.items()}
    return Row(label, f"deconvolution:{variant}", 1, published)


def _create_width_rows(label: str, form: str, seed_count: int) -> list[Row]:
    """`seed_count` is for the smallest width. The others have one seed."""
    return [
        Row(f"{label}, width 16", f"deconvolution:{form}", seed_count),
        *(Row(f"{label}, width {width}", f"deconvolution:{form}_{width}", 1) for width in (32, 48)),
    ]


TABLES = {
    "frontier": Table(
        "Motion blur: quality against inference cost",
        {
            GAIN: "psnr_gain_db",
            "at 11 px, 30°": "by_side/length/11/psnr_gain_db",
            _SSIM: "ssim",
            MACS: "kilomacs_per_pixel",
            "ms/megapixel": "milliseconds_per_megapixel",
        },
        [
            *_create_width_rows("ACNN", "compact", 3),
            *_create_width_rows("FiLM", "compact_film", 3),
            *_create_width_rows("CNN-X", "compact_cnnx", 1),
            Row("CNN, width 16", "deconvolution:compact_cnn", 1),
            Row("ACNN, shuffled side, width 16", "deconvolution:compact_shuffled", 1),
            Row("CNN for 11 px, 30°, width 16", "deconvolution:compact_specialist", 1),
            Row("Wiener", "deconvolution:frontier_wiener", 1),
            Row("colour Wiener", "deconvolution:frontier_colour_wiener", 1),
            Row("Wiener + CNN", "deconvolution:frontier_wiener_cnn", 1),
        ],
        _INPUT_NOTE,
        {_SSIM: 3, MACS: 1, "ms/megapixel": 0},
        plot=plot_frontier,
        measure_costs=measure_frozen_costs,
        side_names=["length"],
    ),
    "frontier-disk": Table(
        "Disk blur: compact networks of width 16",
        {GAIN: "psnr_gain_db", _SSIM: "ssim"},
        [
            Row("ACNN", "deconvolution:compact_disk", 1),
            Row("FiLM", "deconvolution:compact_film_disk", 1),
            Row("CNN-X", "deconvolution:compact_cnnx_disk", 1),
            Row("CNN", "deconvolution:compact_cnn_disk", 1),
            Row("ACNN, shuffled side", "deconvolution:compact_shuffled_disk", 1),
        ],
        _INPUT_NOTE,
        {_SSIM: 3},
    ),
    "table6": Table(
        "Table 6: disk blur",
        {
            GAIN: "psnr_gain_db",
            _SEEN: "seen/psnr_gain_db",
            _UNSEEN: "unseen/psnr_gain_db",
            _BLIND: "blind/psnr_gain_db",
            _SSIM: "ssim",
        },
        [
            _create_paper_row("ACNN", "acnn", gain=1.03, blind=0.85),
            _create_paper_row("CNN-X", "cnnx", gain=1.41, blind=1.03),
            _create_paper_row("CNN", "cnn", gain=0.56),
            _create_paper_row("ACNN, shuffled side", "shuffled"),
            _create_paper_row(
                "ACNN, 3 radii", "acnn_3radii", gain=0.84, seen=1.07, unseen=0.50, blind=0.67
            ),
            _create_paper_row(
                "CNN-X, 3 radii", "cnnx_3radii", gain=0.83, seen=1.46, unseen=-0.12, blind=0.49
            ),
            _create_paper_row("CNN, 3 radii", "cnn_3radii", gain=0.41, seen=0.53, unseen=0.22),
            _create_paper_row("Wiener", "wiener"),
            _create_paper_row("colour Wiener", "colour_wiener"),
            _create_paper_row("Richardson-Lucy", "richardson_lucy"),
        ],
        f"{_INPUT_NOTE} The paper's has 21.26 dB.",
        {_SSIM: 3},
    ),
    "deconvolution-best": Table(
        "Beyond the paper: Wiener filters and U-Nets in turn",
        {
            GAIN: "psnr_gain_db",
            _SEEN: "seen/psnr_gain_db",
            "Wiener, seen": "seen/wiener_gain_db",
            _UNSEEN: "unseen/psnr_gain_db",
            "Wiener, unseen": "unseen/wiener_gain_db",
            _SSIM: "ssim",
        },
        [
            Row("Wiener + ACNN", "deconvolution:best", 1),
            Row("Wiener + CNN", "deconvolution:best_static", 1),
        ],
        _INPUT_NOTE,
        {_SSIM: 3},
    ),
    "demo": Table(
        "Motion blur on held-out photos, at equal inference cost",
        {GAIN: "psnr_gain_db", _SSIM: "ssim"},
        [
            Row("CNN", "deconvolution:compact_cnn_demo", 1),
            Row("FiLM", "deconvolution:compact_film_demo", 1),
            Row("ACNN", "deconvolution:compact_demo", 1),
        ],
        _INPUT_NOTE,
        {_SSIM: 3},
        side_names=["length"],
    ),
    "motion": Table(
        "Beyond the paper: motion blur of any length and angle",
        {GAIN: "psnr_gain_db", "Wiener's gain dB": "wiener_gain_db", _SSIM: "ssim"},
        [Row("Wiener + ACNN", "deconvolution:motion", 1)],
        _INPUT_NOTE,
        {_SSIM: 3},
    ),
}
