"""Extracts a pretrained network's features from images, on all local devices and with a cache."""

import functools
import hashlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32
from numpy.typing import ArrayLike, NDArray

from ..data.images import read_image, to_unit_range
from ..errors import UsageError
from ..files import get_cache_directory
from ..paths import parse_local_path
from ..runtime import sharding
from ..variables import Params
from .cache import open_cache
from .classic import VGG16
from .imagenet import IMAGE_SIZE
from .registry import BACKBONES
from .weights import find_weights, infer_shapes, load_params

type ImageSource = str | Path | Callable[[], NDArray[np.uint8]]
"""The path of an image file, or a function that returns RGB pixels."""

_CACHE_REVISION = 1  # Increment with any change to the features, to invalidate cached ones.
_INPUT_SHAPE = (IMAGE_SIZE, IMAGE_SIZE, 3)
_LOG_INTERVAL_SECONDS = 30
_logger = logging.getLogger(__name__)


class FeatureExtractor:
    """Concatenates the activations of selected layers into one feature vector per image.

    Feature maps are reduced by global average pooling.

    >>> extractor = FeatureExtractor("vgg16", layers=["fc6", "fc7"])
    >>> extractor.extract(["cat.jpg", "dog.jpg"]).shape  # doctest: +SKIP
    (2, 8192)

    Args:
      backbone: "vgg16", "resnet18" or "alexnet".
      layers: the layer names. The default is FC6 to FC8, or ResNet-18's four stages and logits.
      weights: a model name on the Hugging Face Hub, or a file path. AlexNet has no default.
      cache: the cache directory. The default is `acnn-jax` in the user's cache directory.
      batch_size: the number of images per device and batch.
    """

    def __init__(
        self,
        backbone: str = "vgg16",
        layers: Sequence[str] = (),
        weights: str | Path = "",
        cache: str | Path = "",
        batch_size: int = 16,
    ) -> None:
        if backbone not in BACKBONES:
            raise UsageError(f"backbone must be one of {', '.join(BACKBONES)}, got {backbone!r}.")
        self._backbone_name, self._backbone = backbone, BACKBONES[backbone]
        self.layers = tuple(
            [layers] if isinstance(layers, str) else layers or self._backbone.layers
        )
        valid_layers = self._backbone.network.layers
        if not set(self.layers) <= set(valid_layers):
            raise UsageError(
                f"layers must be among {backbone}'s {', '.join(valid_layers)}, got {self.layers}."
            )
        if len(set(self.layers)) < len(self.layers):
            raise UsageError(f"layers must not contain duplicates, got {self.layers}.")
        self._weights_source = weights or self._backbone.weights
        if not self._weights_source:
            raise UsageError(
                f"weights must be the ONNX model zoo's bvlcalexnet file for {backbone}, "
                f"got {weights!r}."
            )
        self._cache_directory = parse_local_path(
            cache or get_cache_directory(), "cache"
        ).expanduser()
        self._batch_size = batch_size

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """The number of features of each layer, in the order of concatenation."""
        output_shapes, _ = infer_shapes(self._backbone.network)
        return {name: output_shapes[name].shape[-1] for name in self.layers}

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 digest of the weights and the preprocessing. Caches and runs store it."""
        preprocessing = (
            _CACHE_REVISION,
            self._backbone_name,
            IMAGE_SIZE,
            self._backbone.shorter_side,
            self._backbone.resampling.name,
        )
        weights_digest = compute_content_digest(self._weights_path)
        return hashlib.sha256(f"{preprocessing} {weights_digest}".encode()).hexdigest()

    def read(self, source: ImageSource) -> Float32[np.ndarray, "224 224 3"]:
        """Reads an image and returns the network's input, with values in [0, 1]."""
        pixels = source() if callable(source) else read_image(Path(source), "RGB")
        return to_unit_range(self._backbone.crop(pixels))

    def __call__(self, images: ArrayLike | Sequence[ArrayLike]) -> Float32[np.ndarray, "B F"]:
        """Computes the features of one batch of outputs of `read`, without the cache."""
        batch = np.asarray(images, np.float32)
        if batch.shape[1:] != _INPUT_SHAPE:
            raise UsageError(
                f"images must have shape [B, {IMAGE_SIZE}, {IMAGE_SIZE}, 3], got {batch.shape}."
            )
        padded_batch = np.resize(batch, (len(batch) + -len(batch) % self._mesh.size, *_INPUT_SHAPE))
        # Cached features must not depend on the device's default precision.
        with jax.default_matmul_precision("float32"):
            return np.asarray(self._apply_fn(padded_batch))[: len(batch)]

    def extract(self, pictures: Sequence[ImageSource]) -> Float32[np.ndarray, "N F"]:
        """Returns the features of images, and computes only those that are not cached.

        Args:
          pictures: paths of image files, or functions that return uint8 RGB pixels [H, W, 3].

        Returns:
          One row per image, with `sum(widths.values())` features.
        """
        features = np.empty((len(pictures), sum(self.widths.values())), np.float32)
        layer_offsets = list(itertools.accumulate(self.widths.values()))[:-1]
        with open_cache(self._cache_directory) as cache, ThreadPoolExecutor() as pool:
            keys = [self._create_cache_keys(source) for source in pictures]
            uncached_rows = []
            for row, row_keys in enumerate(keys):
                cached = [vector for key in row_keys if (vector := cache.get(key)) is not None]
                if len(cached) == len(row_keys):
                    features[row] = np.concatenate(cached)
                else:
                    uncached_rows.append(row)
            for rows, images in self._iterate_batches(pictures, uncached_rows, pool):
                features[rows] = self(images)[: len(rows)]
                entries: dict[str, NDArray[np.float32]] = {}
                for row in rows:
                    vectors = np.split(features[row], layer_offsets)
                    entries.update(zip(keys[row], vectors, strict=True))
                cache.put(entries)
        return features

    def _create_cache_keys(self, source: ImageSource) -> list[str]:
        image_digest = compute_content_digest(source)
        return [f"{self.digest[:32]} {image_digest[:32]} {layer}" for layer in self.layers]

    def _iterate_batches(
        self, sources: Sequence[ImageSource], rows: list[int], pool: ThreadPoolExecutor
    ) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Yields batches of one size, to compile only once, and prefetches the next batch."""
        batch_size = min(self._batch_size * self._mesh.size, len(rows)) or 1

        def prefetch_batch(start: int) -> Iterator[NDArray[np.float32]]:
            return pool.map(self.read, [sources[row] for row in rows[start : start + batch_size]])

        next_images, last_log_time = prefetch_batch(0), time.monotonic()
        for start in range(0, len(rows), batch_size):
            stop = start + batch_size
            images, next_images = list(next_images), prefetch_batch(stop)
            yield rows[start:stop], np.resize(images, (batch_size, *_INPUT_SHAPE))
            if time.monotonic() > last_log_time + _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                _logger.info(
                    "%s: features of %d of %d images", self._backbone_name, stop, len(rows)
                )

    @functools.cached_property
    def _weights_path(self) -> Path:
        return find_weights(self._weights_source)

    @functools.cached_property
    def _mesh(self) -> jax.sharding.Mesh:
        return sharding.create_local_mesh(jax.local_device_count())

    @functools.cached_property
    def _apply_fn(self) -> Callable[[NDArray[np.float32]], Array]:
        network = self._backbone.network
        params = load_params(network, self._weights_path)
        if isinstance(network, VGG16):
            network = network.clone(optimize_for_cpu=jax.default_backend() == "cpu")

        def compute_features(params: Params, images: Array) -> Array:
            outputs = cast(dict[str, Array], network.apply({"params": params}, images))
            activations = (outputs[name] for name in self.layers)
            return jnp.concatenate([y.mean(range(1, y.ndim - 1)) for y in activations], 1)

        sharded_fn = sharding.jit_data_parallel(compute_features, self._mesh)
        replicated_params = sharding.put_on_mesh(params, self._mesh, sharding.REPLICATED)
        return functools.partial(sharded_fn, replicated_params)


def compute_content_digest(source: ImageSource) -> str:
    """Returns the SHA-256 digest of a file's bytes, or of a function's pixels and their shape."""
    if callable(source):
        pixels = source()
        return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()
    try:
        with Path(source).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from None
