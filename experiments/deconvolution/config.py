"""Deblurring configs: `acnn train --config=deconvolution:acnn --workdir=runs/deblur`.

README.md, beside this file, lists the variants, and docs/results.md gives the method behind these
figures. They are for `--config.data.source=flickr8k`, and the cost is on one CPU core.

  Variant   Minutes   PSNR gain
  acnn      3         2.35 dB, disk blur
  compact   4         2.50 dB, motion blur
  best      48        4.40 dB, disk blur

Those of acnn and best are from commit 7f475c7.
"""

from ml_collections import ConfigDict

RADII = (3.0, 5.0, 7.0, 9.0, 11.0)
CONDITIONING = {"cnn": "none", "cnnx": "channels", "acnn": "adaptive", "shuffled": "adaptive"}
CLASSICAL = ("wiener", "colour_wiener", "richardson_lucy")

# Blurs with several side values: the family, the training ranges, and the settings to test.
type _ValuesByName = dict[str, tuple[float, ...]]
_MULTI_PARAMETER_BLURS: dict[str, tuple[str, _ValuesByName, _ValuesByName]] = {
    "radius_noise": (
        "disk",
        {"radius": (3.0, 11.0), "noise": (0.0, 0.05)},
        {"radius": (3.0, 7.0, 11.0) * 2, "noise": (0.005,) * 3 + (0.04,) * 3},
    ),
    "gaussian": (
        "gaussian",
        {"sigma_along": (0.5, 5.0), "sigma_across": (0.5, 5.0), "angle": (0.0, 180.0)},
        {
            "sigma_along": (1.5, 3.0, 3.0, 4.5),
            "sigma_across": (1.5, 1.0, 2.0, 2.0),
            "angle": (0.0, 30.0, 90.0, 135.0),
        },
    ),
    "motion": (
        "motion",
        {"length": (5.0, 25.0), "angle": (0.0, 180.0)},
        {"length": (9.0,) * 3 + (21.0,) * 3, "angle": (0.0, 45.0, 110.0) * 2},
    ),
}
# The compact network's forms: the conditioning mode, and Adam's and Muon's learning rates.
_COMPACT_FORMS = {
    "compact": ("adaptive", 0.004, 0.01),
    "compact_shuffled": ("adaptive", 0.004, 0.01),
    "compact_film": ("film", 0.012, 0.02),
    "compact_cnnx": ("channels", 0.004, 0.01),
    "compact_cnn": ("none", 0.004, 0.01),
    "compact_specialist": ("none", 0.004, 0.01),
}
# From a variant's name to its form and its suffix.
_COMPACT_VARIANTS = {
    **{form: (form, "") for form in _COMPACT_FORMS},
    **{
        f"{form}_{suffix}": (form, suffix)
        for suffix, forms in {
            "32": ("compact", "compact_film", "compact_cnnx"),
            "48": ("compact", "compact_film", "compact_cnnx"),
            "disk": ("compact", "compact_shuffled", "compact_film", "compact_cnnx", "compact_cnn"),
            "demo": ("compact", "compact_film", "compact_cnn"),
            "bundled": ("compact",),
        }.items()
        for form in forms
    },
}
_FRONTIER_BASELINES = ("frontier_wiener", "frontier_colour_wiener", "frontier_wiener_cnn")
_PROTOCOL: _ValuesByName = {"noise": (0.01,), "quality": (70,), "jpeg_shift": (0,)}
# Each length has its own angle, and together they cover both ranges evenly.
_TESTED_MOTION: _ValuesByName = {
    "length": (3.0, 5.0, 7.0, 9.0, 11.0, 13.0, 15.0),
    "angle": (56.0, 133.0, 4.0, 81.0, 30.0, 159.0, 107.0),
}
VARIANTS = [
    *(f"{name}{radii}" for radii in ("", "_3radii") for name in CONDITIONING),
    *CLASSICAL,
    *("best", "best_static", "deblur", "demo", "demo_static"),
    *_MULTI_PARAMETER_BLURS,
    *_COMPACT_VARIANTS,
    *_FRONTIER_BASELINES,
]


