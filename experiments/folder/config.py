r"""Configs for a user's images. docs/own-data.md describes the table, the variants and the keys.

    acnn compare --config=folder:classify --config.data.source=photos/metadata.csv \
        --config.data.target=label --config.data.side=angle:360,height,camera --workdir=runs/mine

Cost: `compare` trains five models with five seeds each; `train` takes the same flags and trains
only the ACNN. A run has 600 steps, which suit a few hundred to a few thousand images, or 300 steps
in the ResNet variants.

Expected result: the scores depend on the data, and docs/results.md has examples. `compare`
writes compare.json and compare.md, and reports that the side values help if a conditioned model is
significantly better than both the CNN and the shuffled-side control.
"""

from ml_collections import ConfigDict

VARIANTS = ["classify", "regress", "count", "restore", "classify_resnet", "regress_resnet"]

_ADAPTIVE, _NONE = "adaptive", "none"


def get_config(variant: str = "classify") -> ConfigDict:
    if variant not in VARIANTS:
        raise LookupError(f"unknown variant {variant!r}. Choose from {', '.join(VARIANTS)}.")
    kind, _, backbone = variant.partition("_")
    config = ConfigDict(
        {
            "experiment": "folder",
            "kind": kind,
            "seed": 0,
            "steps": 600,
            "batch_size": 32,
            "micro_batch_size": 8,
            "evaluate_every": 100,
            "checkpoint_every": 500,
            "data": {
                "source": "",
                "target": {"classify": "label", "count": "dots.csv"}.get(kind, "target"),
                "side": "",
                "group": "",
                "hold_out": "",
                "size": 64,
            },
            "model": {
                "conditioning": (_ADAPTIVE, _ADAPTIVE, _ADAPTIVE, _NONE),
                "width": 16,
                "hidden": (10, 6),
                "pretrained": "",
            },
            "optimizer": {
                "name": "muon",
                "learning_rate": 3e-3,
                "matrix_learning_rate": 0.01,
                "weight_decay": 0.02,
            },
        }
    )
    if kind == "classify":
        config.data.update(shift=0.125, exposure=0.15, flip=False)
        config.model.side_noise = 0.3
    elif kind == "regress":
        # Weaker, as noise in a position, brightness or side value biases predictions to the mean.
        config.data.update(shift=0.06, exposure=0.05, flip=False)
        config.model.side_noise = 0.1
    if backbone:
        config.data.size = 128
        config.model.update(pretrained="timm/resnet18.a1_in1k", width=256)
        config.optimizer.update(name="adamw", learning_rate=3e-3)
        config.update(steps=300, batch_size=16)
    elif kind in ("count", "restore"):
        config.model.update(conditioning=(_ADAPTIVE,) * 3, width=32, hidden=(8, 4))
        config.update(batch_size=8, micro_batch_size=2, evaluate_every=300)
        config.data.update(size=384 if kind == "count" else 256, crop=96 if kind == "count" else 64)
    else:
        config.optimizer.weight_decay = 0.2  # It also pulls each basis to zero: a static kernel.
    if kind == "count":
        config.data.sigma = 3.0
    return config
