"""Exports a function of weights and a batch as StableHLO, which JAX alone can load, or ONNX."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import safetensors.numpy
from flax.traverse_util import unflatten_dict
from google.protobuf.message import DecodeError
from jax import Array
from jax.extend.core import InconclusiveDimensionOperation

from .errors import UsageError
from .files import lock_output_directory, write_atomically, write_json
from .onnx_converter import convert_to_onnx
from .onnx_graph import PRODUCER_NAME
from .paths import parse_local_path
from .variables import flatten_variables

PROGRAM_FILE, WEIGHTS_FILE, METADATA_FILE = "model.stablehlo", "weights.safetensors", "export.json"
ONNX_FILE = "model.onnx"
PLATFORMS = "cpu", "cuda", "tpu"


def export(
    apply: Callable[..., Any],
    variables: Mapping[str, Any],
    shapes: Sequence[Sequence[int]],
    folder: str | Path,
    about: Mapping[str, Any] | None = None,
    platforms: Sequence[str] = PLATFORMS,
) -> Path:
    """Exports `apply(variables, *inputs)` as one program for any batch size and all `platforms`.

    Args:
      apply: a function of the variables and one or more batched float32 inputs.
      variables: nested arrays, which are saved as safetensors.
      shapes: each input's shape, without the batch axis.
      folder: the output directory. Only the files of an earlier export are overwritten.
      about: metadata to store in `export.json`.
      platforms: the platforms for which the program is lowered.

    Returns:
      The output directory.

    Example:
      >>> path = export(model.apply, variables, [(28, 28, 1)], "exported")  # doctest: +SKIP
      >>> serialized = bytearray((path / "model.stablehlo").read_bytes())  # doctest: +SKIP
      >>> weights = safetensors.numpy.load_file(path / "weights.safetensors")  # doctest: +SKIP
      >>> outputs = jax.export.deserialize(serialized).call(weights, images)  # doctest: +SKIP
    """
    directory = parse_local_path(folder, "The output directory")
    _check_overwrites(directory)
    weights = flatten_variables(variables)

    def apply_to_batch(weights: dict[str, Array], *inputs: Array) -> Any:
        return _map_over_samples(apply, unflatten_dict(weights, sep="/"), *inputs)

    (batch_size,) = jax.export.symbolic_shape("batch")
    inputs = [jax.ShapeDtypeStruct((batch_size, *shape), np.float32) for shape in shapes]
    program = jax.export.export(jax.jit(apply_to_batch), platforms=platforms)(weights, *inputs)
    signature = {"inputs": [["batch", *shape] for shape in shapes], "platforms": program.platforms}
    with lock_output_directory(directory):
        write_json(directory / METADATA_FILE, {**signature, **(about or {})})
        write_atomically(directory / PROGRAM_FILE, bytes(program.serialize()))
        write_atomically(directory / WEIGHTS_FILE, safetensors.numpy.save(weights))
    return directory


def export_onnx(
    apply: Callable[..., Any],
    variables: Mapping[str, Any],
    image_shape: Sequence[int | str],
    output_directory: str | Path,
    metadata: Mapping[str, Any] | None = None,
) -> Path:
    """Exports a static network `apply(variables, images)` as `model.onnx`, for any batch size.

    The ONNX input is named "images". The output is named "output", or by the keys of a dict.

    Args:
      apply: a function of the variables and a batch of float32 images.
      variables: nested arrays, which are stored in the file.
      image_shape: the shape without the batch axis. A name such as "height" stands for any size.
      output_directory: where to write. Only the file of an earlier export is overwritten.
      metadata: values to store as JSON in the model's `metadata_props`.

    Returns:
      The output directory.

    Raises:
      UsageError: if `apply` has an unsupported operation, or requires a fixed `image_shape`.

    Example:
      >>> path = export_onnx(model.apply, variables, ("h", "w", 3), "exported")  # doctest: +SKIP
      >>> session = onnxruntime.InferenceSession(path / "model.onnx")  # doctest: +SKIP
      >>> (outputs,) = session.run(None, {"images": images})  # doctest: +SKIP
    """
    directory = parse_local_path(output_directory, "output_directory")
    _check_onnx_overwrite(directory / ONNX_FILE)
    shape = jax.export.symbolic_shape(", ".join(map(str, ["batch", *image_shape])))
    images = jax.ShapeDtypeStruct(shape, np.float32)
    apply_to_batch = jax.jit(functools.partial(_map_over_samples, apply, variables))
    try:
        apply_to_batch.eval_shape(images)
    except (InconclusiveDimensionOperation, TypeError) as error:
        if not any(isinstance(size, str) for size in image_shape):
            raise
        raise UsageError(
            f"This model requires a fixed image size, got the shape {tuple(image_shape)}. "
            "With acnn export, pass --size=HEIGHTxWIDTH."
        ) from error
    model = convert_to_onnx(apply_to_batch, {"images": images})
    onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in (metadata or {}).items()})
    with lock_output_directory(directory):
        write_atomically(directory / ONNX_FILE, model.SerializeToString())
    return directory


def _map_over_samples(
    apply: Callable[..., Any], variables: Mapping[str, Any], *inputs: Array
) -> Any:
    """Computes `apply(variables, *inputs)`, and hides the symbolic batch size from `apply`."""

    def apply_to_sample(*sample: Array) -> Any:
        return jax.tree.map(lambda y: y[0], apply(variables, *(x[None] for x in sample)))

    return jax.vmap(apply_to_sample)(*inputs)


def _check_overwrites(directory: Path) -> None:
    try:
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        metadata = None
    if isinstance(metadata, dict) and {"inputs", "platforms"} <= metadata.keys():
        return
    for name in (PROGRAM_FILE, WEIGHTS_FILE, METADATA_FILE):
        if (path := directory / name).exists():
            raise _create_overwrite_error(path)


def _check_onnx_overwrite(path: Path) -> None:
    try:
        producer_name = onnx.load_model_from_string(path.read_bytes()).producer_name
    except FileNotFoundError, NotADirectoryError:
        return
    except DecodeError:
        producer_name = ""
    if producer_name != PRODUCER_NAME:
        raise _create_overwrite_error(path)


def _create_overwrite_error(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not from an export, so is not replaced. Choose another directory."
    )
