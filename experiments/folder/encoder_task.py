"""The model, preprocessing and data loading that classification and regression share."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from jax import Array
from ml_collections import ConfigDict
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.decoding import Pixels
from acnn_jax.data.images import read_pixels, resize_pixels, to_unit_range
from acnn_jax.data.sources import Batch, Dataset, DatasetInfo
from acnn_jax.inference.predictors import ColumnPredictor
from acnn_jax.predictor import InputSpec
from acnn_jax.task import LoadDataFn, Task, TrainingHooks

from .augmentation import augment_image
from .bit_depth import get_bytes_per_value, get_stored_bit_depth, measure_bit_depth
from .dataset import DatasetBuilder, cache_rgb_images
from .models import Encoder, scale_backbone_updates
from .rotation import pad_to_square
from .side_columns import find_rotation_column


def create_encoder_task(
    config: ConfigDict,
    info: DatasetInfo | None,
    *,
    load_data: LoadDataFn,
    loss: Callable[[Array, Batch], Array],
    compute_columns: Callable[[NDArray[np.float32]], Mapping[str, float | str]],
    get_target: Callable[[Batch], float | str],
    output_count: int = 1,
    output_scale: float = 1.0,
) -> Task:
    """Creates a task without metrics, for an `Encoder` of square images."""
    model = Encoder(
        conditioning=tuple(config.model.conditioning),
        width=config.model.width,
        hidden=tuple(config.model.hidden),
        pretrained=config.model.pretrained,
        output_count=output_count,
        output_scale=output_scale,
        rotation_offset=_find_rotation_offset(config, info),
        # The default is for run directories that were stored without this key.
        side_noise=config.model.get("side_noise", 0.0),
    )
    hooks = TrainingHooks()
    if model.pretrained:
        hooks = TrainingHooks(
            initialize_variables=model.load_pretrained_weights,
            precondition_updates=scale_backbone_updates,
        )
    size, bit_depth = config.data.size, get_stored_bit_depth(info.facts if info else {})
    predictor = ColumnPredictor(
        InputSpec((size, size, 3)),
        lambda path: to_unit_range(_read_square_image(path, config.data, bit_depth)),
        compute_columns,
        get_target,
    )
    return Task(model, load_data, loss, training=hooks, predictor=predictor)


def create_encoder_dataset[Facts: Mapping[str, Any]](
    builder: DatasetBuilder,
    info: DatasetInfo | None,
    config: ConfigDict,
    targets: NDArray[np.number],
    facts: Facts,
) -> Dataset[Facts]:
    """Creates a dataset of square images, with one target for each row.

    `config` is the `data` section.
    """
    facts = cast(Facts, {**facts, **measure_bit_depth(builder.files, info)})
    read = cache_rgb_images(
        functools.partial(_read_square_image, config=config, bit_depth=get_stored_bit_depth(facts)),
        get_bytes_per_value(facts) * config.size**2,
    )

    def load_row(row: int, rng: np.random.Generator | None) -> Batch:
        image = to_unit_range(read(builder.files[row]))
        if rng is not None:
            image = augment_image(image, config, rng)
        return {"image": image, "target": targets[row]}

    return builder.create_dataset(load_row, targets, facts)


def _find_rotation_offset(config: ConfigDict, info: DatasetInfo | None) -> int | None:
    """Returns the index of the image's rotation in a side vector, if the model reads one."""
    name = find_rotation_column(config.data.side)
    if not info or name is None or set(config.model.conditioning) == {"none"}:
        return None
    return sum(column.width for column in info.side.columns[: info.side.names.index(name)])


def _read_square_image(path: Path, config: ConfigDict, bit_depth: int) -> Pixels:
    pixels = read_pixels(path, bit_depth, min_size=2 * config.size)
    if find_rotation_column(config.side):
        pixels = pad_to_square(pixels)
    return resize_pixels(pixels, (config.size, config.size), Image.Resampling.BILINEAR)