def get_config(variant: str = "acnn") -> ConfigDict:
    if variant not in VARIANTS:
        raise LookupError(f"unknown variant {variant!r}. Choose from {', '.join(VARIANTS)}.")
    config = ConfigDict(
        {
            "experiment": "deconvolution",
            "seed": 0,
            "steps": 800,
            "batch_size": 4,
            "micro_batch_size": 1,
            "evaluate_every": 800,
            "checkpoint_every": 200,
            "data": {
                "source": "",
                "blur": "disk",
                "side": ("radius",),
                "train": {"radius": RADII} | _PROTOCOL,
                "continuous": False,
                "crop": 184,
                "test": {"radius": RADII} | _PROTOCOL,
                "test_crop": 184,
            },
            "estimator": {"steps": 200, "batch_size": 8, "trees": 40, "leaves": 300},
        }
    )
    if variant in _COMPACT_VARIANTS:
        _configure_compact_network(config, *_COMPACT_VARIANTS[variant])
    elif variant in _FRONTIER_BASELINES:
        _configure_frontier_baseline(config, variant.removeprefix("frontier_"))
    elif variant in CLASSICAL:
        config.model = {"network": variant}
    elif variant.removesuffix("_3radii") in CONDITIONING:
        _configure_paper_network(config, variant)
    else:
        _configure_unrolled_network(config, adaptive=not variant.endswith("_static"))

    if variant.startswith("best"):
        config.data.test.radius = (3.0, 4.0, 5.0, 6.5, 7.0, 8.25, 9.0, 10.0, 11.0)
        config.model.both_ways = True
        config.estimator.trees = 0  # An estimator trained on five radii would miss the others.
    elif variant == "deblur":
        _configure_bundled_deblur(config)
    elif variant.startswith("demo"):
        _configure_unrolled_demo(config)
    elif variant in _MULTI_PARAMETER_BLURS:
        blur, ranges, settings = _MULTI_PARAMETER_BLURS[variant]
        config.data.update(blur=blur, side=tuple(ranges), continuous=True)
        config.data.train, config.data.test = _PROTOCOL | ranges, _PROTOCOL | settings
        config.model.update(stages=3, blocks=(1, 1))
        config.update(steps=1000, evaluate_every=1000)
    return config


def _configure_paper_network(config: ConfigDict, variant: str) -> None:
    name, _, three_radii = variant.partition("_")
    config.model = {
        "network": "paper",
        "conditioning": CONDITIONING[name],
        "filters": 12 if CONDITIONING[name] == "adaptive" else 38,
        "taps": 121,
        "hidden": (4, 8),
        "pseudo_inverse": True,
    }
    # At the others' learning rate, CNN-X's gates can drift, and its loss then stays high.
    config.optimizer = {"learning_rate": 3e-4 if variant == "cnnx" else 1e-3}
    if name == "shuffled":
        config.shuffle_side, config.estimator.trees = True, 0
    if three_radii:
        config.data.train.radius = (3.0, 7.0, 11.0)
        config.model.midpoint_smoothing = 4.0


def _configure_unrolled_network(config: ConfigDict, adaptive: bool) -> None:
    config.model = {
        "network": "unrolled",
        "conditioning": "adaptive" if adaptive else "none",
        "stages": 4,
        "widths": (32, 64 if adaptive else 72),  # The static baseline has as many parameters.
        "blocks": (1, 2),
        "hidden": (8, 4),
        "both_ways": False,
    }
    config.optimizer = {
        "name": "muon",
        "learning_rate": 2e-3,
        "matrix_learning_rate": 0.008,
        "weight_decay": 0.04,
        "warmup": 0.02,
    }
    config.data.crop = 88  # With the kernel's radius on each side, the FFT size is 128.
    config.update(steps=8000, batch_size=8, evaluate_every=2000, checkpoint_every=250)


