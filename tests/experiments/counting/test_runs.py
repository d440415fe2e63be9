"""Training, tables and prediction, through the public API."""

import csv
import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
from acnn_jax.experiments.cli import main
from acnn_jax.experiments.commands.configs import load_task
from acnn_jax.experiments.counting.pinhole import Pinhole
from acnn_jax.experiments.counting.tables import TABLES
from PIL import Image

from acnn_jax import UsageError, experiments
from acnn_jax.data.batching import create_training_batch_fn


@pytest.fixture(scope="module")
def single_camera_model(layouts, tmp_path_factory):
    overrides = {
        "steps": 200,
        "batch_size": 4,
        "data.source": layouts["mall"],
        "data.scale": 1,
        "data.sigma": 3,
        "data.strip": 4,
        "model.density_scale": 50,
        "model.filters": (8, 8),
        "model.hidden": (3, 2),
        "model.stride": 4,
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 2e-3,
    }
    return experiments.train("counting:acnn_v3", tmp_path_factory.mktemp("run"), overrides)


@pytest.fixture(scope="module")
def multi_camera_model(layouts, tmp_path_factory):
    overrides = {
        "steps": 10,
        "batch_size": 2,
        "data.source": layouts["cityuhk"],
        "data.crop": (24, 32),
        "data.side": ("angle", "height", "perspective"),
        "model.dilations": (1,),
        "model.pretrained": "",
    }
    return experiments.train("counting:best", tmp_path_factory.mktemp("run"), overrides)


@pytest.fixture
def frame_path(layouts):
    return layouts["mall"] / "frames/seq_000004.jpg"


def predict_file(model, path, side=None, region=None):
    (prediction,) = model.predict({"": path}, side, region)
    return prediction.outputs


def test_patch_network_beats_constant_baseline(single_camera_model):
    result = single_camera_model.evaluate()
    assert result["mae"] < 0.7  # The best constant has an MAE of 1.
    assert result["rmse"] == pytest.approx(result["mse"] ** 0.5)
    assert result["by_side"] == {}


def test_predicted_counts_match_evaluation(single_camera_model, layouts, tmp_path):
    files = sorted((layouts["mall"] / "frames").iterdir())[10:]
    run = shutil.copytree(single_camera_model.run.path, tmp_path / "moved")
    assert main(["predict", str(run), *map(str, files), f"--out={tmp_path}"]) == 0
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    counts = np.array([float(row["count"]) for row in rows])
    mae = abs(counts - (np.arange(10, 25) % 4 + 1)).mean()
    assert mae == pytest.approx(single_camera_model.evaluate()["mae"], abs=1e-4)
    density = np.load(tmp_path / rows[0]["array"])
    assert (density.shape, density.sum()) == ((24, 32), pytest.approx(counts[0], 1e-4))
    assert not density[:3].any()
    assert Image.open(tmp_path / rows[0]["picture"]).size == (32, 24)


def test_predict_does_not_overwrite_unrelated_array(single_camera_model, layouts, tmp_path):
    (tmp_path / "seq_000001.npy").write_text("unrelated")
    with pytest.raises(UsageError, match=r"seq_000001\.npy is not from acnn"):
        experiments.predict(single_camera_model.run.path, layouts["mall"] / "frames", tmp_path)
    assert (tmp_path / "seq_000001.npy").read_text() == "unrelated"


def test_region_counts_are_additive_for_any_mask_format(single_camera_model, frame_path, tmp_path):
    left = np.indices((24, 32))[1] < 13
    right_count = predict_file(single_camera_model, frame_path, region=~left).count
    total_count = predict_file(single_camera_model, frame_path, region=np.ones((24, 32))).count
    masks = {
        "bits.png": left,
        "ones.png": left.astype(np.uint8),
        "noisy.jpg": np.dstack([left * np.uint8(255)] * 3),
        "large.png": np.kron(left, np.full((2, 2), 255, np.uint8)),
    }
    for name, mask in masks.items():
        Image.fromarray(mask).save(tmp_path / name)
        left_count = predict_file(single_camera_model, frame_path, region=tmp_path / name).count
        assert left_count + right_count == pytest.approx(total_count, abs=1e-4)


def test_training_camera_requires_same_aspect_ratio(single_camera_model, frame_path, tmp_path):
    predict = functools.partial(predict_file, single_camera_model)
    Image.open(frame_path).resize((96, 72), Image.Resampling.NEAREST).save(tmp_path / "large.png")
    large = predict(tmp_path / "large.png")
    assert large.count == pytest.approx(predict(frame_path).count, 0.1)
    assert large.density.shape == (72, 96)
    Image.open(frame_path).crop((0, 0, 20, 24)).save(tmp_path / "narrow.png")
    with pytest.raises(UsageError, match=r"narrow\.png is 20x24.*another camera"):
        predict(tmp_path / "narrow.png")
    assert np.isfinite(predict(tmp_path / "narrow.png", {"perspective": "0.5"}).count)
    with pytest.raises(UsageError, match="not in pixels per meter"):
        predict(frame_path, {"angle": -30, "height": 6})


