"""Reads CityUHK-X and its derivative CityUHK-X-BEV: one HDF5 file for each camera."""

import functools
import math
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike, NDArray

from acnn_jax.data.splits import draw_splits
from acnn_jax.errors import UsageError

from ..common.density.maps import Floats
from .frames import Camera, CountingDataset, Frame, split_validation
from .pinhole import FIELD_OF_VIEW, Pinhole

_SPLIT_SEED = 30  # With NumPy's legacy generator, this gives CityUHK-X-BEV's official split.
_TEST_FRACTIONS = {"CityUHK-X": 12 / 55, "CityUHK-X-BEV": 8 / 51}
_KNOWN_KEY_PREFIXES = ("images", "filenames", "roi_mask", "camera_")


def read_cityuhk(directory: Path, points_key: str) -> CountingDataset:
    """Reads either release. `points_key` is `config.data.dots_key`."""
    scenes, is_bev = [], False
    for path in sorted(directory.glob("scene_*.h5")):
        try:
            with h5py.File(path) as file:
                is_bev = "head_annotation" in file
                scenes.append(
                    _read_bev_scene(path, file) if is_bev else _read_scene(path, file, points_key)
                )
        except (OSError, KeyError, ValueError) as error:
            raise UsageError(f"Cannot read {path}: {error}") from None
    if len(scenes) < 3:
        raise UsageError(
            f"{directory} must have at least 3 scenes, one for each split, got {len(scenes)}."
        )
    name = "CityUHK-X-BEV" if is_bev else "CityUHK-X"
    test_count = max(round(len(scenes) * _TEST_FRACTIONS[name]), 1)
    train_indices, test_indices = draw_splits(
        range(len(scenes)), [len(scenes) - test_count], np.random.RandomState(_SPLIT_SEED)
    )
    train, validation, test = (
        [frame for index in sorted(indices) for frame in scenes[index]]
        for indices in (*split_validation(train_indices), test_indices)
    )
    return CountingDataset(name, train, validation, test, is_metric=True)


def _read_scene(path: Path, file: h5py.File, points_key: str) -> list[Frame]:
    candidates = [key for key in file if not key.startswith(_KNOWN_KEY_PREFIXES)]
    if points_key not in candidates and (points_key or len(candidates) != 1):
        raise UsageError(
            f"config.data.dots_key must name the head annotations in {path}, "
            f"one of {candidates}, got {points_key!r}."
        )
    points_key = points_key or candidates[0]
    annotations, image_count = file[points_key], len(file["images"])
    if isinstance(annotations, h5py.Group):
        annotations = [annotations[name] for name in file["filenames"]]
    if len(annotations) != image_count:
        raise ValueError(
            f"{points_key} must have {image_count} entries, one per image, got {len(annotations)}."
        )
    padded = [np.asarray(points, np.float64) for points in annotations]
    if invalid_shapes := [points.shape for points in padded if points.shape[1:] != (2,)]:
        raise ValueError(f"{points_key} must have [N, 2] for each image, got {invalid_shapes[0]}.")
    fov = _read_scalar(file.get("camera_vertical_fov", FIELD_OF_VIEW))
    camera = _read_camera(file, "images", _read_scalar(file["camera_angle"]), fov)
    points_by_frame = [points[np.isfinite(points).all(1)] for points in padded]
    return _create_frames(path, "images", points_by_frame, camera)


def _read_bev_scene(path: Path, file: h5py.File) -> list[Frame]:
    fov = 2 * math.degrees(math.atan(file["image"].shape[2] / 2 / _read_scalar(file["camera_fv"])))
    camera = _read_camera(file, "image", -math.degrees(_read_scalar(file["camera_angle"])), fov)
    counts = np.ravel(file["num_annotations"]).astype(int)
    annotations = zip(file["head_annotation"][()], counts, strict=True)
    points_by_frame = [padded[:2, :count].T for padded, count in annotations]
    return _create_frames(path, "image", points_by_frame, camera)


def _read_camera(file: h5py.File, images_key: str, angle: float, fov: float) -> Camera:
    shape, masks = file[images_key].shape[2:], file["roi_mask"]
    pinhole = Pinhole(shape, angle, _read_scalar(file["camera_height"]), fov)
    return Camera(masks[(0,) * (masks.ndim - 2)] > 0, pinhole.to_camera().side)


def _create_frames(
    path: Path, images_key: str, points_by_frame: list[Floats], camera: Camera
) -> list[Frame]:
    return [
        Frame(
            name=f"{path}, image {index}",
            read_pixels=functools.partial(_read_pixels, path, images_key, index),
            points=points,
            camera=camera,
        )
        for index, points in enumerate(points_by_frame)
    ]


def _read_pixels(path: Path, images_key: str, index: int) -> NDArray[np.uint8]:
    with h5py.File(path) as file:
        return np.asarray(np.moveaxis(file[images_key][index], 0, -1), np.uint8)


def _read_scalar(values: ArrayLike) -> float:
    """Returns a camera parameter, which a file may repeat for each image."""
    return float(np.ravel(values)[0])
