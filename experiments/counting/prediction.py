"""Loads users' images for inference, with the side maps and region of their camera."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acnn_jax.data.images import read_image
from acnn_jax.data.side_files import read_side_value
from acnn_jax.data.sources import Batch, DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.predictor import SideValues
from acnn_jax.side import parse_float

from ..common.density.images import (
    format_size,
    has_same_aspect_ratio,
    pad_to_bucket,
    to_float_image,
)
from ..common.density.maps import Floats
from ..common.density.masks import Mask, check_mask_shape
from .frames import Camera, CountingFacts
from .pinhole import Pinhole
from .preprocessing import FramePreprocessor
from .scene import MIN_SIMILARITY, compute_similarity

MAX_PIXELS = 2**24  # At the network's input size.

_GEOMETRY_RANGES = {"angle": (-90, 0), "height": (0, 10_000), "fov": (0, 180)}
_TRAINING_CAMERA_FLAG = "--side=camera=training"


class FrameLoader:
    """Loads images from the camera that `side` describes, or else from the training camera.

    An image must show the training camera's scene, unless `side` is {"camera": "training"}. For a
    model that needs no side values, `mask` describes another camera.
    """

    def __init__(
        self,
        info: DatasetInfo[CountingFacts],
        color: bool,
        side: SideValues,
        mask: Mask | None,
        get_signature: Callable[[], Sequence[int] | None],
    ) -> None:
        self._facts, self._encoding, self._mask = info.facts, info.side, mask
        self._preprocessor = FramePreprocessor(info.facts["scale"], color, info.side.names)
        self._required_names = set(info.side.names) - {"row"}
        self._get_signature = get_signature
        self._skips_scene_check = "camera" in side and "camera" in info.facts
        if self._skips_scene_check:
            if len(side) > 1 or side["camera"] != "training":
                raise UsageError(f"camera must be 'training' and the only side value, got {side}.")
            side = {}
        camera_json = None if side else info.facts.get("camera")
        self._training_camera = Camera.from_json(camera_json) if camera_json else None
        self._validate_side_names(list(side))
        self._side = {name: _parse_side_value(name, value) for name, value in side.items()}
        self._get_camera_inputs = functools.lru_cache(8)(self._compute_camera_inputs)

    def load_sample(self, path: Path) -> Batch:
        pixels = read_image(path, "RGB")
        try:
            camera = self._match_training_camera(pixels)
            preprocessor, inputs = self._get_camera_inputs(pixels.shape[:2], camera)
        except UsageError as error:
            raise UsageError(f"{path} is {format_size(pixels.shape)}. {error}") from None
        image = to_float_image(preprocessor.resize_frame(pixels))
        sample: Batch = inputs | {"image": image, "pixels": pixels}
        if camera:
            return sample
        image = pad_to_bucket(image)
        sizes = zip(inputs["side"].shape, image.shape[:2], strict=False)
        pad_widths = [(0, 0 if map_size == 1 else size - map_size) for map_size, size in sizes]
        side_map = np.pad(inputs["side"], [*pad_widths, (0, 0)], "edge")
        return sample | {"image": image, "side": side_map}

    def _validate_side_names(self, given: Collection[str]) -> None:
        required = self._required_names
        accepted, available, hint = set(required), set(given), ""
        if "perspective" in required:
            accepted |= set(_GEOMETRY_RANGES)
            hint = " The perspective can be computed from angle and height."
        if {"angle", "height"} <= available:
            available.add("perspective")
        if not accepted.issuperset(given):
            raise UsageError(f"side accepts only {sorted(accepted)} for this model, got {given}.")
        if required - available and self._training_camera is None:
            raise UsageError(f"side must give the camera's {sorted(required)}, got {given}.{hint}")
        if given and "perspective" in required.difference(given) and not self._facts["metres"]:
            raise UsageError(
                f"side must include perspective, got {given}. The perspective of "
                f"{self._facts['name']} is not in pixels per meter, so it cannot be computed from "
                "angle and height. Pass a map, as --side=perspective=FILE.npy."
            )

    def _match_training_camera(self, pixels: NDArray[np.uint8]) -> Camera | None:
        """Returns the training camera, or None for the user's. Refuses an image with neither."""
        camera = self._training_camera
        if camera is None or not (mismatch := self._describe_mismatch(camera, pixels)):
            return camera
        if self._required_names:
            remedy = f"its {' and '.join(sorted(self._required_names))} with --side"
        elif self._mask is None:
            remedy = "its region of interest with --region"
        else:
            return None
        raise UsageError(f"{mismatch} For another camera, pass {remedy}.")

    def _describe_mismatch(self, camera: Camera, pixels: NDArray[np.uint8]) -> str | None:
        """Returns why the training camera does not apply to `pixels`, or None if it does."""
        name, shape = self._facts["name"], camera.region.shape
        if not has_same_aspect_ratio(shape, pixels.shape):
            return f"The frames of {name} are {format_size(shape)}, a different aspect ratio."
        if self._skips_scene_check:
            return None
        if (signature := self._get_signature()) is None:
            cause = "The run has no scene signature, and its data.source is not available."
        elif (similarity := compute_similarity(signature, pixels)) < MIN_SIMILARITY:
            cause = (
                f"It does not show the scene of {name}: the similarity is {similarity:.2f}, "
                f"below {MIN_SIMILARITY}."
            )
        else:
            return None
        return f"{cause} If it is from the training camera, pass {_TRAINING_CAMERA_FLAG}."

    def _compute_camera_inputs(
        self, shape: tuple[int, int], training_camera: Camera | None
    ) -> tuple[FramePreprocessor, Batch]:
        """Returns the preprocessor for images of `shape`, and their "side" and "region"."""
        preprocessor, camera = self._preprocessor, training_camera or self._create_camera(shape)
        input_shape = preprocessor.compute_shape(camera.region.shape)
        if np.prod(input_shape) > MAX_PIXELS:
            raise UsageError(f"The limit is {MAX_PIXELS / preprocessor.scale**2:,.0f} pixels.")
        preprocessor = dataclasses.replace(preprocessor, fixed_shape=input_shape)
        if self._mask is not None:
            check_mask_shape(self._mask, camera.region.shape)
            camera = dataclasses.replace(camera, region=self._mask)
        region, side_map = preprocessor.resize_region(camera), preprocessor.stack_side_maps(camera)
        if training_camera is None:
            self._encoding.warn_out_of_range(
                np.broadcast_to(side_map, (*region.shape, side_map.shape[-1]))[region > 0]
            )
        return preprocessor, {"side": side_map, "region": region}

    def _create_camera(self, shape: tuple[int, int]) -> Camera:
        """Creates the camera that the user's side values describe."""
        names = self._encoding.names
        for name, values in self._side.items():
            sizes = zip(np.shape(values), shape, strict=False)
            if any(map_size not in (1, size) for map_size, size in sizes):
                raise UsageError(
                    f"The {name} map must broadcast to the shape {shape}, got {np.shape(values)}."
                )
        if "perspective" in names and "perspective" not in self._side:
            geometry = {name: float(value) for name, value in self._side.items()}
            return Pinhole(shape, **geometry).to_camera()
        return Camera.from_shape(shape, self._side)


def _parse_side_value(name: str, value: Any) -> float | Floats:
    """Parses a number, a string, an array or the path of a `.npy` file."""
    if name in _GEOMETRY_RANGES:
        return _parse_geometry_value(name, value)
    values = read_side_value(name, value)
    if values.ndim == 0:
        return float(values)
    if values.ndim > 2:
        raise UsageError(
            f"The {name} map must have the shape [rows] or [rows, columns], got {values.shape}."
        )
    values = values.reshape(len(values), -1)
    return values[:, :1] if (values == values[:, :1]).all() else values


def _parse_geometry_value(name: str, value: float | str) -> float:
    (low, high), parsed = _GEOMETRY_RANGES[name], float(parse_float(name, value))
    if name == "angle":
        if not low <= parsed <= high:
            raise UsageError(
                f"angle must be from {low} to {high}, got {parsed}. "
                "It is negative when the camera looks down."
            )
    elif not low < parsed < high:
        raise UsageError(f"{name} must be between {low} and {high}, exclusive, got {parsed}.")
    return parsed
