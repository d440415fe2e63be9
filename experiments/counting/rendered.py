"""Synthetic crowds, rendered for pinhole cameras over CityUHK-X's ranges of tilt and height.

A person is a set of 3-D capsules, so the silhouette depends on the tilt and on the position in the
image. The painter's algorithm handles occlusion. Every frame is a function of a seed.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..common.density.maps import Floats, select_points_in_image
from .frames import CountingDataset, Frame, split_validation
from .pinhole import Pinhole

FRAME_SHAPE = (384, 512)
ANGLE_RANGE, HEIGHT_RANGE = (-65.0, -10.0), (2.2, 16.0)
TRAINING_CAMERA_COUNT, TEST_CAMERA_COUNT = 43, 12

_MIN_PERSPECTIVE = 8.0  # In pixels per meter. No object is farther away.
_MIN_SPACING = 0.55  # Between people, in meters.
_SUPERSAMPLING = 2
_TROUSERS, _SHIRT, _SKIN, _HAIR = range(4)
# Columns: both endpoints as (right, forward, up), the radius, the first endpoint's swing when
# walking, and the palette index.
_BODY_PARTS = np.array(
    [
        [-0.10, 0, 0.07, -0.09, 0, 0.90, 0.075, 1.0, _TROUSERS],
        [0.10, 0, 0.07, 0.09, 0, 0.90, 0.075, -1.0, _TROUSERS],
        [-0.26, 0, 0.82, -0.21, 0, 1.40, 0.045, -0.6, _SHIRT],
        [0.26, 0, 0.82, 0.21, 0, 1.40, 0.045, 0.6, _SHIRT],
        [-0.06, 0, 0.98, -0.08, 0, 1.34, 0.12, 0, _SHIRT],
        [0.06, 0, 0.98, 0.08, 0, 1.34, 0.12, 0, _SHIRT],
        [0, 0.02, 1.57, 0, 0.02, 1.60, 0.09, 0, _SKIN],
        [0, -0.01, 1.63, 0, -0.01, 1.64, 0.09, 0, _HAIR],
    ]
)
_HEAD_INDEX = 6  # In _BODY_PARTS.


def create_rendered_dataset(frame_count: int) -> CountingDataset:
    """Creates `frame_count` frames for each training camera, and a sixth as many for the others."""

    def create_split(seeds: Sequence[int], count: int) -> list[Frame]:
        return [frame for seed in seeds for frame in _Scene(seed).create_frames(count)]

    train_seeds, validation_seeds = split_validation(range(TRAINING_CAMERA_COUNT))
    test_seeds = range(TRAINING_CAMERA_COUNT, TRAINING_CAMERA_COUNT + TEST_CAMERA_COUNT)
    held_out_count = -(-frame_count // 6)
    return CountingDataset(
        name="Rendered scenes",
        train=create_split(train_seeds, frame_count),
        validation=create_split(validation_seeds, held_out_count),
        test=create_split(test_seeds, held_out_count),
        is_metric=True,
    )


@dataclasses.dataclass(frozen=True)
class Capsules:
    """N objects of P parts: `endpoints` [N, P, 2, 3], `radii` [N, P] and RGB `colors` [N, P, 3]."""

    endpoints: Floats
    radii: Floats
    colors: Floats


class _Scene:
    """One camera, with its ground texture and posts."""

    def __init__(self, seed: int) -> None:
        self._seed, rng = seed, np.random.default_rng([seed, 0])
        angle, height = rng.uniform(*ANGLE_RANGE), np.exp(rng.uniform(*np.log(HEIGHT_RANGE)))
        self._pinhole = Pinhole(FRAME_SHAPE, round(angle, 1), round(float(height), 1))
        self._crowd_size = rng.uniform(20, 90)
        self._posts = _create_posts(self._sample_positions(int(rng.integers(2, 12)), rng), rng)

    def create_frames(self, count: int) -> list[Frame]:
        camera, frames = self._pinhole.to_camera(), []
        for index in range(count):
            rng = np.random.default_rng([self._seed, 1, index])
            max_people = int(self._crowd_size * rng.uniform(0.2, 1.3)) + 1
            people = create_people(self._sample_positions(max_people, rng), rng)
            heads, _ = self._pinhole.project_points(people.endpoints[:, _HEAD_INDEX, 1])
            frame = Frame(
                name=f"camera {self._seed}, frame {index}",
                read_pixels=functools.partial(self._render_frame, people, index),
                points=select_points_in_image(heads, FRAME_SHAPE),
                camera=camera,
            )
            frames.append(frame)
        return frames

    def _render_frame(self, people: Capsules, index: int) -> NDArray[np.uint8]:
        image = self._background.copy()
        draw_capsules(image, self._pinhole, people, self._posts)
        rng = np.random.default_rng([self._seed, 2, index])
        noise = 3 * rng.standard_normal((*FRAME_SHAPE, 1), np.float32)
        pixels = np.asarray(image.reduce(_SUPERSAMPLING)) * np.float32(rng.uniform(0.75, 1.1))
        return np.asarray((pixels + noise).clip(0, 255), np.uint8)

    def _sample_positions(self, max_count: int, rng: np.random.Generator) -> Floats:
        """Returns ground positions that project into the image or slightly below it."""
        y = rng.uniform(0, 1.15 * FRAME_SHAPE[0], max_count)
        y = y[self._pinhole.compute_perspective(y) >= _MIN_PERSPECTIVE]
        x = rng.uniform(0, FRAME_SHAPE[1], len(y))
        positions = np.column_stack(self._pinhole.backproject_to_ground(x, y))
        too_close = np.linalg.norm(positions[:, None] - positions, axis=-1) < _MIN_SPACING
        return positions.compress(~np.tril(too_close, -1).any(1), 0)

    @functools.cached_property
    def _background(self) -> Image.Image:
        """Ground tiles of random size and orientation, with noise. Contrast falls with distance."""
        rng = np.random.default_rng([self._seed, 3])
        y, x = np.indices(FRAME_SHAPE) + 0.5
        perspective = self._pinhole.compute_perspective(y)
        y = np.maximum(y, y[perspective > 1].min())
        right, forward = self._pinhole.backproject_to_ground(x, y)
        rotated = (right + 1j * forward) * np.exp(1j * rng.uniform(0, np.pi))
        positions, noise = np.stack([rotated.real, rotated.imag]), rng.normal(size=(64, 64))
        texture = sum(
            rng.uniform(2, 16)
            * scipy.ndimage.map_coordinates(noise, positions / size, order=order, mode="grid-wrap")
            for size, order in ((rng.uniform(0.3, 2), 0), (0.25, 1), (3.0, 1))  # Sizes in meters.
        )
        color = rng.uniform(70, 190) + rng.normal(0, 12, 3)
        pixels = color + (texture * np.minimum(perspective / _MIN_PERSPECTIVE, 1))[..., None]
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        return image.resize((_SUPERSAMPLING * FRAME_SHAPE[1], _SUPERSAMPLING * FRAME_SHAPE[0]))


def create_people(positions: Floats, rng: np.random.Generator) -> Capsules:
    """Creates walking people at `positions` [N, 2], with random sizes, headings and colors."""
    count = len(positions)
    size, heading = rng.uniform(0.88, 1.08, (count, 1, 1)), rng.uniform(0, 2 * np.pi, (count, 1, 1))
    endpoints = np.tile(_BODY_PARTS[:, :6].reshape(1, -1, 2, 3), (count, 1, 1, 1))
    endpoints[:, :, 0, 1] += rng.uniform(-0.3, 0.3, (count, 1)) * _BODY_PARTS[:, 7]
    horizontal = (endpoints[..., 0] + 1j * endpoints[..., 1]) * size * np.exp(1j * heading)
    horizontal += (positions[:, 0] + 1j * positions[:, 1])[:, None, None]
    palette = rng.uniform(20, 200, (count, 4, 1)) + rng.normal(0, 25, (count, 4, 3))
    palette[:, _SKIN] = rng.uniform(0.4, 1, (count, 1)) * [235, 190, 160]
    palette[:, _HAIR] = rng.uniform(0.05, 0.6, (count, 1)) ** 2 * [255, 220, 180] + 10
    brightness = rng.uniform(0.85, 1.15, (count, len(_BODY_PARTS), 1))
    return Capsules(
        endpoints=np.stack([horizontal.real, horizontal.imag, endpoints[..., 2] * size], -1),
        radii=_BODY_PARTS[:, 6] * size[:, 0],
        colors=palette[:, _BODY_PARTS[:, 8].astype(int)] * brightness,
    )


def _create_posts(positions: Floats, rng: np.random.Generator) -> Capsules:
    """Creates distractors, so that not every foreground object is a person."""
    endpoints = np.zeros((len(positions), 1, 2, 3))
    endpoints[..., :2] = positions[:, None, None]
    endpoints[:, 0, 1, 2] = rng.uniform(0.4, 1.6, len(positions))
    radii = rng.uniform(0.05, 0.25, (len(positions), 1))
    return Capsules(endpoints, radii, rng.uniform(20, 220, (len(positions), 1, 3)))


def draw_capsules(image: Image.Image, pinhole: Pinhole, *groups: Capsules) -> None:
    """Draws each capsule as a disk at each endpoint, joined by their common tangents."""
    zoom, parts = image.height / pinhole.shape[0], []
    for group in groups:
        centers, scales = pinhole.project_points(group.endpoints)
        radii = zoom * scales * group.radii[..., None]
        # Upright objects occlude each other in the order of their distance along the ground.
        distances = np.linalg.norm(group.endpoints[..., :2].mean((1, 2)), axis=-1)
        colors = group.colors.clip(0, 255).astype(int)
        for index in np.ndindex(group.radii.shape):
            z_order = -distances[index[0]], scales[index].mean()
            parts.append((z_order, zoom * centers[index] @ [1, 1j], radii[index], colors[index]))
    parts.sort(key=lambda part: part[0])
    draw = ImageDraw.Draw(image)
    for _, (start, end), (start_radius, end_radius), color in parts:
        fill, normal = tuple(color), 1j * (end - start) / (abs(end - start) + 1e-9)
        corners = [start + start_radius * normal, end + end_radius * normal]
        corners += [end - end_radius * normal, start - start_radius * normal]
        draw.polygon([(point.real, point.imag) for point in corners], fill)
        draw.circle((start.real, start.imag), start_radius, fill)
        draw.circle((end.real, end.imag), end_radius, fill)
