"""Signals, full disks and damaged files lose no completed work."""

import contextlib
import os
import resource
import shutil
import signal
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from acnn_jax import UsageError, experiments
from acnn_jax.errors import Preempted
from acnn_jax.storage.checkpoints import CheckpointStore
from acnn_jax.storage.metric_writer import MetricWriter

RELEASED = Path(__file__).parent / "released"


@contextlib.contextmanager
def run_action_at_step(step, action, monkeypatch):
    write = MetricWriter.write

    def write_then_act(self, row):
        write(self, row)
        if row["step"] == step:
            action()

    with monkeypatch.context() as patch:
        patch.setattr(MetricWriter, "write", write_then_act)
        yield


@pytest.fixture
def unfinished(finished, tmp_path):
    """With checkpoints of steps 40 and 60."""
    directory = shutil.copytree(finished.run.path, tmp_path / "run")
    (directory / "weights.safetensors").unlink()
    return directory


def test_sigterm_saves_checkpoint_and_exits(toy, finished, tmp_path, monkeypatch):
    terminate = run_action_at_step(25, lambda: os.kill(os.getpid(), signal.SIGTERM), monkeypatch)
    with terminate, pytest.raises(Preempted) as stop:
        experiments.train(toy, tmp_path)
    assert (stop.value.code, CheckpointStore(tmp_path / "checkpoints/latest").latest_step) == (
        143,
        26,
    )
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    chex.assert_trees_all_equal(experiments.train(toy, tmp_path).variables, finished.variables)


def test_full_disk_keeps_last_checkpoint(toy, finished, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_disk = run_action_at_step(
        40, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1])), monkeypatch
    )
    try:
        with (
            fill_disk,
            pytest.raises(UsageError, match=r"(?s)Cannot save step 40.*resumes from step 20"),
        ):
            experiments.train(toy, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    chex.assert_trees_all_equal(experiments.train(toy, tmp_path).variables, finished.variables)


@pytest.mark.parametrize("damage", ["emptied", "changed"])
def test_damaged_checkpoint_falls_back_to_previous(toy, finished, unfinished, caplog, damage):
    files = [path for path in (unfinished / "checkpoints/latest/60").rglob("*") if path.is_file()]
    for file in (path for path in files if damage == "emptied" or path.parent.name == "d"):
        file.write_bytes(b"" if damage == "emptied" else file.read_bytes()[::-1])
    model = experiments.train(toy, unfinished)
    assert "step 60 is damaged" in caplog.text
    assert "Falling back to step 40" in caplog.text
    chex.assert_trees_all_equal(model.variables, finished.variables)


def test_steps_per_dispatch_does_not_change_losses(toy, finished, tmp_path):
    model = experiments.train(toy, tmp_path, {"steps_per_dispatch": 10})
    losses = [
        [row["train/loss"] for row in trained.run.read_metrics()] for trained in (model, finished)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4)])
def test_resume_with_different_device_count(toy, tmp_path, monkeypatch, before, after):
    def train_on_devices(name, device_count):
        monkeypatch.setattr(jax, "local_device_count", lambda: device_count)
        return experiments.train(toy, tmp_path / name, {"model.dropout": 0.0, "steps": 30})

    def interrupt():
        raise KeyboardInterrupt

    with run_action_at_step(25, interrupt, monkeypatch), pytest.raises(KeyboardInterrupt):
        train_on_devices("moved", before)
    chex.assert_trees_all_close(
        train_on_devices("moved", after).variables,
        train_on_devices("uninterrupted", 2).variables,
        atol=1e-4,
    )


def test_format_1_run_opens_and_resumes(toy, tmp_path):
    """The fixture was stopped at step 35 of 60, and must never be regenerated."""
    directory = shutil.copytree(RELEASED / "format1", tmp_path / "run")
    stopped = experiments.load_model(directory, toy)
    best = min(row.get("validation/loss", np.inf) for row in stopped.run.read_metrics())
    assert stopped.evaluate(split="validation")["loss"] == pytest.approx(best, rel=1e-4)
    before = (directory / "metrics.jsonl").read_text().splitlines()
    model = experiments.train(toy, directory)
    assert (directory / "metrics.jsonl").read_text().splitlines()[:4] == before[:4]
    assert model.evaluate()["loss"] < 1.5