def test_camera_geometry_matches_its_perspective_map(multi_camera_model, frame_path, tmp_path):
    predict = functools.partial(predict_file, multi_camera_model, frame_path)
    side = {"angle": "-30", "height": "4"}
    by_row = Pinhole((24, 32), -30, 4, 60).compute_perspective(np.arange(24) + 0.5)
    expected = predict(side | {"fov": 60}).density
    assert abs(predict(side).density - expected).max() > 1e-8
    for values in (by_row, np.tile(by_row[:, None], 32), by_row[:, None] + np.arange(32) * 1e-9):
        np.save(tmp_path / "map.npy", values)
        actual = predict(side | {"perspective": str(tmp_path / "map.npy")}).density
        np.testing.assert_allclose(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("side", "region", "message"),
    [
        ({}, None, r"side must give the camera's .*, got \[\]"),
        ({"angle": -30, "height": 4, "tilt": 3}, None, "side accepts only .* got .*'tilt'"),
        ({"angle": 30, "height": 4}, None, "got 30.0. It is negative when the camera looks down"),
        ({"angle": -30, "height": 0}, None, "height must be between .* got 0.0"),
        ({"angle": -30, "height": "4 m"}, None, "must be a number"),
        ({"angle": -30, "height": 4, "perspective": "none.npy"}, None, "Cannot read"),
        ({"angle": -30, "height": 4, "perspective": np.ones((5, 7))}, None, r"got \(5, 1\)"),
        ({"angle": -30, "height": 4, "perspective": [np.nan] * 24}, None, "finite number"),
        ({"angle": -30, "height": 4}, np.ones((9, 9)), "got a 9x9 mask"),
        ({"angle": -30, "height": 4}, np.zeros((24, 32)), "got an all-zero mask"),
    ],
)
def test_invalid_camera_raises_usage_error(multi_camera_model, frame_path, side, region, message):
    with pytest.raises(UsageError, match=message):
        predict_file(multi_camera_model, frame_path, side, region)


def test_ridge_counts_frames_of_mixed_sizes(layouts, tmp_path):
    model = experiments.train("counting:ridge", tmp_path, {"data.source": layouts["shanghaitech"]})
    assert model.evaluate()["mae"] < 1


def compute_initial_loss(task, batch):
    outputs, _ = task.model.init_with_output(
        jax.random.key(0), batch["image"], batch["side"], train=True
    )
    return task.loss(outputs, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "layout", "labels"),
    [
        ("table2", "ucsd", ["CNN, normalized patch", "MCNN"]),
        ("table3", "ucsd", ["CNN-X"]),
        ("table4", "cityuhk", ["ACNN, AHP", "LBP + ridge"]),
    ],
)
def test_tables_run_on_published_layouts(
    layouts, table, layout, labels, tmp_path, capsys, monkeypatch
):
    """Compilation is slow, so only the rows in `labels` train. Every row's loss is traced."""
    for row in TABLES[table].rows:
        task = load_task(experiments.load_config(row.config))
        data = task.load_data(str(layouts[layout]))
        batch = create_training_batch_fn(data.train, data.side, 2, 0)(0)
        assert jax.eval_shape(functools.partial(compute_initial_loss, task), batch).shape == (2,)

    rows = [row for row in TABLES[table].rows if row.label in labels]
    monkeypatch.setitem(TABLES, table, dataclasses.replace(TABLES[table], rows=rows))
    flags = [f"--data={layouts[layout]}", f"--workdir={tmp_path}", "--seeds=1"]
    assert main(["reproduce", table, *flags, "--config.steps=1", "--config.batch_size=1"]) == 0
    result = json.loads((tmp_path / f"{table}.json").read_bytes())
    assert [row["label"] for row in result["rows"]] == labels
    assert all(np.isfinite(row["runs"][0]["scores"]["mae"]) for row in result["rows"])
    assert f" on {result['paper_data']} " in capsys.readouterr().out


@pytest.mark.slow
def test_calibration_scales_validation_counts_by_gain(tmp_path):
    overrides = {"data.rendered_frames": 1, "data.scale": 0.1, "steps": 1, "batch_size": 1}
    overrides |= {"optimizer.name": "adamw", "model.calibrate": True}
    model = experiments.train("counting:mcnn", tmp_path, overrides)
    gain = model.variables["calibration"]["gain"]
    before, after = model.run.read_metrics()[-1], model.evaluate(split="validation")
    predicted = before["validation/people"] + before["validation/bias"]
    assert after["people"] + after["bias"] == pytest.approx(gain * predicted, rel=1e-3)
    calibrated = model.task.training.calibrate_variables({}, {"people": 33.0, "bias": -3.0})
    assert calibrated["calibration"]["gain"] == pytest.approx(1.1)


def test_default_ucsd_run_has_no_validation_split_and_no_gain(layouts, tmp_path):
    overrides = {"data.source": layouts["ucsd"], "steps": 1, "batch_size": 1}
    overrides |= {"optimizer.name": "adamw", "model.calibrate": True}
    model = experiments.train("counting:mcnn", tmp_path, overrides)
    assert len(model.load_data().validation) == 0
    assert "calibration" not in model.variables


@pytest.mark.slow
def test_bundled_model_counts_mall_frames(real_data, tmp_path):
    paths = [real_data / f"mall_dataset/frames/seq_{n:06}.jpg" for n in range(801, 2001, 100)]
    test_split = experiments.load_model("crowd").load_data(str(real_data / "mall_dataset")).test
    expected = [len(frame.points) for frame in test_split.frames[::100]]
    with experiments.predict("crowd", paths, tmp_path).open() as file:
        counts = [float(row["count"]) for row in csv.DictReader(file)]
    assert abs(np.subtract(counts, expected)).mean() < 2.5
