import csv
import errno
import io
import json
import logging
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from acnn_jax.experiments.cli import main
from acnn_jax.experiments.digits.idx import read_idx_directory
from PIL import Image, ImageDraw

from acnn_jax import experiments


@pytest.fixture(autouse=True)
def restore_logging(monkeypatch):
    for attribute in ("handlers", "propagate"):
        logger = logging.getLogger("acnn_jax")
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))


@pytest.fixture(scope="module")
def run(bars, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("cli") / "run"
    overrides = {
        "steps": "60",
        "batch_size": "32",
        "estimator.steps": "100",
        "data.source": str(bars),
    }
    experiments.train("digits:acnn_2conv", workdir, overrides)
    return str(workdir)


@pytest.fixture
def labeled_images(bars, tmp_path):
    """A directory of test images, and each one's label."""
    (tmp_path / "in/deep").mkdir(parents=True)
    names = ["=1+1.png", "a,é.png", "deep/b.png"]
    images, labels = read_idx_directory(bars)["test"]
    for name, image in zip(names, images, strict=False):
        Image.fromarray(image).save(tmp_path / "in" / name)
    return tmp_path / "in", [str(label) for label in labels[:3]]


def read_predictions(directory):
    with (directory / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "acnn_jax.experiments.cli", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "reproduce" in process.stdout
    assert "argparse" in process.stderr
    assert " jax\n" not in process.stderr


@pytest.mark.parametrize("with_config", [True, False])
def test_training_finished_run_changes_no_file(run, bars, capsys, with_config):
    def read_files():
        paths = (path for path in Path(run).rglob("*") if path.name != ".lock")
        return {path: path.read_bytes() for path in paths if path.is_file()}

    flags = ["--config=digits:acnn_2conv", "--config.steps", "60", "--config.batch_size=32"]
    flags += ["--config.estimator.steps=100", f"--config.data.source={bars}"]
    before = read_files()
    assert main(["train", f"--workdir={run}", *(flags if with_config else [])]) == 0
    assert "has finished training" in capsys.readouterr().err
    assert read_files() == before


def test_train_without_config_or_run_exits_with_2(tmp_path, capsys):
    assert main(["train", f"--workdir={tmp_path}"]) == 2
    assert "holds no run to resume" in capsys.readouterr().err


def test_evaluate_prints_scores_by_side_value(run, capsys):
    assert main(["evaluate", run, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    levels = {k: v["error_percent"] for k, v in result["by_side"]["noise"].items()}
    assert list(levels) == ["0", "0.1", "0.2", "0.3", "0.4", "0.5", "0.6", "0.7", "0.8"]
    assert result["error_percent"] == pytest.approx(np.mean(list(levels.values())))
    assert (result["data"], result["samples"], levels["0"]) == ("bars", 270, 0)
    assert result["blind"]["loss"] != result["loss"]
    assert main(["evaluate", run]) == 0
    assert "| noise = 0.8 |" in capsys.readouterr().out


@pytest.mark.parametrize("side", [["--side=noise=0"], []])
def test_predict_writes_labels_and_side_values(run, labeled_images, tmp_path, capsys, side):
    directory, labels = labeled_images
    assert main(["predict", run, str(directory), *side, f"--out={tmp_path}"]) == 0
    rows = read_predictions(tmp_path)
    assert [row["file_name"] for row in rows] == ["./=1+1.png", "a,é.png", "deep/b.png"]
    assert [row["label"] for row in rows] == labels
    assert all(0 <= float(row["noise"]) < 0.15 for row in rows)
    assert ("blind" in capsys.readouterr().err) == (not side)


def test_predict_reports_invalid_files_and_keeps_other_rows(run, labeled_images, tmp_path, capsys):
    directory, labels = labeled_images
    (directory / "0-empty.png").touch()
    Image.new("L", (30, 20)).save(directory / "big.png")
    assert main(["predict", run, str(directory), "--side=noise=0", f"--out={tmp_path}"]) == 2
    message = capsys.readouterr().err
    assert "0-empty.png" in message
    assert "big.png is 30x20" in message
    assert main(["predict", run, str(directory), "--side=nois=0", f"--out={tmp_path}"]) == 2
    assert [row["label"] for row in read_predictions(tmp_path)] == labels


def test_bundled_digits_model_classifies_drawn_seven(tmp_path):
    image = Image.new("L", (112, 112))
    ImageDraw.Draw(image).line([(28, 30), (80, 30), (50, 96)], fill=250, width=10)
    image.reduce(4).save(tmp_path / "seven.png")
    assert main(["predict", "digits", str(tmp_path / "seven.png"), f"--out={tmp_path}"]) == 0
    assert read_predictions(tmp_path)[0]["label"] == "7"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=digit:acnn_2conv", "neither an experiment"),
        ("--config=absent.py", "absent.py is neither"),
        ("--config=digits:acnn", "Choose from cnn_2conv"),
        ("--config.step=5", "no key 'step'"),
        ("--config.steps=many", "config.steps takes a value like"),
        ("--config.steps=1.5", "config.steps takes a value like"),
        ("--config.steps=None", "config.steps takes a value like"),
        ("--config.steps=0", "at least 1"),
        ("--config.estimator.steps=0", "at least 1"),
        ("--config.data.levels=(0,20)", "probabilities from 0 to 1"),
        ("--config.data.levels=('a',)", "takes a value like"),
        ("--config.data.source=absent", "absent is not a directory"),
        ("--config.optimizer.name=sgd", "optimizer.name must be adamw or muon"),
        ("--config.model.filters=8", "2 or 4 filter counts"),
        ("--config.model.filters=(8,0)", "positive"),
    ],
)
def test_invalid_config_exits_with_2_and_writes_nothing(bars, tmp_path, capsys, flags, message):
    common = ["train", "--config=digits", f"--config.data.source={bars}", f"--workdir={tmp_path}/r"]
    assert main([*common, flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "r").exists()


def test_unknown_model_lists_bundled_models(capsys):
    assert main(["evaluate", "digit"]) == 2
    assert "bundled model (crowd, deblur, digits, motion)" in capsys.readouterr().err


def test_unwritable_log_does_not_stop_training(toy, tmp_path, monkeypatch):
    full = mock.Mock(wraps=io.StringIO(), **{"write.side_effect": OSError(errno.ENOSPC, "Full")})
    monkeypatch.setattr(sys, "stderr", full)
    assert main(["train", f"--config={toy}", f"--workdir={tmp_path}"]) == 0
    assert full.write.called


def test_error_message_escapes_control_characters(capsys, tmp_path):
    assert main(["predict", "\x1b[2J", "a.png", f"--out={tmp_path}"]) == 2
    assert r"acnn: \x1b[2J is neither" in capsys.readouterr().err
