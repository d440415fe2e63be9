"""Pairs of degraded and ground-truth crops, synthesized on demand."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data.images import to_unit_range
from acnn_jax.data.sources import Batch, Dataset, stack_samples
from acnn_jax.errors import UsageError
from acnn_jax.side import SideEncoding

from .blur import BLUR_FAMILIES, PSF_RADIUS, BlurFamily, ParameterValues
from .degradation import NOISE_AND_JPEG_LIMITS, degrade_image
from .image_sources import ImageReader, crop_center, open_image_splits

_MIN_CROP_SIZE = 16


@dataclasses.dataclass(frozen=True)
class _Crops:
    readers: Sequence[ImageReader]
    family: BlurFamily
    side_names: Sequence[str]
    crop_size: int

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        return stack_samples([self._load_sample(int(index), rng) for index in indices])

    def _load_sample(self, index: int, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def _synthesize_pair(
        self, pixels: NDArray[np.uint8], values: ParameterValues, rng: np.random.Generator
    ) -> Batch:
        scene = to_unit_range(pixels)
        return {
            "image": degrade_image(scene, self.family, values, rng),
            "sharp": scene[PSF_RADIUS:-PSF_RADIUS, PSF_RADIUS:-PSF_RADIUS],
            "side": np.array([values[name] for name in self.side_names]),
        }


@dataclasses.dataclass(frozen=True)
class RandomCrops(_Crops):
    """Crops with a random position, orientation and degradation.

    Attributes:
      choices: the candidate values of each degradation parameter.
      continuous: whether to sample uniformly between each parameter's extreme values instead.
    """

    choices: Mapping[str, Sequence[float]]
    continuous: bool

    def __len__(self) -> int:
        return len(self.readers)

    def _load_sample(self, index: int, rng: np.random.Generator) -> Batch:
        image, size = self.readers[index](), self.crop_size + 2 * PSF_RADIUS
        top, left = (rng.integers(length - size + 1) for length in image.shape[:2])
        pixels = np.rot90(image[top : top + size, left : left + size], int(rng.integers(4)))
        values = {
            name: rng.uniform(min(options), max(options))
            if self.continuous
            else rng.choice(options)
            for name, options in self.choices.items()
        }
        return self._synthesize_pair(pixels[:, :: rng.choice([1, -1])], values, rng)


@dataclasses.dataclass(frozen=True)
class CenterCrops(_Crops):
    """Each image's center under each of `degradations`. The image's index seeds the noise."""

    degradations: Sequence[ParameterValues]

    def __len__(self) -> int:
        return len(self.degradations) * len(self.readers)

    def _load_sample(self, index: int, rng: np.random.Generator) -> Batch:
        degradation_index, image_index = divmod(index, len(self.readers))
        pixels = crop_center(self.readers[image_index](), self.crop_size + 2 * PSF_RADIUS)
        noise_rng = np.random.default_rng(image_index)
        return self._synthesize_pair(pixels, self.degradations[degradation_index], noise_rng)


def load_data(config: ConfigDict, source: str) -> Dataset:
    """Loads the images of `source`, with the degradations of `config`, which is `config.data`."""
    validate_data_config(config)
    family, side = BLUR_FAMILIES[config.blur], create_side_encoding(config)
    images = open_image_splits(source, max(config.crop, config.test_crop) + 2 * PSF_RADIUS)
    (train, validation, test), names = images.splits, side.names
    choices, test_degradations = config.train.to_dict(), _get_test_degradations(config)
    # Side values that are absent from training must not influence checkpoint selection.
    seen = [row for row in test_degradations if all(row[name] in choices[name] for name in names)]
    validation_degradations = seen if seen and not config.continuous else test_degradations
    return Dataset(
        name=images.name,
        fingerprint=images.fingerprint,
        side=side,
        train=RandomCrops(train, family, names, config.crop, choices, config.continuous),
        validation=CenterCrops(
            validation, family, names, config.test_crop, validation_degradations
        ),
        test=CenterCrops(test, family, names, config.test_crop, test_degradations),
        assignment=images.assignment,
    )


def validate_data_config(config: ConfigDict) -> None:
    """Raises `UsageError` for an invalid value in `config`, which is `config.data`."""
    if config.blur not in BLUR_FAMILIES:
        raise UsageError(
            f"config.data.blur must be one of {', '.join(BLUR_FAMILIES)}, got {config.blur!r}."
        )
    for key in ("crop", "test_crop"):
        if config[key] < _MIN_CROP_SIZE:
            raise UsageError(
                f"config.data.{key} must be at least {_MIN_CROP_SIZE}, got {config[key]}."
            )
    blur_limits = BLUR_FAMILIES[config.blur].limits
    limits = {**blur_limits, **NOISE_AND_JPEG_LIMITS}
    for split in ("train", "test"):
        if set(config[split]) != set(limits):
            raise UsageError(
                f"config.data.{split} must have the keys {list(limits)} for {config.blur} blur, "
                f"got {list(config[split])}."
            )
        for name, (low, high) in limits.items():
            values = config[split][name]
            if not values or not all(low <= value <= high for value in values):
                raise UsageError(
                    f"config.data.{split}.{name} must be one or more values from {low} to {high}, "
                    f"got {values}."
                )
    if (period := _get_angle_period(config)) not in (0, 180, 360):
        raise UsageError(f"config.data.angle_period must be 0, 180 or 360, got {period}.")
    if not set(blur_limits) <= set(config.side) <= set(limits):
        raise UsageError(
            f"config.data.side must include {list(blur_limits)} and may also include "
            f"{list(NOISE_AND_JPEG_LIMITS)}, got {list(config.side)}."
        )


def create_side_encoding(config: ConfigDict) -> SideEncoding:
    """Fits the encoding to a uniform distribution over each side value's training range."""
    values = {
        name: np.linspace(min(config.train[name]), max(config.train[name]), 101)
        for name in config.side
    }
    return SideEncoding.fit(values, periods={"angle": _get_angle_period(config)})


def _get_angle_period(config: ConfigDict) -> float:
    # The default is for variants without this key, and for runs stored before it existed.
    period: float = config.get("angle_period", 0.0)
    return period


def _get_test_degradations(config: ConfigDict) -> list[ParameterValues]:
    """Transposes the lists of `config.test` into rows. A list of one value is broadcast."""
    columns = config.test.to_dict()
    try:
        rows = np.column_stack(np.broadcast_arrays(*columns.values()))
    except ValueError:
        lengths = {name: np.size(values) for name, values in columns.items()}
        raise UsageError(
            f"config.data.test must have lists of equal length or of length 1, got {lengths}."
        ) from None
    return [dict(zip(columns, row, strict=True)) for row in rows.tolist()]
