"""Transfer-learning configs. README.md, beside this file, lists the variants.

    acnn train --config=transfer:sun397 --config.data.source=SUN397 --workdir=runs/sun
    acnn reproduce transfer --data=SUN397 --workdir=runs/sun_table

Expected results from docs/results.md, with VGG16 features. Minutes are for one run on one CPU
core. The first run on a dataset also extracts its features, which later runs read from a cache.

    variant     data                       result                 minutes
    stumps_all  SUN397, 15 of 397 classes  88.40 ± 0.82 accuracy  0.01
    svm_all     SUN397, 15 of 397 classes  87.92 ± 0.61 accuracy  0.03
    stumps_all  VOC07, train against val   81.12 ± 0.20 mAP       0.04
    svm_all     VOC07, train against val   82.86 ± 0.00 mAP       0.5
"""

from ml_collections import ConfigDict

PROTOCOLS = ("sun397", "caltech256", "voc07", "folder")
LAYERS = ("fc6", "fc7", "fc8", "all")
VARIANTS = [*PROTOCOLS, *(f"{name}_{layer}" for name in ("stumps", "svm") for layer in LAYERS)]


def get_config(variant: str = "stumps_all") -> ConfigDict:
    if variant not in VARIANTS:
        raise LookupError(f"unknown variant {variant!r}. Choose from {', '.join(VARIANTS)}.")
    classifier, layer = ("stumps", "all") if variant in PROTOCOLS else variant.split("_")
    config = ConfigDict(
        {
            "experiment": "transfer",
            "seed": 0,
            "steps": 2000,  # Boosting rounds.
            "batch_size": 16,
            "data": {
                "source": "",
                "protocol": variant if variant in PROTOCOLS else "",
                "train_per_class": 0,
            },
            "backbone": {
                "name": "vgg16",
                "layers": "" if layer == "all" else layer,
                "weights": "",
                "cache": "",
            },
            "model": {"classifier": classifier},
        }
    )
    if classifier == "stumps":
        config.model.update(
            algorithm="real", learning_rate=0.2, max_features=32, max_thresholds=1, max_bins=64
        )
    return config
