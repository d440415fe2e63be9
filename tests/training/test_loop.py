import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import chex
import filelock
import jax.numpy as jnp
import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_task
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from acnn_jax import ArraySource, UsageError, experiments
from acnn_jax.storage.checkpoints import CheckpointStore, read_latest_checkpoint
from acnn_jax.storage.metric_writer import MetricWriter
from acnn_jax.storage.run_directory import RunDirectory


def read_curves(run):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in run.read_metrics()]


def train_modified_task(toy, workdir, overrides=None, **changes):
    task = dataclasses.replace(load_task(experiments.load_config(toy), toy), **changes)
    return experiments.train(toy, workdir, overrides, task=task)


def test_training_learns_a_side_dependent_target(finished):
    assert finished.evaluate()["loss"] < 1.5  # The targets' variance is 5.


def test_tensorboard_events_match_metrics_file(finished):
    events = EventAccumulator(str(finished.run.events_directory), {"tensors": 0})
    events.Reload()
    logged = events.Tensors("train/loss")
    assert [event.step for event in logged] == list(range(5, 61, 5))
    losses = [row["train/loss"] for row in finished.run.read_metrics()]
    np.testing.assert_allclose([event.tensor_proto.float_val[0] for event in logged], losses, 1e-6)


@pytest.mark.parametrize("maximise", [False, True])
def test_final_weights_are_best_on_validation(toy, tmp_path, maximise):
    model = train_modified_task(toy, tmp_path, {"steps": 30}, maximise=maximise)
    scores = [
        row["validation/loss"] for row in model.run.read_metrics() if "validation/loss" in row
    ]
    assert max(scores) > 1.1 * min(scores)
    best = max(scores) if maximise else min(scores)
    assert model.evaluate(split="validation")["loss"] == pytest.approx(best)


def test_resume_between_checkpoints_is_exact(toy, finished, tmp_path, monkeypatch):
    write = MetricWriter.write

    def write_then_interrupt(self, row):
        write(self, row)
        if (
            row["step"] == 50
        ):  # The best checkpoint and the read_curves are now ahead of the latest.
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MetricWriter, "write", write_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            experiments.train(toy, tmp_path)
    assert experiments.evaluate(tmp_path, config=toy)["loss"] < 5
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 55, "tra')

    resumed = experiments.train(toy, tmp_path, {"checkpoint_every": 15})
    chex.assert_trees_all_equal(resumed.variables, finished.variables)
    assert read_curves(resumed.run) == read_curves(finished.run)


def test_without_validation_split_last_weights_are_kept_and_resume_is_exact(
    toy, finished, tmp_path, monkeypatch
):
    data = finished.load_data()
    empty = ArraySource({name: array[:0] for name, array in data.validation.arrays.items()})
    changes = {"load_data": lambda source: dataclasses.replace(data, validation=empty)}
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_weights", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train_modified_task(toy, tmp_path, **changes)
    model = train_modified_task(toy, tmp_path, **changes)
    last_state = read_latest_checkpoint(finished.run.checkpoints_directory / "latest")
    chex.assert_trees_all_equal(model.variables["params"], last_state["params"])
    assert not any("validation/loss" in row for row in model.run.read_metrics())


@pytest.mark.slow
def test_resume_after_sigkill_gives_identical_weights(bars, tmp_path):
    def create_command(name):
        flags = ["steps=150", "batch_size=16", "checkpoint_every=3", "evaluate_every=6"]
        flags += ["estimator.steps=5", f"data.source={bars}"]
        train = [sys.executable, "-m", "acnn_jax.experiments.cli", "train", "--config=digits"]
        return [*train, f"--workdir={tmp_path / name}", *(f"--config.{flag}" for flag in flags)]

    def list_checkpoints():
        return {path.name for path in tmp_path.glob("killed/checkpoints/latest/*")}

    subprocess.run(create_command("uninterrupted"), check=True)
    # Saving takes most of this run's time, so most kills land within a save.
    for delay in np.random.default_rng(0).uniform(0, 0.3, 4):
        before, process = list_checkpoints(), subprocess.Popen(create_command("killed"))
        while not list_checkpoints() - before and process.poll() is None:
            time.sleep(0.005)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    subprocess.run(create_command("killed"), check=True)
    for name in ("weights.safetensors", "estimator/weights.safetensors"):
        assert (tmp_path / "killed" / name).read_bytes() == (
            tmp_path / "uninterrupted" / name
        ).read_bytes()
    assert read_curves(RunDirectory(tmp_path / "killed")) == read_curves(
        RunDirectory(tmp_path / "uninterrupted")
    )


