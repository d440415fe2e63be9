"""Counting configs: `acnn train --config=counting:acnn_v3 --workdir=runs/count`.

README.md, beside this file, lists the variants, and docs/results.md gives the method behind these
figures. They are for `--config.data.source=mall_dataset`, and the cost is on one CPU core.

  Variant   Minutes   Test MAE
  acnn_v3   4         3.0; 400 steps are far from converged
  best      19        1.8

Both are from commit 7f475c7, where acnn_v3 was calibrated, and it was scored with model.stride=8.
"""

from ml_collections import ConfigDict

_NONE, _CHANNELS, _ADAPTIVE = "none", "channels", "adaptive"
_PERSPECTIVE, _ANGLE_HEIGHT = ("perspective",), ("angle", "height")
_ROW = ("row",)  # Every dataset has this side value. Static models receive and ignore it.
# By variant: each stage's conditioning mode and filter count, and the side values.
_TWO_STAGES = {
    "cnn": ((_NONE, _NONE), (64, 64), _ROW),
    "cnnx": ((_CHANNELS, _NONE), (64, 64), _PERSPECTIVE),
    "normalised": ((_NONE, _NONE), (64, 64), _PERSPECTIVE),
    "acnn_v1": ((_ADAPTIVE, _NONE), (64, 64), _PERSPECTIVE),
    "acnn_v2": ((_NONE, _ADAPTIVE), (64, 30), _PERSPECTIVE),
    "acnn_v3": ((_ADAPTIVE, _ADAPTIVE), (32, 32), _PERSPECTIVE),
}
_THREE_STAGES = {
    "cnn_65": ((_NONE,) * 3, (64, 64, 64), _ROW),
    "cnnx_ah": ((_CHANNELS, _NONE, _NONE), (64, 64, 64), _ANGLE_HEIGHT),
    "cnnx_ahp": ((_CHANNELS, _NONE, _NONE), (64, 64, 64), _ANGLE_HEIGHT + _PERSPECTIVE),
    "acnn_ah": ((_ADAPTIVE,) * 3, (40, 40, 32), _ANGLE_HEIGHT),
    "acnn_ahp": ((_ADAPTIVE,) * 3, (40, 40, 32), _ANGLE_HEIGHT + _PERSPECTIVE),
}
VARIANTS = [
    *_TWO_STAGES,
    *(f"acnn_v{version}_1hidden" for version in (1, 2, 3)),
    *(f"{name}_bands" for name in _TWO_STAGES),
    *_THREE_STAGES,
    *("acnn_v3_shuffled", "acnn_v3_bands_shuffled", "acnn_ahp_shuffled", "best_shuffled"),
    *("mcnn", "ridge", "best", "best_static"),
]


def get_config(variant: str = "acnn_v3") -> ConfigDict:
    if variant not in VARIANTS:
        raise LookupError(f"unknown variant {variant!r}. Choose from {', '.join(VARIANTS)}.")
    shuffle_side, variant = variant.endswith("_shuffled"), variant.removesuffix("_shuffled")
    config = ConfigDict(
        {
            "experiment": "counting",
            "shuffle_side": shuffle_side,
            "seed": 0,
            "steps": 400,
            "batch_size": 16,
            "evaluate_every": 400,
            "checkpoint_every": 200,
            "data": {
                "source": "",
                "side": _PERSPECTIVE,
                "scale": 0.0,
                "colour": False,
                "sigma": 5.0,
                "scaled_sigma": False,
                "bands": (1, 3) if variant.endswith("_bands") else (1, 2, 3),
                "strip": 24,
                "crop": (64, 96),
                "zooms": (1.0,),
                "jitter": 0.0,
                "renormalize": True,
                "ucsd_split": "max",
                "ucsd_holdout": "none",
                "dots_key": "",
                "rendered_frames": 24,
            },
            "optimizer": {"name": "muon", "learning_rate": 2e-3, "matrix_learning_rate": 0.01},
        }
    )
    if variant in ("mcnn", "ridge"):
        config.data.side = _ROW
        config.model = {"network": variant, "density_scale": 300.0}
    elif variant.startswith("best"):
        _configure_map_network(config, adaptive=variant == "best")
    else:
        _configure_patch_network(config, variant)
    # On validation frames that it was not fitted on, the gain helps only the map network on Mall.
    config.model.calibrate = config.model.network == "map"
    return config


def _configure_patch_network(config: ConfigDict, variant: str) -> None:
    name = variant.removesuffix("_1hidden").removesuffix("_bands")
    conditioning, filters, config.data.side = {**_TWO_STAGES, **_THREE_STAGES}[name]
    config.model = {
        "network": "patch",
        "conditioning": conditioning,
        "filters": filters,
        "hidden": (40,) if variant.endswith("_1hidden") else (10, 40),
        "normalised": name == "normalised",
        "padding": "neighbours",
        "stride": 4,
        "density_scale": 300.0,
        "auxiliary_weight": 0.05,
        "count_weight": 0.0,
    }
    config.data.scaled_sigma = name == "normalised"


def _configure_map_network(config: ConfigDict, adaptive: bool) -> None:
    config.model = {
        "network": "map",
        "conditioning": _ADAPTIVE if adaptive else _NONE,
        "blocks": 3,
        "pretrained": "timm/resnet18.a1_in1k",
        "width": 48 if adaptive else 96,  # The static baseline has as many parameters.
        "dilations": (1, 2, 3),
        "hidden": (8, 3),
        "count_weight": 0.0,
    }
    config.data.update(side=_PERSPECTIVE if adaptive else _ROW, colour=True, sigma=3.0, jitter=0.15)
    config.data.update(crop=(160, 224), zooms=(0.8, 0.9, 1.0, 1.0, 1.1, 1.25))
    config.optimizer = {
        "name": "muon",
        "learning_rate": 2e-3,
        "matrix_learning_rate": 0.005,
        "weight_decay": 0.02,
    }
    config.update(
        steps=4000, batch_size=4, micro_batch_size=1, evaluate_every=4000, checkpoint_every=500
    )
