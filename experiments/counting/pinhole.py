"""A pinhole camera above a ground plane.

World points are (right, forward, up) in meters, from the ground below the camera.
"""

import dataclasses
import math

import numpy as np

from ..common.density.maps import Floats
from .frames import Camera

FIELD_OF_VIEW = 44.6  # CityUHK-X's vertical field of view, in degrees.


@dataclasses.dataclass(frozen=True)
class Pinhole:
    """`angle` is the tilt in degrees, negative when looking down, and `height` is in meters."""

    shape: tuple[int, ...]
    angle: float
    height: float
    fov: float = FIELD_OF_VIEW

    @property
    def focal_length(self) -> float:
        return self.shape[0] / 2 / math.tan(math.radians(self.fov) / 2)

    def compute_perspective(self, y: Floats) -> Floats:
        """Returns the pixels per meter at the ground in image row `y`; 0 above the horizon."""
        sine, cosine = self._tilt_sine_and_cosine
        axis_offset = y - self.shape[0] / 2
        return np.maximum(self.focal_length * sine + axis_offset * cosine, 0) / self.height

    def project_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Returns the image (x, y) of `points` [..., 3], and the pixels per meter at each depth."""
        sine, cosine = self._tilt_sine_and_cosine
        right, forward, up = np.moveaxis(points, -1, 0)
        down = self.height - up
        scale = self.focal_length / (forward * cosine + down * sine)
        offsets = np.stack([right, down * cosine - forward * sine], -1) * scale[..., None]
        return offsets + np.array(self.shape[::-1]) / 2, scale

    def backproject_to_ground(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Returns the ground's (right, forward) at the image point (x, y), below the horizon."""
        sine, cosine = self._tilt_sine_and_cosine
        scale = self.compute_perspective(y)
        forward = (self.focal_length * cosine - (y - self.shape[0] / 2) * sine) / scale
        return (x - self.shape[1] / 2) / scale, forward

    def to_camera(self) -> Camera:
        perspective = self.compute_perspective(np.arange(self.shape[0])[:, None] + 0.5)
        return Camera.from_shape(
            self.shape, {"angle": self.angle, "height": self.height, "perspective": perspective}
        )

    @property
    def _tilt_sine_and_cosine(self) -> tuple[float, float]:
        depression = -math.radians(self.angle)
        return math.sin(depression), math.cos(depression)