@pytest.mark.parametrize("poisoned", ["loss", "gradient"])
def test_nan_raises_with_step_and_keeps_checkpoint(toy, tmp_path, poisoned):
    task = load_task(experiments.load_config(toy), toy)
    data = task.load_data("")

    class PoisonedSource:
        def __len__(self):
            return len(data.train)

        def batch(self, indices, rng):
            step = rng.bit_generator.seed_seq.entropy[-1] + 1
            is_poisoned = step == {"loss": 27, "gradient": 40}[poisoned]
            return data.train.batch(indices, rng) | {
                "is_poisoned": np.full(len(indices), is_poisoned)
            }

    def compute_loss(y, batch):
        is_poisoned = batch.get("is_poisoned", False)
        if poisoned == "loss":
            return task.loss(y, batch) * jnp.where(is_poisoned, np.nan, 1)
        return task.loss(y, batch) + jnp.sqrt(y - y + jnp.where(is_poisoned, 0, 1))

    poisoned_data = dataclasses.replace(data, train=PoisonedSource())
    step = {"loss": 27, "gradient": 40}[poisoned]
    with pytest.raises(UsageError, match=f"NaN.* step {step}. The checkpoint of step 20 is kept"):
        train_modified_task(
            toy, tmp_path, load_data=lambda source: poisoned_data, loss=compute_loss
        )
    assert CheckpointStore(tmp_path / "checkpoints/latest").latest_step == 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"steps": 70}, "steps was 60 and is now 70"),
        ({"model.dropout": 0.2}, "model.dropout was 0.1 and is now 0.2"),
        ({"data.source": "other"}, "the data differs"),
    ],
)
def test_existing_workdir_rejects_different_run(toy, finished, overrides, message):
    before = finished.run.manifest_file.read_bytes()
    with pytest.raises(UsageError, match=message):
        experiments.train(toy, finished.run.path, overrides)
    assert finished.run.manifest_file.read_bytes() == before


def test_moved_run_opens_with_moved_data(toy, finished, tmp_path):
    moved = shutil.copytree(finished.run.path, tmp_path / "moved")
    model = experiments.train(toy, moved, {"data.source": "elsewhere", "log_every": 7})
    assert model.run.read_metrics() == finished.run.read_metrics()
    assert model.evaluate() == finished.evaluate()


def test_init_from_loads_weights_of_another_run(toy, finished, tmp_path):
    overrides = {"init_from": str(finished.run.path), "steps": 1, "optimizer.learning_rate": 0.0}
    model = experiments.train(toy, tmp_path / "a", overrides)
    chex.assert_trees_all_equal(model.variables["params"], finished.variables["params"])
    with pytest.raises(UsageError, match="different network"):
        experiments.train(toy, tmp_path / "b", overrides | {"model.norm": False})
    assert not (tmp_path / "b").exists()


def test_locked_workdir_raises_usage_error(toy, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="Another process"):
        experiments.train(toy, tmp_path)


def test_foreign_files_in_workdir_are_not_overwritten(toy, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("user content")
    with pytest.raises(UsageError, match="not from an acnn run"):
        experiments.train(toy, tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "user content"


def test_loading_custom_task_requires_its_config_file(finished):
    with pytest.raises(UsageError, match="never runs code"):
        experiments.load_model(finished.run.path)


def test_newer_format_version_raises_usage_error(toy, finished, tmp_path):
    (tmp_path / "run.json").write_text(
        json.dumps(finished.run.read_manifest() | {"format_version": 9})
    )
    with pytest.raises(UsageError, match="format version 9"):
        experiments.load_model(tmp_path, toy)
