"""Finds and reads pretrained weights in safetensors or ONNX format. Loading executes no code."""

import functools
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict
from numpy.typing import NDArray

from ..errors import UsageError
from .imagenet import IMAGE_SIZE, LayerParams
from .registry import Network


def find_weights(source: str | Path) -> Path:
    """Returns the path of a .safetensors or .onnx file, or downloads a Hugging Face Hub model."""
    path = Path(source).expanduser()
    try:
        if path.suffix.lower() in (".safetensors", ".onnx"):
            path.stat()
            return path
        return Path(huggingface_hub.hf_hub_download(str(source), "model.safetensors"))
    except (OSError, ValueError) as error:
        raise _create_load_error(source, error) from None
    except (httpx2.RequestError, RuntimeError) as error:  # The Xet client raises RuntimeError.
        raise UsageError(
            f"The download of the pretrained weights {source} failed: {error}\n"
            "Check the connection, and run the command again."
        ) from None


def load_params(network: Network, source: str | Path) -> dict[str, LayerParams]:
    """Loads the pretrained parameters of a backbone.

    >>> params = load_params(ResNet18(), "timm/resnet18.a1_in1k")  # doctest: +SKIP
    >>> params["stem"]["kernel"].shape  # doctest: +SKIP
    (7, 7, 3, 64)

    Args:
      network: an instance of `VGG16`, `ResNet18` or `AlexNet`.
      source: a model name on the Hugging Face Hub, or the path of a .safetensors or .onnx file.

    Returns:
      The "params" collection of `network`, as float32 NumPy arrays.

    Raises:
      UsageError: if `source` cannot be read, or does not match `network`.
    """
    mismatch = f"{source} does not contain {type(network).__name__}'s ImageNet weights"
    try:
        params = network.import_params(read_weights(source))
    except KeyError as error:
        raise UsageError(f"{mismatch}: the array {error} is missing.") from None
    _, variable_shapes = infer_shapes(network)
    for (layer, name), expected in flatten_dict(variable_shapes["params"]).items():
        if (shape := params[layer][name].shape) != expected.shape:
            raise UsageError(
                f"{mismatch}: {layer}/{name} must have shape {expected.shape}, got {shape}."
            )
    return dict(jax.tree.map(lambda array: np.asarray(array, np.float32), params))


@functools.cache
def infer_shapes(network: Network) -> tuple[dict[str, jax.ShapeDtypeStruct], dict[str, Any]]:
    """Returns `(output_shapes, variable_shapes)` of `network` for one 224x224 RGB image."""
    image = jax.ShapeDtypeStruct((1, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    output_shapes, variable_shapes = jax.eval_shape(
        lambda x: network.init_with_output(jax.random.key(0), x), image
    )
    return output_shapes, variable_shapes


def read_weights(source: str | Path) -> dict[str, NDArray[Any]]:
    """Returns the arrays in the file `find_weights(source)`, by name."""
    path = find_weights(source)
    try:
        if path.suffix.lower() == ".onnx":
            return _read_onnx(path)
        return safetensors.numpy.load_file(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise _create_load_error(source, error) from None


def _read_onnx(path: Path) -> dict[str, NDArray[Any]]:
    import onnx  # Imported lazily: only AlexNet requires it.
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError as error:
        raise ValueError(error) from None
    if any(map(onnx.external_data_helper.uses_external_data, graph.initializer)):
        raise ValueError("ONNX external data is not supported.")
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


def _create_load_error(source: str | Path, error: Exception) -> UsageError:
    return UsageError(
        f"Cannot load the pretrained weights {source}: {error}\n"
        "Specify a model name on the Hugging Face Hub, or a .safetensors or .onnx file."
    )
