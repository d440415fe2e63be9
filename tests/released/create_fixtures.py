"""Creates `format1/`: synthetic data, run directories of commit 7f475c7, and their outputs.

Run it with the code of that commit, from the repository root:

    release=$(mktemp -d)
    git archive 7f475c7 | tar -x -C "$release"
    mv "$release/experiments" "$release/acnn_jax/"
    PYTHONPATH="$release:tests" .venv/bin/python tests/released/create_fixtures.py [NAME ...]

Each NAME is a key of `CASES`. By default it creates the cases that have no fixture yet.
The data is committed because fingerprints depend on the bytes that the image encoders produce.
"""

import contextlib
import csv
import gzip
import json
import shutil
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy
import scipy.io
from PIL import Image
from released.outputs import (
    BACKBONE_FILE,
    FIXTURES,
    compute_model_outputs,
    compute_predictions,
    read_json,
    write_backbone_weights,
)

from acnn_jax import experiments

CHECKPOINT_STEP = 2

LOOP = {
    "steps": 4,
    "batch_size": 2,
    "micro_batch_size": 0,
    "log_every": 1,
    "evaluate_every": CHECKPOINT_STEP,
    "checkpoint_every": CHECKPOINT_STEP,
}
DIGITS = LOOP | {
    "data.source": "data/digits",
    "data.levels": (0.0, 0.4),
    "data.train_levels": (0.0, 0.4),
    "model.dense": 8,
    "model.hidden": (3, 2),
    "estimator.steps": 2,
    "estimator.batch_size": 2,
}
DECONVOLUTION = LOOP | {
    "data.source": "data/photos",
    "data.crop": 16,
    "data.test_crop": 16,
    "data.test.radius": (3.0, 5.0),
    "model.hidden": (3, 2),
}
COUNTING = LOOP | {"data.source": "data/mall", "data.scale": 1.0, "data.crop": (16, 16)}
FOLDER = LOOP | {
    "data.source": "data/table/metadata.csv",
    "data.side": "camera,hour:24",
    "data.size": 16,
    "model.width": 2,
    "model.hidden": (3, 2),
}
TRANSFER = {
    "steps": 4,
    "batch_size": 2,
    "data.source": "data/classes",
    "backbone.name": "resnet18",
    "backbone.weights": BACKBONE_FILE,
    "backbone.layers": "stage1,stage2",
    "backbone.cache": "features",
}
FOLDER_INPUTS = {"shape": (16, 16, 3), "side": {"camera": "rear", "hour": 5}}
TRANSFER_INPUTS = {"shape": (224, 224, 3), "side": None}

