"""Digit configs: `acnn train --config=digits:acnn_2conv --workdir=runs/digits`.

README.md, beside this file, lists the variants, and docs/results.md gives the method behind these
figures. They are from commit 7f475c7, and the cost is on one CPU core.

  Variant      Minutes   Test error
  acnn_2conv   2         7.1%
  acnn_4conv   10        3.1%
  best         28        1.4%
"""

from ml_collections import ConfigDict

LEVELS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
CONDITIONING = {
    "cnn": "none",
    "cnnrate": "none",
    "cnnx": "channels",
    "film": "film",
    "acnn": "adaptive",
    "shuffled": "adaptive",
}
PAPER_VARIANTS = [
    f"{name}_{depth}conv{recipe}"
    for recipe in ("", "_plain")
    for depth in (2, 4)
    for name in CONDITIONING
    if recipe or name != "cnnrate"  # With Muon, the first layer already has a separate rate.
]
VARIANTS = [*PAPER_VARIANTS, "best", "best_static"]


def get_config(variant: str = "acnn_2conv") -> ConfigDict:
    if variant not in VARIANTS:
        raise LookupError(f"unknown variant {variant!r}. Choose from {', '.join(VARIANTS)}.")
    config = ConfigDict(
        {
            "experiment": "digits",
            "seed": 0,
            "steps": 4219,  # One epoch of the paper's 540,000 samples.
            "batch_size": 128,
            "micro_batch_size": 16,
            "evaluate_every": 2500,
            "checkpoint_every": 1000,
            "data": {"source": "", "levels": LEVELS, "train_levels": LEVELS, "warp": 0.0},
            "optimizer": {
                "name": "muon",
                "learning_rate": 3e-3,
                "matrix_learning_rate": 0.02,
                "weight_decay": 0.02,
            },
            "estimator": {
                "steps": 500,
                "batch_size": 64,
                "optimizer": {"learning_rate": 3e-3},
            },
        }
    )
    if variant in PAPER_VARIANTS:
        _configure_paper_network(config, variant)
    else:
        _configure_marked_network(config, adaptive=variant == "best")
    return config


def _configure_paper_network(config: ConfigDict, variant: str) -> None:
    name, depth = variant.removesuffix("_plain").removesuffix("conv").split("_")
    # The paper narrows the ACNN's last layer to offset its manifold's parameters.
    last_filter_count = 26 if CONDITIONING[name] == "adaptive" else 32
    config.model = {
        "network": "paper",
        "conditioning": CONDITIONING[name],
        "filters": (32,) * (int(depth) - 1) + (last_filter_count,),
        "dense": 128,
        "hidden": (10, 40),
    }
    config.shuffle_side = name == "shuffled"
    if variant.endswith("_plain"):
        config.model.threshold_init = False
        config.optimizer = {"name": "adamw", "learning_rate": 3e-3}
    elif depth == "2":
        config.optimizer.learning_rate = 0.02
    if name == "cnnrate":
        config.model.first_layer_rate_factor = 10.0


def _configure_marked_network(config: ConfigDict, adaptive: bool) -> None:
    config.model = {
        "network": "marked",
        "conditioning": "adaptive" if adaptive else "none",
        "filters": (32, 32, 64, 96, 96),
        "dense": 128 if adaptive else 139,  # The static baseline has as many parameters.
        "hidden": (8, 4),
    }
    # Most errors are at high noise levels, so training oversamples them.
    config.data.train_levels = (0.0, 0.2, 0.4, 0.5, 0.6, 0.6, 0.7, 0.7, 0.8, 0.8, 0.8)
    config.data.warp = 1.0
    config.update(steps=9000, batch_size=256, evaluate_every=1500, checkpoint_every=500)
