"""The predictors of models whose side values do not depend on the image's geometry."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..data.decoding import decode_image
from ..data.images import fill_transparent_pixels, get_bit_depth, to_uint8, to_unit_range
from ..data.side_files import check_map_size
from ..data.sources import Batch
from ..errors import UsageError
from ..predictor import FormattedOutput, InputSpec, SampleLoader, SideParser, SideValues

_TILE_SIZE = 384
TILED_RGB_INPUT = InputSpec((_TILE_SIZE, _TILE_SIZE, 3), tile_size=_TILE_SIZE)


class _ImagePredictor:
    def create_loader(
        self, side: SideValues, parse_side: SideParser, **options: Any
    ) -> SampleLoader:
        for name in options:
            raise UsageError(f"This model takes no {name}.")
        side_array = parse_side(side)

        def load_sample(path: Path) -> Batch:
            sample = self._read_sample(path)
            if side_array is not None:
                check_map_size(side_array, sample["image"].shape, str(path))
            return sample | {"side": side_array}

        return load_sample

    def postprocess(self, outputs: Any, sample: Batch) -> Any:
        return outputs

    def _read_sample(self, path: Path) -> Batch:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class ColumnPredictor(_ImagePredictor):
    """The predictor of a classifier or a regressor, whose results are table columns.

    Attributes:
      input_spec: the model's inputs.
      read_input: reads a file as one input of the model.
      compute_columns: converts one sample's outputs to columns of `predictions.csv`.
      get_target: returns the true label or value of one test sample, for the report's captions.

    Example:
      >>> predictor = ColumnPredictor(
      ...     InputSpec((28, 28, 1)), np.load, lambda logits: {"label": int(logits.argmax())}
      ... )
      >>> predictor.format_output(np.array([0.1, 2.0])).columns
      {'label': 1}
    """

    input_spec: InputSpec
    read_input: Callable[[Path], NDArray[Any]]
    compute_columns: Callable[[Any], Mapping[str, float | str]]
    get_target: Callable[[Batch], float | str] | None = None
    output_suffixes: ClassVar[tuple[str, ...]] = ()

    def format_output(self, output: Any) -> FormattedOutput:
        return FormattedOutput(self.compute_columns(output))

    def _read_sample(self, path: Path) -> Batch:
        return {"image": self.read_input(path)}


def compute_class_columns(
    classes: Sequence[int | str], logits: NDArray[np.floating]
) -> dict[str, float | str]:
    """Converts a classifier's outputs for one sample to columns of `predictions.csv`.

    >>> compute_class_columns(["bus", "van"], np.zeros(2))
    {'label': 'bus', 'probability': 0.5}

    Args:
      classes: the label of each logit.
      logits: [classes].

    Returns:
      The most probable "label", and its softmax "probability".
    """
    probability = 1 / np.exp(logits - logits.max(), dtype=np.float64).sum()
    return {"label": classes[int(logits.argmax())], "probability": float(probability)}


@dataclasses.dataclass(frozen=True)
class RestorationPredictor(_ImagePredictor):
    """The predictor of an image-to-image model with values from 0 to 1. It writes PNG files.

    Attributes:
      input_spec: by default RGB images of any size, processed in tiles of 384 pixels.
      read_input: reads a file as one input of the model; the outputs then have 8 bits. By default,
        each output has the bit depth, alpha and EXIF of its input.
      bit_depth: in a 16-bit file, `2**bit_depth - 1` is the model's 1. The outputs are scaled back.
        None selects it for each image, for a task that is scale-equivariant, as deblurring is.
      keeps_grayscale: whether a 16-bit grayscale input gives a grayscale output.
    """

    input_spec: InputSpec = TILED_RGB_INPUT
    read_input: Callable[[Path], NDArray[Any]] | None = None
    bit_depth: int | None = 16
    keeps_grayscale: bool = False
    output_suffixes: ClassVar[tuple[str, ...]] = (".png",)

    def postprocess(self, outputs: Any, sample: Batch) -> Any:
        if sample.get("is_grayscale"):
            outputs = outputs.mean(-1, keepdims=True).repeat(3, -1)
        return outputs * sample["output_scale"] if "output_scale" in sample else outputs

    def format_output(self, output: NDArray[np.float32]) -> FormattedOutput:
        image = to_uint8(output) if self.read_input else np.asarray(output, np.float32)
        return FormattedOutput({}, image=image)

    def _read_sample(self, path: Path) -> Batch:
        if self.read_input:
            return {"image": self.read_input(path)}
        image = decode_image(path)
        bit_depth = self.bit_depth or get_bit_depth(image.color)
        sample: Batch = {"image": to_unit_range(fill_transparent_pixels(image, bit_depth, path))}
        if image.color.dtype == np.uint16:
            sample["output_scale"] = (2**bit_depth - 1) / 65535
            sample["is_grayscale"] = self.keeps_grayscale and image.color.shape[-1] == 1
        return sample
