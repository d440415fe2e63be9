"""The interface between a model and users' files: preprocessing and postprocessing."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .data.sources import Batch

type SideValues = Mapping[str, Any]
"""Side values by name, as a user gives them: numbers, text, maps or paths of `.npy` maps."""

type SideParser = Callable[[SideValues], NDArray[np.float64] | None]
type SampleLoader = Callable[[Path], Batch]


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The inputs that a model accepts.

    Attributes:
      image_shape: (height, width, channels) of one image; the default size of an export.
      side_map_shape: the spatial shape of that image's side map, or () for a side vector.
      tile_size: for an image-to-image model, the longest side that it processes at a time.
      accepts_side_maps: with `tile_size`, whether side values may vary over the image. The model
        then receives them for each pixel of a tile, as [B, H, W, Z].
      validate_side: raises `UsageError` for side values that the model does not support.
      extract_features: a frozen network from images to the model's inputs. The task's dataset
        already holds its outputs.
      verify_estimate: for an image-to-image model, whether an image [H, W, C] supports its
        estimated side values. If not, the output is that image, unchanged.
    """

    image_shape: tuple[int, ...]
    side_map_shape: tuple[int, ...] = ()
    tile_size: int | None = None
    accepts_side_maps: bool = False
    validate_side: Callable[[Mapping[str, float]], None] | None = None
    extract_features: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    verify_estimate: Callable[[NDArray[Any], Mapping[str, float]], bool] | None = None


class FormattedOutput(NamedTuple):
    """One sample's columns of `predictions.csv`, and any image and array to save.

    A uint8 `image` is saved as it is. A float one, from 0 to 1, is saved with the bit depth, alpha
    and EXIF of the input file.
    """

    columns: Mapping[str, float | str]
    image: NDArray[np.uint8] | NDArray[np.float32] | None = None
    array: NDArray[np.float32] | None = None


class Predictor[Output](Protocol):
    """The steps before and after the model in `predict`. `Output` is one sample's result."""

    @property
    def input_spec(self) -> InputSpec: ...

    @property
    def output_suffixes(self) -> tuple[str, ...]:
        """The files written for each sample: ".png" for an image, and ".npy" for an array."""

    def create_loader(
        self, side: SideValues, parse_side: SideParser, **options: Any
    ) -> SampleLoader:
        """Validates `side` and `options`, and returns a function from a file to a sample.

        A sample has "image", "side" and whatever `postprocess` needs. "side" is in its original
        units, or None for the estimator to supply it. `parse_side` is the default conversion.
        """

    def postprocess(self, outputs: Any, sample: Batch) -> Output:
        """Converts the model's outputs for a loaded sample, or for one of the test split."""

    def format_output(self, output: Output) -> FormattedOutput: ...
