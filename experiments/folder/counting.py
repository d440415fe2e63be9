"""`folder:count`: density estimation from point annotations, in a CSV of file_name, x and y."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from acnn_jax.data.decoding import Pixels
from acnn_jax.data.images import read_pixels, resize_pixels, to_uint8, to_unit_range
from acnn_jax.data.sources import Batch, Dataset, DatasetInfo, compute_fingerprint
from acnn_jax.errors import UsageError
from acnn_jax.predictor import InputSpec, SampleLoader, SideParser, SideValues
from acnn_jax.task import Task

from ..common.density.images import pad_to_bucket, scale_shape, to_float_image
from ..common.density.maps import GaussianDensity
from ..common.density.masks import Mask, check_mask_shape, resize_mask
from ..common.density.model import MapNet
from ..common.density.predictor import DensityPredictor
from ..common.density.samples import create_frame_sample, draw_crop_sample
from ..common.density.task import create_map_task
from .bit_depth import get_bytes_per_value, get_stored_bit_depth, measure_bit_depth
from .dataset import DatasetBuilder, cache_rgb_images
from .points import read_points

_BLOCK_COUNT, _DILATIONS = 3, (1, 2, 3)


def create_counting_task(config: ConfigDict, info: DatasetInfo | None) -> Task:
    model = MapNet(
        conditioning=tuple(config.model.conditioning),
        block_count=_BLOCK_COUNT,
        pretrained=config.model.pretrained,
        width=config.model.width,
        dilations=_DILATIONS,
        hidden=tuple(config.model.hidden),
    )
    size, bit_depth = config.data.size, get_stored_bit_depth(info.facts if info else {})
    predictor = DensityPredictor(
        InputSpec((size, size, 3)),
        MapNet.stride,
        functools.partial(_create_loader, size, bit_depth),
    )
    task = create_map_task(model, functools.partial(_load_data, config, info), count_weight=0.0)
    return dataclasses.replace(task, predictor=predictor)


def _load_data(config: ConfigDict, info: DatasetInfo | None, source: str) -> Dataset:
    rows, max_size = DatasetBuilder(config, info, source), config.data.size
    points_by_row = read_points(rows.table, config.data.target, rows.files, rows.sizes)
    if not info and not any(len(points_by_row[row]) for row in np.flatnonzero(rows.is_training)):
        raise UsageError(f"{config.data.target} has no point in any training image.")
    scales = np.minimum(max_size / rows.sizes.max(1, keepdims=True), 1)
    height, width = np.maximum((rows.sizes * scales).round(), 1).max(0).astype(int).tolist()
    facts = measure_bit_depth(rows.files, info)
    read_downscaled = cache_rgb_images(
        lambda path: _downscale_image(read_pixels(path, get_stored_bit_depth(facts)), max_size),
        get_bytes_per_value(facts) * height * width,
    )
    crop_shape = min(config.data.crop, height), min(config.data.crop, width)

    def create_sample(row: int, rng: np.random.Generator | None) -> Batch:
        image = to_float_image(read_downscaled(rows.files[row]))
        shape = image.shape[:2]
        points = points_by_row[row] * np.divide(shape, rows.sizes[row])[::-1]
        points = points.clip(0, shape[::-1])  # Points slightly outside count, on the border.
        sigmas = np.full(len(points), config.data.sigma)
        density = GaussianDensity(points, sigmas, region=np.ones(shape, np.float32))
        if rng is None:
            return create_frame_sample(
                image, density, counts=[len(points)], shape=(height, width), stride=MapNet.stride
            )
        return draw_crop_sample(image, density, rng, shape=crop_shape, stride=MapNet.stride)

    return rows.create_dataset(create_sample, np.array(compute_fingerprint(*points_by_row)), facts)


def _downscale_image(pixels: Pixels, max_size: int) -> Pixels:
    shape = scale_shape(pixels.shape, min(max_size / max(pixels.shape[:2]), 1))
    return resize_pixels(pixels, shape, Image.Resampling.HAMMING)


def _create_loader(
    max_size: int, bit_depth: int, side: SideValues, parse_side: SideParser, mask: Mask | None
) -> SampleLoader:
    side_vector = parse_side(side)

    def load_sample(path: Path) -> Batch:
        pixels = read_pixels(path, bit_depth)
        image = to_float_image(_downscale_image(pixels, max_size))
        image_mask = np.broadcast_to(True, pixels.shape[:2]) if mask is None else mask
        check_mask_shape(image_mask, pixels.shape)
        return {
            "image": pad_to_bucket(image),
            "side": side_vector,
            "pixels": to_uint8(to_unit_range(pixels)),
            "region": resize_mask(image_mask, image.shape[:2]),
        }

    return load_sample