# The config's name, its overrides, and the inputs for which outputs are stored.
CASES = {
    "digits_paper": (
        "digits:acnn_2conv",
        DIGITS | {"model.filters": (4, 2)},
        {"shape": (28, 28, 1), "side": {"noise": 0.3}, "estimate_side": True},
    ),
    "deconvolution_paper": (
        "deconvolution:acnn",
        DECONVOLUTION
        | {"model.filters": 2, "model.taps": 5, "model.pseudo_inverse": False}
        | {"estimator.steps": 2, "estimator.trees": 2, "estimator.leaves": 4},
        {"shape": (16, 16, 3), "side": {"radius": 4.0}, "estimate_side": True},
    ),
    "deconvolution_unrolled": (
        "deconvolution:demo",
        DECONVOLUTION | {"model.widths": (2, 4), "evaluate_every": 4},
        {"shape": (16, 16, 3), "side": {"radius": 4.0}},
    ),
    # As in the default config, the checkpoint precedes the first validation.
    "counting_patch": (
        "counting:acnn_v3",
        COUNTING
        | {"model.filters": (2, 1), "model.hidden": (3, 2), "data.strip": 2, "evaluate_every": 4},
        {"shape": (24, 32, 1), "side": {"perspective": 0.5}},
    ),
    "counting_mcnn": (
        "counting:mcnn",
        COUNTING | {"steps": 2},
        {"shape": (24, 32, 1), "side": {"row": 0.5}},
    ),
    "counting_ridge": ("counting:ridge", COUNTING, {"shape": (24, 32, 1), "side": {"row": 0.5}}),
    "folder_classify": (
        "folder:classify",
        FOLDER,
        FOLDER_INPUTS | {"files": ["data/table/0.png", "data/table/1.png"]},
    ),
    "folder_restore": (
        "folder:restore",
        FOLDER | {"data.crop": 16, "data.target": "clean"},
        FOLDER_INPUTS,
    ),
    "folder_count": (
        "folder:count",
        FOLDER | {"data.crop": 16, "model.width": 4},
        FOLDER_INPUTS | {"files": ["data/table/0.png", "data/table/1.png"]},
    ),
    "transfer_stumps": ("transfer:stumps_all", TRANSFER, TRANSFER_INPUTS),
}
UNFINISHED = (
    "digits_paper",
    "deconvolution_paper",
    "counting_patch",
    "folder_classify",
    "transfer_stumps",
)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def draw_blocks(rng, height, width):
    """Returns an RGB image of random 4x4 blocks."""
    blocks = rng.integers(30, 220, (height // 4, width // 4, 3), np.uint8)
    return blocks.repeat(4, 0).repeat(4, 1)


def write_digits(directory, rng):
    directory.mkdir(parents=True)
    for prefix, count in (("train", 24), ("t10k", 4)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = np.zeros((count, 28, 28), np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[3 + 2 * label : 5 + 2 * label, 4:22] = rng.integers(100, 250, (2, 18))
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes(), mtime=0)
            (directory / f"{prefix}-{name}-ubyte.gz").write_bytes(content)


def write_mall(directory, rng):
    frames = np.empty((1, 8), object)
    for index in range(frames.size):
        dots = rng.integers(4, (28, 20), (1 + index % 3, 2))
        pixels = draw_blocks(rng, 24, 32) // 3
        for x, y in dots:
            pixels[y - 2 : y + 2, x - 2 : x + 2] = 240
        save_image(directory / f"frames/seq_{index + 1:06d}.jpg", pixels)
        frames[0, index] = {"loc": dots + 0.5}
    scipy.io.savemat(directory / "mall_gt.mat", {"frame": frames})
    scene = {
        "pMapN": np.tile(np.linspace(0.3, 1, 24)[:, None] ** -2, 32),
        "roi": {"mask": np.pad(np.ones((18, 32), np.uint8), [(3, 3), (0, 0)])},
    }
    scipy.io.savemat(directory / "perspective_roi.mat", scene, do_compression=True)


def write_table(directory, rng):
    rows = [["file_name", "camera", "hour", "label", "clean", "split"]]
    dots = [["file_name", "x", "y"]]
    for index, split in enumerate(["train"] * 4 + ["validation"] * 2 + ["test"] * 2):
        name, clean = f"{index}.png", draw_blocks(rng, 16, 16)
        save_image(directory / "clean" / name, clean)
        save_image(directory / name, clean + rng.integers(0, 30, clean.shape, np.uint8))
        camera, label = ("front", "rear")[index // 2 % 2], ("a", "b")[index % 2]
        rows.append([name, camera, 3 * index, label, f"clean/{name}", split])
        dots += [[name, x, y] for x, y in rng.integers(2, 14, (1 + index % 3, 2))]
    for name, lines in (("metadata", rows), ("dots", dots)):
        with (directory / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(lines)


def write_data(directory):
    rng = np.random.default_rng(0)
    write_digits(directory / "digits", rng)
    write_mall(directory / "mall", rng)
    write_table(directory / "table", rng)
    for index in range(4):
        save_image(directory / f"photos/{index}.png", draw_blocks(rng, 64, 64))
    for split, count in (("train", 2), ("test", 1)):
        for channel, label in enumerate(("red", "green", "blue")):
            for index in range(count):
                pixels = draw_blocks(rng, 16, 16) // 2
                pixels[..., channel] += 120
                save_image(directory / f"classes/{split}/{label}/{index}.png", pixels)


def train_with_snapshot(config_name, overrides):
    """Trains in `finished/`, and copies its files at `CHECKPOINT_STEP` to `unfinished/`."""
    # These modules exist only in the release, and pytest imports this file to collect doctests.
    from acnn_jax.training.journal import Journal
    from acnn_jax.training.run_folder import RunFolder

    record, save_weights = Journal.record, RunFolder.save_weights

    def copy_once():
        if not Path("unfinished").exists():
            shutil.copytree("finished", "unfinished")

    def record_and_copy(journal, row, state, save):
        record(journal, row, state, save)
        if save:
            copy_once()

    def copy_and_save_weights(run, variables):
        copy_once()  # A model that is fitted in one step has no checkpoint.
        save_weights(run, variables)

    with (
        mock.patch.object(Journal, "record", record_and_copy),
        mock.patch.object(RunFolder, "save_weights", copy_and_save_weights),
    ):
        experiments.train(config_name, "finished", overrides)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def store_run(source, target, excluded):
    """Copies a run without the `excluded` names, and makes the paths in its files relative."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*excluded))
    prefix = f"{Path.cwd()}/"
    for path in (*target.rglob("run.json"), *target.rglob("commit_success.txt")):
        path.write_text(path.read_text().replace(prefix, ""))
    for path in filter(Path.is_file, target.rglob("*")):
        assert prefix.encode() not in path.read_bytes(), f"{path} contains {prefix}"


def create_fixture(name):
    config_name, overrides, inputs = CASES[name]
    shutil.copytree(FIXTURES / "data", "data")
    if config_name.startswith("transfer"):
        write_backbone_weights(BACKBONE_FILE)
    train_with_snapshot(config_name, overrides)
    assert read_json(Path("finished/run.json"))["format_version"] == 1

    expected = {"inputs": inputs, "scores": experiments.evaluate("finished")}
    if "files" in inputs:
        expected["predictions"] = compute_predictions("finished", inputs)
    arrays = compute_model_outputs(experiments.load_model("finished"), inputs)

    directory = FIXTURES / name
    shutil.rmtree(directory, ignore_errors=True)
    store_run("finished", directory / "finished", (".lock", "tensorboard", "checkpoints"))
    if name in UNFINISHED:
        store_run("unfinished", directory / "unfinished", (".lock", "tensorboard"))
        if any(Path("unfinished").glob("checkpoints/best/*")):
            model = experiments.load_model("unfinished")
            outputs = compute_model_outputs(model, inputs | {"estimate_side": False})
            arrays["unfinished_outputs"] = outputs["outputs"]
    safetensors.numpy.save_file(arrays, directory / "expected.safetensors")
    write_json(directory / "expected.json", expected)


def main():
    if not (FIXTURES / "data").exists():
        write_data(FIXTURES / "data")
    missing = [name for name in CASES if not (FIXTURES / name / "expected.json").exists()]
    for name in sys.argv[1:] or missing:
        print(f"Creating {name}", flush=True)
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            create_fixture(name)


if __name__ == "__main__":
    main()
