"""`acnn export`: a trained model as a program that needs only JAX or an ONNX runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from acnn_jax import export as exporters
from acnn_jax.errors import UsageError
from acnn_jax.inference.model import TrainedModel
from acnn_jax.predictor import SideValues
from acnn_jax.surgery import freeze
from acnn_jax.variables import Variables

from .runs import load_model

FORMATS = "stablehlo", "onnx"


def export(
    model: str | Path,
    out: str | Path,
    side: SideValues | None = None,
    config: str | None = None,
    size: tuple[int, int] | None = None,
    format: str = "stablehlo",
) -> Path:
    """Writes a model as StableHLO, with its weights as safetensors, or as ONNX.

    The StableHLO program takes the weights, images, and side values in their original units. With
    `side`, or for a static model, it is frozen and takes only the first two. An ONNX model is
    always frozen, and takes only images.

    Args:
      model, config: as in `load_model`.
      out: the output directory.
      side: the side values at which to freeze the model.
      size: the images' (height, width). By default the model's own, or any size for an
        image-to-image model in ONNX.
      format: "stablehlo" or "onnx".

    Returns:
      The output directory.

    Example:
      >>> export("deblur", "frozen", {"radius": 7}, size=(480, 640))  # doctest: +SKIP
      >>> export("motion", "frozen", {"length": 9, "angle": 30}, format="onnx")  # doctest: +SKIP
    """
    if format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, got {format!r}.")
    trained = load_model(model, config)
    network, encoding = trained.task.model, trained.side
    if trained.input_spec.extract_features:
        raise UsageError("A model on a backbone's features cannot be exported.")
    image_shape, side_map_shape = _get_input_shapes(trained, size)
    metadata = {"side": encoding.to_json(), "facts": trained.info.facts}
    example = np.zeros((1, *image_shape), np.float32)
    trained.check_weights(example, np.zeros((1, *side_map_shape, encoding.width), np.float32))

    if (side_vector := trained.parse_side_vector(side)) is None:
        if format == "onnx":
            flags = " ".join(f"--side={name}=VALUE" for name in encoding.names)
            raise UsageError(f"Only a frozen model can be exported as ONNX. Pass {flags}.")

        def apply_adaptive(variables: Variables, images: Array, side_values: Array) -> Any:
            return network.apply(variables, images, encoding.encode_array(side_values), train=False)

        shapes = image_shape, (*side_map_shape, len(encoding.names))
        return exporters.export(apply_adaptive, trained.variables, shapes, out, metadata)

    frozen, frozen_variables = freeze(
        network, trained.variables, example, encoding.encode(side_vector), train=False
    )

    def apply_frozen(variables: Variables, images: Array) -> Any:
        return frozen.apply(variables, images, train=False)

    metadata["frozen_at"] = encoding.row_to_dict(side_vector) if side else {}
    if format == "stablehlo":
        return exporters.export(apply_frozen, frozen_variables, [image_shape], out, metadata)
    accepts_any_size = size is None and trained.input_spec.tile_size is not None
    shape: Sequence[int | str] = (
        ("height", "width", image_shape[-1]) if accepts_any_size else image_shape
    )
    return exporters.export_onnx(apply_frozen, frozen_variables, shape, out, metadata)


def _get_input_shapes(
    model: TrainedModel, size: tuple[int, int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns one image's shape and its side map's; without a predictor, a test sample's."""
    if model.task.predictor:
        image_shape, map_shape = model.input_spec.image_shape, model.input_spec.side_map_shape
    else:
        sample = model.load_data().test.batch(np.zeros(1, np.intp), np.random.default_rng(0))
        image_shape, map_shape = sample["image"].shape[1:], sample["side"].shape[1:-1]
    if size is None:
        return image_shape, map_shape
    map_shape = tuple(1 if old == 1 else new for old, new in zip(map_shape, size, strict=False))
    return (*size, image_shape[-1]), map_shape
