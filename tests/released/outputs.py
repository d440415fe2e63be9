"""Computes the outputs of a stored run, with the public API of the release or any later version.

The runs refer to `data/` and `BACKBONE_FILE` relative to the working directory.
"""

import csv
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from acnn_jax import experiments

FIXTURES = Path(__file__).resolve().parent / "format1"
BACKBONE_FILE = "resnet18.safetensors"


def read_json(path):
    return json.loads(path.read_bytes())


def compute_model_outputs(model, inputs):
    """Calls `model` on one seeded image of `inputs["shape"]`, with `inputs["side"]`."""
    # Unlike `default_rng`, `RandomState` has the same stream in every NumPy version.
    images = np.random.RandomState(0).random_sample((1, *inputs["shape"])).astype(np.float32)
    outputs = model(images, inputs["side"])
    results = {"outputs": outputs["density"] if isinstance(outputs, dict) else outputs}
    if inputs.get("estimate_side"):
        results["estimated_side"] = model.estimate_side(images)
    return {name: np.array(array, order="C") for name, array in results.items()}


def compute_predictions(run_directory, inputs):
    """Returns the rows of predictions.csv for `inputs["files"]`, with numbers as floats."""
    table = experiments.predict(run_directory, inputs["files"], "predictions", inputs["side"])
    with table.open(newline="") as file:
        return [{k: parse_cell(v) for k, v in row.items()} for row in csv.DictReader(file)]


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def write_backbone_weights(path):
    """Writes random ResNet-18 weights with timm's names. Transfer runs store the file's digest."""
    rng, arrays = np.random.RandomState(0), {}

    def draw_weights(*shape):
        scale = np.float32(1 / (48 * np.sqrt(np.prod(shape[1:]))))
        return rng.randint(-100, 101, shape, np.int8) * scale

    def add_layer(conv, norm, output_count, input_count, size):
        arrays[f"{conv}.weight"] = draw_weights(output_count, input_count, size, size)
        for name, value in (("weight", 1), ("running_var", 1), ("bias", 0), ("running_mean", 0)):
            arrays[f"{norm}.{name}"] = np.full(output_count, value, np.float32)

    add_layer("conv1", "bn1", 64, 3, 7)
    for stage, block in np.ndindex(4, 2):
        prefix, width = f"layer{stage + 1}.{block}", 64 << stage
        input_count = width // 2 if stage and not block else width
        add_layer(f"{prefix}.conv1", f"{prefix}.bn1", width, input_count, 3)
        add_layer(f"{prefix}.conv2", f"{prefix}.bn2", width, width, 3)
        if input_count != width:
            add_layer(f"{prefix}.downsample.0", f"{prefix}.downsample.1", width, input_count, 1)
    arrays |= {"fc.weight": draw_weights(1000, 512), "fc.bias": np.zeros(1000, np.float32)}
    safetensors.numpy.save_file(arrays, path)