def _configure_frontier_protocol(config: ConfigDict) -> None:
    """The data and the training budget that all rows of the frontier share."""
    config.data.update(blur="motion", side=("length", "angle"), angle_period=180.0)
    config.data.update(continuous=True, crop=48, test_crop=128)
    config.data.train = _PROTOCOL | {"length": (3.0, 15.0), "angle": (0.0, 180.0)}
    config.data.test = _PROTOCOL | _TESTED_MOTION
    config.update(steps=3000, batch_size=8, micro_batch_size=0)
    config.update(evaluate_every=3000, checkpoint_every=1000)
    config.estimator.trees = 0


def _configure_frontier_baseline(config: ConfigDict, name: str) -> None:
    if name in CLASSICAL:
        config.model = {"network": name}
    else:
        _configure_unrolled_network(config, adaptive=False)
        config.model.update(stages=1, widths=(16,), blocks=(3,))
        config.optimizer.update(learning_rate=0.004, matrix_learning_rate=0.01)
    _configure_frontier_protocol(config)


def _configure_compact_network(config: ConfigDict, form: str, suffix: str) -> None:
    conditioning, learning_rate, matrix_learning_rate = _COMPACT_FORMS[form]
    _configure_frontier_protocol(config)
    config.model = {
        "network": "compact",
        "conditioning": conditioning,
        "width": int(suffix) if suffix.isdigit() else 16,
        "block_count": 3,
        "hidden": (32, 16),
    }
    config.optimizer = {
        "name": "muon",
        "learning_rate": learning_rate,
        "matrix_learning_rate": matrix_learning_rate,
        "weight_decay": 0.02,
        "warmup": 0.03,
    }
    config.shuffle_side = form == "compact_shuffled"
    if form == "compact_specialist":
        config.data.continuous = False
        config.data.train.update(length=(11.0,), angle=(30.0,))
    if suffix == "disk":
        config.data.update(blur="disk", side=("radius",))
        config.data.train = _PROTOCOL | {"radius": (1.0, 7.0)}
        config.data.test = _PROTOCOL | {"radius": (1.0, 2.5, 4.0, 5.5, 7.0)}
    elif suffix == "demo":
        _configure_compact_demo(config)
    elif suffix == "bundled":
        _configure_bundled_motion(config)


def _configure_compact_demo(config: ConfigDict) -> None:
    """Less noise and compression than the frontier's, so that short training shows a difference."""
    degradation = {"noise": (0.002,), "quality": (100,)}
    config.data.train.update(degradation, length=(7.0, 9.0))
    config.data.test.update(degradation, length=(7.0, 8.0, 9.0), angle=(80.0, 140.0, 20.0))
    config.model.block_count = 2
    config.optimizer.matrix_learning_rate = 0.01
    config.update(steps=1200, evaluate_every=1200)


def _configure_bundled_motion(config: ConfigDict) -> None:
    """The bundled model `motion`. Lengths start at 0, as at the center of a rotation."""
    config.data.train.update(length=(0.0, 15.0), noise=(0.0, 0.016))
    config.data.train.update(quality=(60, 100), jpeg_shift=(0, 15))
    config.data.update(crop=64, test_crop=184)
    config.model.width = 24
    config.optimizer.update(learning_rate=0.003, matrix_learning_rate=0.006)
    config.update(steps=22000, batch_size=6, evaluate_every=22000)


def _configure_bundled_deblur(config: ConfigDict) -> None:
    """The bundled `deblur`: `best`, fine-tuned with `init_from`. A radius of 0.5 is no blur."""
    config.data.continuous = True
    config.data.train = {
        "radius": (0.5, 12.0),
        "noise": (0.0, 0.016),
        "quality": (60, 100),
        "jpeg_shift": (0, 15),
    }
    config.optimizer.update(learning_rate=1e-3, matrix_learning_rate=0.004)
    config.update(steps=1600, evaluate_every=1600)
    config.estimator.update(steps=1000, leaves=600)


def _configure_unrolled_demo(config: ConfigDict) -> None:
    adaptive = config.model.conditioning == "adaptive"
    config.model.update(stages=2, widths=(32, 48 if adaptive else 64), blocks=(1, 1))
    config.optimizer.update(learning_rate=4e-3, matrix_learning_rate=0.015, warmup=0.05)
    config.update(steps=400, batch_size=4, evaluate_every=400, checkpoint_every=400)
    config.estimator.trees = 0
