"""`released/format1_muon` is the toy config's `muon` variant, stopped at step 25 in format 1."""

import json
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
from acnn_jax.experiments.commands.configs import load_task

from acnn_jax import experiments
from acnn_jax.storage.checkpoints import CheckpointStore, read_latest_checkpoint
from acnn_jax.training.migrations import convert_train_state
from acnn_jax.training.step import create_train_state


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released/format1_muon", tmp_path / "run")


def test_migration_moves_only_basis_moment_to_muon(toy, run_directory):
    config = experiments.load_config(f"{toy}:muon")
    batch = {"image": np.zeros((1, 5, 1), "f"), "side": np.zeros((1, 1), "f")}
    target = create_train_state(load_task(config, toy), config, batch)
    directory = run_directory / "checkpoints/latest"
    stored = read_latest_checkpoint(directory)
    state = CheckpointStore(directory).restore(target, convert_train_state)

    assert state.step == 20
    assert jax.tree.structure(state.opt_state) == jax.tree.structure(target.opt_state)
    chex.assert_trees_all_equal(state.params, stored["params"])
    muon, adam = (optax.tree.get(state.opt_state, n) for n in ("MuonState", "ScaleByAdamState"))
    stored_muon, stored_adam = (
        stored["opt_state"]["inner_states"][label]["inner_state"][0] for label in ("True", "False")
    )
    for actual, expected, name in (
        (muon.mu, stored_adam["mu"], "kernel_basis"),
        (muon.mu, stored_muon["mu"], "kernel"),
        (adam.mu, stored_adam["mu"], "bias_basis"),
        (adam.nu, stored_adam["nu"], "bias_basis"),
    ):
        actual, expected = (tree["AdaptiveConv_0"]["manifold"][name] for tree in (actual, expected))
        assert expected.any()
        np.testing.assert_array_equal(actual, expected)


def test_unfinished_format_1_muon_run_resumes(toy, run_directory):
    stopped = experiments.load_model(run_directory, toy)
    rows = stopped.run.read_metrics()
    best_loss = min(row.get("validation/loss", np.inf) for row in rows)
    assert stopped.evaluate(split="validation")["loss"] == pytest.approx(best_loss, rel=1e-4)

    model = experiments.train(f"{toy}:muon", run_directory)
    assert model.run.read_metrics()[:4] == rows[:4]
    assert not (run_directory / "checkpoints/damaged").exists()
    assert model.run.read_manifest()["format_version"] == 2
    assert model.evaluate(split="validation")["loss"] < best_loss


def test_keys_that_format_1_ignored_stay_without_effect(toy, run_directory):
    expected = experiments.load_model(run_directory, toy).config
    manifest = json.loads((run_directory / "run.json").read_text())
    manifest["config"]["optimizer"] |= {"clip_norm": 1.0, "ema_decay": 0.9, "schedule": "step"}
    (run_directory / "run.json").write_text(json.dumps(manifest))
    assert experiments.load_model(run_directory, toy).config == expected
