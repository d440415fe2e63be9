"""Run directories of commit 7f475c7 (format version 1) must open in every later version.

`create_fixtures.py` made `format1/` with that commit. Never recreate it with later code.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from ml_collections import ConfigDict
from released.outputs import (
    BACKBONE_FILE,
    FIXTURES,
    compute_model_outputs,
    compute_predictions,
    read_json,
    write_backbone_weights,
)

from acnn_jax import experiments

TOLERANCE = 1e-4
CHECKPOINT_STEP = 2

WITH_BEST_CHECKPOINT = ["digits_paper", "deconvolution_paper", "folder_classify"]
WITH_LATEST_CHECKPOINT = [*WITH_BEST_CHECKPOINT, "counting_patch"]
FINISHED = [
    *WITH_LATEST_CHECKPOINT,
    pytest.param("deconvolution_unrolled", marks=pytest.mark.slow),
    pytest.param("counting_mcnn", marks=pytest.mark.slow),
    "counting_ridge",
    "folder_restore",
    "folder_count",
    "transfer_stumps",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)


def copy_run(name, state):
    if name.startswith("transfer"):
        write_backbone_weights(BACKBONE_FILE)
    run_directory = shutil.copytree(FIXTURES / name / state, Path.cwd() / "run")
    assert read_json(run_directory / "run.json")["format_version"] == 1
    assert (run_directory / "weights.safetensors").exists() == (state == "finished")
    return run_directory


def read_expected(name):
    arrays = safetensors.numpy.load_file(FIXTURES / name / "expected.safetensors")
    return read_json(FIXTURES / name / "expected.json") | arrays


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def resume_run(run_directory):
    config = ConfigDict(read_json(run_directory / "run.json")["config"])
    model = experiments.train(config, run_directory)
    assert (run_directory / "weights.safetensors").exists()
    return model


def assert_arrays_close(actual, expected):
    """The tolerance is relative to the largest value, as densities are far below 1."""
    atol = TOLERANCE * abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


def assert_json_close(actual, expected, path):
    """Compares nested values. Later versions may add keys."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), path
        for key, value in expected.items():
            assert_json_close(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_json_close(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", FINISHED)
def test_finished_run_gives_released_outputs(name):
    run_directory, expected = copy_run(name, "finished"), read_expected(name)
    model = experiments.load_model(run_directory)
    for key, array in compute_model_outputs(model, expected["inputs"]).items():
        assert_arrays_close(array, expected[key])
    assert_json_close(experiments.evaluate(run_directory), expected["scores"], "scores")
    if "predictions" in expected:
        rows = compute_predictions(run_directory, expected["inputs"])
        assert_json_close(rows, expected["predictions"], "predictions")


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_BEST_CHECKPOINT)
def test_unfinished_run_gives_released_outputs(name):
    model, expected = experiments.load_model(copy_run(name, "unfinished")), read_expected(name)
    actual = compute_model_outputs(model, expected["inputs"] | {"estimate_side": False})
    assert_arrays_close(actual["outputs"], expected["unfinished_outputs"])


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_LATEST_CHECKPOINT)
def test_unfinished_run_resumes_from_checkpoint(name):
    run_directory, expected = copy_run(name, "unfinished"), read_expected(name)
    stored_rows = read_metrics(run_directory)
    assert stored_rows[-1]["step"] == CHECKPOINT_STEP

    model = resume_run(run_directory)

    # A restart from step 0 would replace the stored rows, which include the elapsed seconds.
    rows = read_metrics(run_directory)
    assert rows[:CHECKPOINT_STEP] == stored_rows
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert not (run_directory / "checkpoints/damaged").exists()
    for key, array in compute_model_outputs(model, expected["inputs"]).items():
        assert array.shape == expected[key].shape
        assert np.isfinite(array).all()


@pytest.mark.slow
def test_unfinished_transfer_run_is_fitted_again():
    """Transfer is fitted in one step, so its unfinished run has no checkpoint."""
    run_directory = copy_run("transfer_stumps", "unfinished")
    resume_run(run_directory)
    expected = read_expected("transfer_stumps")["scores"]
    assert experiments.evaluate(run_directory).keys() >= expected.keys()
