"""Loads digits from a data source, splits them, and adds noise at each level."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data import tfds
from acnn_jax.data.images import to_unit_range
from acnn_jax.data.sources import Batch, Dataset, compute_fingerprint
from acnn_jax.errors import UsageError
from acnn_jax.side import SideEncoding

from .corruption import add_salt_and_pepper, warp_images
from .domain import MNIST_LIMITS, Limits, fit_limits
from .download import download_mnist
from .idx import CLASS_COUNT, IMAGE_SIZE, Digits, read_idx_directory

OFFLINE_SOURCE = "scikit-learn"

_VALIDATION_DIVISOR = 12  # Holds out the last 5,000 of MNIST's 60,000 training digits.
_MNIST_FINGERPRINT = "06b0d1f124c4e5fa"
_LIMIT_DIGIT_COUNT = 1000


class DigitFacts(TypedDict):
    """What a run stores about its training data: the limits on the inputs of `predict`."""

    limits: NotRequired[Limits]


@dataclasses.dataclass(frozen=True)
class NoisyDigits:
    """Each of N digits at each noise level: sample i is digit i % N at level i // N.

    With `noise_seed`, each sample has a fixed noise pattern. Without it, each batch draws new
    noise, after an affine augmentation of `warp_strength`.
    """

    digits: Digits
    levels: Sequence[float]
    noise_seed: int | None = None
    warp_strength: float = 0.0

    def __len__(self) -> int:
        return len(self.digits.labels) * len(self.levels)

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        level_indices, digit_indices = np.divmod(indices, len(self.digits.labels))
        levels = np.asarray(self.levels, np.float64)[level_indices]
        if self.noise_seed is None:
            warped = warp_images(self.digits.images[digit_indices], self.warp_strength, rng)
            images = add_salt_and_pepper(warped, levels, rng)
        else:
            images = self._fixed_images[level_indices, digit_indices]
        return {
            "image": to_unit_range(images[..., None]),
            "side": levels[:, None],
            "label": self.digits.labels[digit_indices].astype(np.int32),
        }

    @functools.cached_property
    def _fixed_images(self) -> NDArray[np.uint8]:
        rng, images = np.random.default_rng(self.noise_seed), self.digits.images
        return np.stack([add_salt_and_pepper(images, [level], rng) for level in self.levels])


def load_data(data_config: ConfigDict, source: str) -> Dataset[DigitFacts]:
    """Loads a directory of idx files, "tfds:NAME", `OFFLINE_SOURCE`, or MNIST for ""."""
    for key in ("levels", "train_levels"):
        levels = data_config[key]
        if not levels or not all(0 <= level <= 1 for level in levels):
            raise UsageError(
                f"config.data.{key} must be one or more probabilities from 0 to 1, got {levels}."
            )
    splits = _read_splits(source)
    train, test = (_validate_split(splits, name, source) for name in ("train", "test"))
    validation_count = len(train.labels) // _VALIDATION_DIVISOR
    if not validation_count:
        raise UsageError(
            f"{source} must have at least {_VALIDATION_DIVISOR} training digits to hold out a "
            f"validation split, got {len(train.labels)}."
        )
    fingerprint = compute_fingerprint(train.images, train.labels, test.images, test.labels)
    validation = train.select(slice(-validation_count, None))
    train = train.select(slice(-validation_count))
    rng, clean = np.random.default_rng(0), train.images[:_LIMIT_DIGIT_COUNT]
    noisy = add_salt_and_pepper(clean, [max(data_config.train_levels)], rng)
    return Dataset(
        name=_get_dataset_name(source, fingerprint),
        fingerprint=fingerprint,
        side=SideEncoding.fit({"noise": data_config.train_levels}),
        train=NoisyDigits(train, data_config.train_levels, warp_strength=data_config.warp),
        # The seeds are constants, so that every model is evaluated on the same noise.
        validation=NoisyDigits(validation, data_config.levels, noise_seed=1),
        test=NoisyDigits(test, data_config.levels, noise_seed=2),
        facts=DigitFacts(limits=fit_limits(np.concatenate([clean, noisy]))),
    )


def load_limits(data_config: ConfigDict, facts: DigitFacts) -> Limits:
    """Returns the run's limits: as stored, or from its data if that still exists, or MNIST's."""
    if "limits" not in facts and data_config.source:
        with contextlib.suppress(UsageError):
            facts = load_data(data_config, data_config.source).facts
    return facts.get("limits", MNIST_LIMITS)


def _get_dataset_name(source: str, fingerprint: str) -> str:
    if fingerprint == _MNIST_FINGERPRINT:
        return "MNIST"
    if source == OFFLINE_SOURCE:
        return "scikit-learn's digits, enlarged"
    return Path(source).resolve().name


def _read_splits(source: str) -> dict[str, Digits]:
    if not source:
        return download_mnist()
    if source == OFFLINE_SOURCE:
        return _load_upsampled_digits()
    if source.startswith(tfds.PREFIX):
        return _read_tfds_splits(source)
    return read_idx_directory(Path(source).expanduser())


def _read_tfds_splits(source: str) -> dict[str, Digits]:
    splits = {}
    for name, records in tfds.open_prepared_splits(source.removeprefix(tfds.PREFIX)).items():
        first = records[0]
        if not {"image", "label"} <= first.keys():
            raise UsageError(f"{source} must have the features image and label, got {list(first)}.")
        if first["image"].squeeze().shape != (IMAGE_SIZE, IMAGE_SIZE):
            raise UsageError(f"{source} must have 28x28 images, got shape {first['image'].shape}.")
        samples = [(record["image"].squeeze(), record["label"]) for record in records]
        images, labels = zip(*samples, strict=True)
        splits[name] = Digits(np.stack(images), np.stack(labels))
    return splits


def _load_upsampled_digits() -> dict[str, Digits]:
    """Upsamples and pads scikit-learn's 8x8 UCI digits (Alpaydin and Kaynak) to MNIST's format."""
    from scipy import ndimage
    from sklearn.datasets import load_digits

    uci = load_digits()
    intensities = ndimage.zoom(uci.images / 16, (1, 2.5, 2.5), order=1) * 1.6 - 0.4
    images = np.pad((254 * intensities.clip(0, 1)).astype(np.uint8), [(0, 0), (4, 4), (4, 4)])
    digits = Digits(images, uci.target)
    return {"train": digits.select(slice(1500)), "test": digits.select(slice(1500, None))}


def _validate_split(splits: Mapping[str, Digits], name: str, source: str) -> Digits:
    """Checks the split `name`, and returns it with a vector of 8-bit labels."""
    if name not in splits:
        raise UsageError(f"{source} must have a {name} split, got {list(splits)}.")
    images, labels = splits[name]
    expected_shape = (labels.size, IMAGE_SIZE, IMAGE_SIZE)
    if images.shape != expected_shape or images.dtype != np.uint8 or not labels.size:
        raise UsageError(
            f"The {name} split of {source} must have one 8-bit 28x28 image for each label, got "
            f"{images.dtype} images of shape {images.shape} and {labels.size} labels."
        )
    if labels.min() < 0 or labels.max() >= CLASS_COUNT:
        raise UsageError(
            f"The {name} split of {source} must have labels from 0 to {CLASS_COUNT - 1}, got "
            f"labels from {labels.min()} to {labels.max()}."
        )
    return Digits(images, labels.astype(np.uint8).ravel())
