"""Builds the training loop's `Dataset` from a data source and a config."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from acnn_jax.data.sources import Dataset, DatasetInfo, Source, compute_fingerprint
from acnn_jax.errors import UsageError
from acnn_jax.side import SideEncoding

from ..common.density.maps import Floats
from .frames import Camera, CountingDataset, CountingFacts, Frame
from .models import CountingModel
from .patches import PatchNet
from .preprocessing import FramePreprocessor, ScaledCamera, ScaledFrame
from .readers import read_dataset
from .ridge import PatternRidge
from .samples import Augmentation, CropSource, StripSource, WholeFrameSource
from .scene import compute_signature

# Bounds on a Gaussian that scales with the perspective, as multiples of `config.data.sigma`.
_MIN_SIGMA_FACTOR, _MAX_SIGMA_FACTOR = 0.25, 4.0
_log = logging.getLogger(__name__)


def load_data(
    config: ConfigDict,
    model: CountingModel,
    source: str,
    info: DatasetInfo[CountingFacts] | None = None,
) -> Dataset[CountingFacts]:
    """Loads `source`. `info` describes the training data of a run to be evaluated on it."""
    dataset = read_dataset(source, config)
    if info and "perspective" in config.side:
        dataset = _match_perspective_units(dataset, info, is_rendered=not source)
    for split_name, split in (("training", dataset.train), ("test", dataset.test)):
        if not split:
            raise UsageError(f"{dataset.name} has too few frames: its {split_name} split is empty.")
    frames = dataset.frames
    if outside_count := sum(len(frame.points) - len(frame.points_in_image) for frame in frames):
        _log.info(
            "%s: %d points are outside their images and are not counted.",
            dataset.name,
            outside_count,
        )

    scaler = _FrameScaler(config, dataset, isinstance(model, PatchNet) and model.normalize_patches)
    train, validation, test = (list(map(scaler.scale_frame, split)) for split in dataset.splits)
    facts = CountingFacts(
        name=dataset.name, scale=scaler.preprocessor.scale, metres=dataset.is_metric
    )
    if len({frame.camera for frame in frames}) == 1:
        facts["camera"] = frames[0].camera.to_json()
        facts["scene"] = compute_signature(dataset.train)
    fingerprint = compute_fingerprint(
        *(frame.points for frame in frames),
        *(split[0].read_pixels() for split in dataset.splits if split),
    )
    return Dataset(
        name=dataset.name,
        fingerprint=fingerprint,
        side=scaler.encoding,
        train=_create_training_source(config, model, train, scaler),
        validation=WholeFrameSource(validation, model.stride),
        test=WholeFrameSource(test, model.stride),
        facts=facts,
    )


def load_signature(config: ConfigDict, facts: CountingFacts) -> list[int] | None:
    """Returns the run's scene signature: as stored, or else from its data, if that still exists."""
    if "scene" in facts or not config.source:
        return facts.get("scene")
    try:
        frames = read_dataset(config.source, config).train
        stored_region = Camera.from_json(facts["camera"]).region
        is_same_camera = frames and np.array_equal(frames[0].camera.region, stored_region)
        return compute_signature(frames) if is_same_camera else None
    except UsageError:
        return None


def _match_perspective_units(
    dataset: CountingDataset, info: DatasetInfo[CountingFacts], is_rendered: bool
) -> CountingDataset:
    """Scales a rendered dataset's perspective to the training mean, if their units differ.

    Two datasets share a unit only if it is pixels per meter. A mismatch in real data is an error.
    """
    training_name = info.facts["name"]
    if dataset.name == training_name or (dataset.is_metric and info.facts["metres"]):
        return dataset
    if not is_rendered:
        raise UsageError(
            f"perspective must be in the units of {training_name}, got those of {dataset.name}."
        )
    training_mean = info.side.columns[info.side.names.index("perspective")].mean

    @functools.cache
    def rescale_perspective(camera: Camera) -> Camera:
        perspective = camera.side["perspective"]
        rescaled = perspective * training_mean / float(np.mean(perspective))
        return dataclasses.replace(camera, side={**camera.side, "perspective": rescaled})

    train, validation, test = (
        [dataclasses.replace(frame, camera=rescale_perspective(frame.camera)) for frame in split]
        for split in dataset.splits
    )
    name = f"{dataset.name}, with {training_name}'s mean perspective"
    return CountingDataset(name, train, validation, test)


