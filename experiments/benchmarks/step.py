"""The training steps of the paper's ACNNs, and their input pipelines."""

import itertools
from collections.abc import Callable

import jax
import numpy as np
from ml_collections import ConfigDict

from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.data.sources import Batch, Source
from acnn_jax.runtime import sharding
from acnn_jax.side import SideEncoding
from acnn_jax.training.step import create_train_state, create_train_step

from ..commands.configs import apply_overrides, load_config, load_task
from ..digits.data import NoisyDigits
from ..digits.idx import CLASS_COUNT, IMAGE_SIZE, Digits
from .timing import BenchmarkFn

DIGITS_CONFIG = "digits:acnn_2conv"
DEBLUR_CONFIG = "deconvolution:acnn"
COUNTING_CONFIG = "counting:acnn_v3"

type NextBatchFn = Callable[[], Batch]
"""Creates the next training batch and transfers it to the devices."""


def create_digits_pipeline() -> NextBatchFn:
    """Returns a pipeline over random images with the shape of MNIST's training split."""
    config = load_config(DIGITS_CONFIG)
    images = np.random.default_rng(0).integers(
        256, size=(55_000, IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8
    )
    source = NoisyDigits(Digits(images, images[:, 0, 0] % CLASS_COUNT), config.data.train_levels)
    return _create_pipeline(config, source, SideEncoding.fit({"noise": config.data.train_levels}))


def create_deblur_pipeline() -> NextBatchFn:
    """Returns a pipeline over scikit-image's sample images."""
    return _create_default_pipeline(load_config(DEBLUR_CONFIG))


def create_counting_pipeline() -> NextBatchFn:
    """Returns a pipeline over few rendered frames, so that all are cached, as in a long run."""
    return _create_default_pipeline(load_config(COUNTING_CONFIG, {"data.rendered_frames": 1}))


def create_step_benchmark(config_name: str, batch: Batch, optimizer_name: str) -> BenchmarkFn:
    config = apply_overrides(load_config(config_name), {"optimizer.name": optimizer_name})
    task, mesh = load_task(config), sharding.create_local_mesh(config.batch_size)
    state = sharding.put_on_mesh(create_train_state(task, config, batch), mesh, sharding.REPLICATED)
    train_step = create_train_step(task, config, mesh)

    def run_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, batch))

    return run_step


def _create_default_pipeline(config: ConfigDict) -> NextBatchFn:
    data = load_task(config).load_data("")
    return _create_pipeline(config, data.train, data.side)


def _create_pipeline(config: ConfigDict, source: Source, side: SideEncoding) -> NextBatchFn:
    """Returns a pipeline without prefetching, so that all of its cost is timed."""
    mesh, steps = sharding.create_local_mesh(config.batch_size), itertools.count()
    create_batch = create_training_batch_fn(source, side, config.batch_size, 0)

    def load_next_batch() -> Batch:
        batch = sharding.put_on_mesh(create_batch(next(steps)), mesh, sharding.SHARDED)
        jax.block_until_ready(batch)
        return batch

    return load_next_batch
