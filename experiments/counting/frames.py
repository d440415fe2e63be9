"""The records that every counting dataset is read into.

`common/density/maps.py` defines the coordinates of points.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..common.density.maps import Floats, select_points_in_image
from ..common.density.masks import Mask

type CameraSide = Mapping[str, float | Floats]
"""Side values by name. Each is a scalar, [H, 1] or [H, W]."""


class CameraJson(TypedDict):
    """`region` is run-length encoded, starting with a run of pixels outside the region."""

    shape: Sequence[int]
    region: list[int]
    side: dict[str, list[float]]


class CountingFacts(TypedDict):
    """What a run stores about its training data.

    Attributes:
      name: the dataset's name.
      scale: the factor by which frames were resized.
      metres: whether the perspective is in pixels per meter.
      camera: the camera, if the dataset has only one.
      scene: the signature of that camera's background (see `scene.py`).
    """

    name: str
    scale: float
    metres: bool
    camera: NotRequired[CameraJson]
    scene: NotRequired[list[int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Camera:
    """A mask [H, W] of the region of interest, and the side values."""

    region: Mask
    side: CameraSide

    @classmethod
    def from_shape(cls, shape: Sequence[int], side: CameraSide) -> Camera:
        """Creates a camera whose region of interest is the whole frame."""
        return cls(np.broadcast_to(True, shape), side)

    @classmethod
    def from_json(cls, content: CameraJson) -> Camera:
        run_lengths = content["region"]
        region = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)
        side = {name: np.c_[rows] for name, rows in content["side"].items()}
        return cls(region.reshape(content["shape"]), side)

    def to_json(self) -> CameraJson:
        transitions = np.flatnonzero(np.diff(self.region.ravel(), prepend=False))
        return {
            "shape": self.region.shape,
            "region": np.diff([0, *transitions, self.region.size]).tolist(),
            "side": {name: np.ravel(rows).round(6).tolist() for name, rows in self.side.items()},
        }

    def compute_band_edges(self) -> NDArray[np.intp]:
        """Returns the four row indices that bound the region's three bands of equal height."""
        rows = np.asarray(self.region.any(1))
        top, bottom = rows.argmax(), len(rows) - rows[::-1].argmax()
        return np.linspace(top, bottom, 4).round().astype(np.intp)


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """An annotated image. `read_pixels` returns RGB [H, W, 3], and `points` is [N, 2]."""

    name: str
    read_pixels: Callable[[], NDArray[np.uint8]]
    points: Floats
    camera: Camera

    @property
    def points_in_image(self) -> Floats:
        return select_points_in_image(self.points, self.camera.region.shape)

    @property
    def points_in_region(self) -> Floats:
        points = self.points_in_image
        columns, rows = points.astype(np.intp).T
        return points.compress(self.camera.region[rows, columns], 0)


@dataclasses.dataclass(frozen=True)
class CountingDataset:
    """The frames of a dataset's three splits.

    Attributes:
      scale: the factor by which to resize frames, unless `config.data.scale` is set.
      is_metric: whether the perspective is in pixels per meter.
    """

    name: str
    train: Sequence[Frame]
    validation: Sequence[Frame]
    test: Sequence[Frame]
    scale: float = 1.0
    is_metric: bool = False

    @property
    def splits(self) -> tuple[Sequence[Frame], Sequence[Frame], Sequence[Frame]]:
        return self.train, self.validation, self.test

    @property
    def frames(self) -> list[Frame]:
        return [*self.train, *self.validation, *self.test]


def split_validation[Item](items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """Returns `(train, validation)`, where `validation` is the last tenth of `items`."""
    train_count = len(items) - max(len(items) // 10, 1)
    return items[:train_count], items[train_count:]