def _create_training_source(
    config: ConfigDict, model: CountingModel, frames: list[ScaledFrame], scaler: _FrameScaler
) -> Source:
    if isinstance(model, PatternRidge):
        return WholeFrameSource(frames, model.stride)
    frames = [frame for frame in frames if frame.camera.region.any()]
    zoom_frame = functools.cache(lambda frame, zoom: scaler.scale_frame(frame.original, zoom))
    augmentation = Augmentation(config.zooms, zoom_frame, config.jitter)
    if isinstance(model, PatchNet):
        return StripSource(
            frames,
            layout=model.layout,
            patch_count=config.strip,
            bands=config.bands,
            compute_patch_scale=scaler.compute_patch_scale if model.normalize_patches else None,
            augmentation=augmentation,
        )
    return CropSource(
        frames,
        crop_shape=tuple(config.crop),
        stride=model.stride,
        bands=config.bands,
        augmentation=augmentation,
    )


class _FrameScaler:
    """Fits the side encoding and creates `ScaledFrame`s, with one `ScaledCamera` for each zoom."""

    def __init__(
        self, config: ConfigDict, dataset: CountingDataset, normalize_patches: bool
    ) -> None:
        scale = config.scale or dataset.scale
        self.preprocessor = FramePreprocessor(scale, config.colour, tuple(config.side))
        self._config, self._get_scaled_camera = config, functools.cache(self._scale_camera)
        self._training_cameras = list(dict.fromkeys(frame.camera for frame in dataset.train))
        self.encoding = SideEncoding.fit(
            {name: self._collect_training_values(name) for name in config.side}
        )
        # The perspective at which a Gaussian's standard deviation is `config.sigma`.
        self._unit_perspective = (
            np.mean(self._collect_training_values("perspective")) if config.scaled_sigma else 1.0
        )
        if normalize_patches:
            # This encoding makes the encoded perspective the downscaling factor of a patch.
            (column,) = self.encoding.columns
            self._unit_perspective = max(column.low, column.high / _MAX_SIGMA_FACTOR**2)
            column = dataclasses.replace(column, mean=0, scale=self._unit_perspective)
            self.encoding = SideEncoding((column,))

    def scale_frame(self, frame: Frame, zoom: float = 1.0) -> ScaledFrame:
        preprocessor = dataclasses.replace(self.preprocessor, scale=self.preprocessor.scale * zoom)
        camera = self._get_scaled_camera(frame.camera, preprocessor, zoom)
        return ScaledFrame(frame, camera, preprocessor)

    def compute_patch_scale(self, side: Floats) -> float:
        return float(self.encoding.encode(side)[0])

    def _scale_camera(
        self, camera: Camera, preprocessor: FramePreprocessor, zoom: float
    ) -> ScaledCamera:
        side = {
            name: values * zoom if name == "perspective" else values
            for name, values in camera.side.items()
        }
        camera = dataclasses.replace(camera, side=side)
        factors: Floats = np.ones(1)
        if self._config.scaled_sigma:
            perspective = preprocessor.compute_side_map(camera, "perspective")[:, 0]
            factors = perspective / self._unit_perspective
            factors = factors.clip(_MIN_SIGMA_FACTOR, _MAX_SIGMA_FACTOR)
        return ScaledCamera(
            original=camera,
            region=preprocessor.resize_region(camera),
            side_map=preprocessor.stack_side_maps(camera),
            sigmas=self._config.sigma * factors,
            # The default is for run directories that were stored without this key.
            renormalize=self._config.get("renormalize", True),
        )

    def _collect_training_values(self, name: str) -> Sequence[float]:
        """Returns the side value `name` on each row of each training camera's region."""
        values: list[float] = []
        for camera in self._training_cameras:
            in_region = np.asarray(self.preprocessor.resize_region(camera).any(1))
            by_row = self.preprocessor.compute_side_map(camera, name)[:, 0]
            values += np.broadcast_to(by_row, len(in_region))[in_region].tolist()
        return values
