"""Crowd-counting inference on whole frames."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import skimage.data
from numpy.typing import NDArray
from PIL import Image

from ..commands.configs import load_config, load_task
from ..commands.runs import load_model
from .step import COUNTING_CONFIG
from .timing import BenchmarkFn

JPEG_COUNT = 32

_UCSD_SHAPE = (158, 238)


def create_random_frame() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns a random frame of UCSD's size, and a side value for each row."""
    frame = np.random.default_rng(0).random(_UCSD_SHAPE, np.float32)
    return frame, np.linspace(-1, 1, _UCSD_SHAPE[0], dtype=np.float32)[:, None]


def create_patch_network_benchmark(stride: int) -> BenchmarkFn:
    model = load_task(load_config(COUNTING_CONFIG, {"model.stride": stride})).model
    frame, side = jax.device_put([array[None, ..., None] for array in create_random_frame()])
    variables, apply = jax.jit(model.init)(jax.random.key(0), frame, side), jax.jit(model.apply)
    return lambda: jax.block_until_ready(apply(variables, frame, side))


@contextlib.contextmanager
def open_crowd_model_benchmark() -> Iterator[BenchmarkFn]:
    """Yields end-to-end inference, from temporary JPEG files of Mall's frame size to counts.

    The time excludes the scene check.
    """
    model, pixels = load_model("crowd"), skimage.data.coffee()  # type: ignore[no-untyped-call]
    image = Image.fromarray(pixels).resize((640, 480))
    side = {"camera": "training"}  # The photo is not of Mall's scene.
    with tempfile.TemporaryDirectory() as directory:
        files = {str(index): Path(directory, f"{index}.jpg") for index in range(JPEG_COUNT)}
        for path in files.values():
            image.save(path)
        yield lambda: [prediction.outputs.count for prediction in model.predict(files, side)]
