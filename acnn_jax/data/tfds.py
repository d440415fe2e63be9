"""Opens TensorFlow Datasets (TFDS) that are prepared as `array_record`, without TensorFlow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from ..errors import UsageError

PREFIX = "tfds:"


def open_prepared_splits(name: str) -> dict[str, Any]:
    """Returns the splits of NAME[/CONFIG][:VERSION] in TFDS_DATA_DIR, as random-access sources."""
    with _open_builder(name) as builder:
        return dict(builder.as_data_source())


def read_class_names(name: str) -> list[str]:
    """Returns the class names of the `label` feature of the dataset `name`."""
    with _open_builder(name) as builder:
        features = builder.info.features
    if "label" not in features:
        raise UsageError(
            f"{PREFIX}{name} must have a feature `label`, got {list(features.keys())}."
        )
    label = features["label"]
    if not getattr(label, "num_classes", None):
        raise UsageError(
            f"The feature `label` of {PREFIX}{name} must be a non-empty ClassLabel, got {label}."
        )
    return list(label.names)


def read_rgb(source: str, records: Any, index: int) -> UInt8[np.ndarray, "H W 3"]:
    """Returns the image of `records[index]` as RGB. `source` names the dataset in errors."""
    record = records[index]
    if "image" not in record:
        raise UsageError(f"{source} must have a feature `image`, got {list(record)}.")
    image = np.asarray(record["image"])
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[-1] not in (1, 3):
        raise UsageError(
            f"The feature `image` of {source} must be uint8 with shape [H, W, 1] or [H, W, 3], "
            f"got {image.dtype} with shape {image.shape}."
        )
    return np.broadcast_to(image, (*image.shape[:2], 3))


@contextlib.contextmanager
def _open_builder(name: str) -> Iterator[Any]:
    import tensorflow_datasets as tfds  # Imported lazily, because the import takes seconds.

    try:
        # Unlike `tfds.builder`, this neither imports a builder's code nor queries a remote index.
        yield tfds.core.read_only_builder.builder_from_files(name)
    except (tfds.core.DatasetNotFoundError, NotImplementedError, ValueError) as error:
        raise UsageError(
            f"TFDS has no dataset {name!r} prepared as array_record in TFDS_DATA_DIR (by default "
            "~/tensorflow_datasets). Prepare it in an environment that has TensorFlow, which this "
            f"command requires: tfds build {name} --file_format=array_record"
        ) from error
