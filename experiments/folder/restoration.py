"""`folder:restore`: predicts each row's ground-truth image from its degraded image."""

import functools
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data.decoding import Pixels, decode_image, open_image
from acnn_jax.data.images import fill_transparent_pixels, read_image_size, to_unit_range
from acnn_jax.data.sources import Batch, Dataset, DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.inference.predictors import RestorationPredictor
from acnn_jax.task import Task, WidthSearch

from ..common import image_metrics
from .bit_depth import get_bytes_per_value, get_stored_bit_depth, measure_bit_depth
from .dataset import DatasetBuilder, cache_rgb_images
from .models import Restorer


def create_restoration_task(config: ConfigDict, info: DatasetInfo | None) -> Task:
    if config.model.width % 2:
        raise UsageError(f"config.model.width must be even, got {config.model.width}.")
    facts = info.facts if info else {}
    return Task(
        model=Restorer(
            conditioning=tuple(config.model.conditioning),
            width=config.model.width,
            hidden=tuple(config.model.hidden),
        ),
        load_data=functools.partial(_load_data, config, info),
        loss=image_metrics.compute_log_mse_loss,
        metrics=image_metrics.compute_restoration_metrics,
        objective="psnr_gain_db",
        maximise=True,
        predictor=RestorationPredictor(
            bit_depth=get_stored_bit_depth(facts),
            keeps_grayscale=facts.get("grayscale_targets", False),
        ),
        width_search=WidthSearch(multiple=2),
    )


def _load_data(config: ConfigDict, info: DatasetInfo | None, source: str) -> Dataset:
    column = config.data.target
    builder = DatasetBuilder(config, info, source, path_column=column)
    table = builder.table
    target_files = table.get_paths(column)
    sizes = np.array(table.map_rows(column, read_image_size, target_files))
    table.raise_on_invalid_rows(
        column, (sizes != builder.sizes).any(1), "differs in size from its file_name"
    )
    facts = measure_bit_depth([*builder.files, *target_files], info)
    if facts:
        facts["grayscale_targets"] = all(map(_is_grayscale, target_files))
    bit_depth = get_stored_bit_depth(facts)
    read = cache_rgb_images(
        lambda path: fill_transparent_pixels(decode_image(path), bit_depth, path),
        get_bytes_per_value(facts) * int(sizes.prod(1).max()),
    )
    # Fit the crop inside the smallest held-out image: mirror padding would score pixels twice.
    min_held_out_size = sizes[~builder.is_training].min(0)
    evaluation_shape = np.minimum(config.data.size, min_held_out_size).clip(
        image_metrics.SSIM_WINDOW_SIZE
    )

    def load_row(row: int, rng: np.random.Generator | None) -> Batch:
        shape = evaluation_shape if rng is None else np.full(2, config.data.crop)
        max_offset = np.maximum(sizes[row] - shape, 0)
        offset = max_offset // 2 if rng is None else rng.integers(max_offset + 1)
        files = {"image": builder.files[row], "sharp": target_files[row]}
        return {name: _crop_image(read(file), offset, shape) for name, file in files.items()}

    target_file_sizes = np.array([file.stat().st_size for file in target_files])
    return builder.create_dataset(load_row, target_file_sizes, facts)


def _is_grayscale(path: Path) -> bool:
    with open_image(path) as file:
        return file.getbands()[0] in ("1", "L", "I")


def _crop_image(
    image: Pixels, offset: NDArray[np.intp], shape: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Crops `shape` at `offset`, with mirror padding where the image is too small."""
    crop = image[offset[0] :, offset[1] :][: shape[0], : shape[1]]
    padding = [(0, shape[axis] - crop.shape[axis]) for axis in (0, 1)]
    return to_unit_range(np.pad(crop, [*padding, (0, 0)], "symmetric"))
