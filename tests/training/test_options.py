"""Clipping, schedules, averaging, accumulation, custom optimizers and monitoring."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import optax
import pytest
from acnn_jax.experiments.commands.configs import load_task

from acnn_jax import TrainingHooks, UsageError, experiments
from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.runtime import sharding
from acnn_jax.storage.checkpoints import read_latest_checkpoint
from acnn_jax.training.monitoring import Monitor
from acnn_jax.training.optimizer import create_optimizer, create_schedule
from acnn_jax.training.step import (
    AveragedTrainState,
    create_train_state,
    create_train_step,
    split_micro_batches,
)


def create_task(toy, overrides, **hooks):
    config = experiments.load_config(toy, overrides)
    return config, dataclasses.replace(load_task(config, toy), training=TrainingHooks(**hooks))


def write_example(name, directory):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text("utf-8")
    (directory / name).write_text(re.search(rf"```python\n(# {name}\n.*?)```", page, re.DOTALL)[1])
    return str(directory / name)


@pytest.mark.parametrize(
    ("name", "compute_factor"),
    [
        ("linear", lambda fraction: 1 - fraction),
        ("cosine", lambda fraction: np.cos(fraction * np.pi / 2) ** 2),
        ("constant", np.ones_like),
    ],
)
def test_schedule_matches_formula(toy, name, compute_factor):
    config = experiments.load_config(toy, {"optimizer.schedule": name, "optimizer.warmup": 0.2})
    rates = create_schedule(config.optimizer, 10, 3.0)(np.arange(10))
    np.testing.assert_allclose(rates, [1, 2, *3 * compute_factor(np.arange(8) / 8)], atol=1e-6)


@pytest.mark.parametrize(("clip_norm", "scale"), [(0, 1), (1, 0.2), (6, 1)])
def test_clipping_limits_global_norm(toy, clip_norm, scale):
    config = experiments.load_config(toy, {"optimizer.clip_norm": clip_norm})
    optimizer = create_optimizer(config.optimizer, 10, create_custom=lambda _: optax.identity())
    grads = {"a": np.float32(3), "b": np.float32(4)}
    updates, _ = optimizer.update(grads, optimizer.init(grads), grads)
    np.testing.assert_allclose([updates["a"], updates["b"]], [3 * scale, 4 * scale], 1e-6)


def test_average_is_weighted_mean_of_iterates():
    initial = {"params": {"w": np.float32(100)}, "batch_stats": {"mean": np.float32(100)}}
    state = AveragedTrainState.create(
        apply_fn=None, tx=optax.identity(), average=initial, decay=0.7, **initial
    )
    updates = np.random.default_rng(0).normal(size=5).astype(np.float32)
    for count, update in enumerate(updates, 1):
        state = state.advance({"w": update}, {"mean": update})
        weights = 0.7 ** np.arange(count)[::-1]
        expected = np.average([updates[:count], 100 + updates[:count].cumsum()], 1, weights)
        np.testing.assert_allclose(jax.tree.leaves(state.variables), expected, 1e-5)


@pytest.mark.parametrize(
    ("platform", "min_count", "max_cpu_size", "expected"),
    [("gpu", 1, 2, (1, 12)), ("gpu", 3, 2, (3, 4)), ("tpu", 5, 0, (6, 2)), ("cpu", 3, 2, (6, 2))],
)
def test_accumulation_applies_on_every_platform(
    monkeypatch, platform, min_count, max_cpu_size, expected
):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    parts = split_micro_batches({"image": np.zeros(12)}, min_count, max_cpu_size)
    assert parts["image"].shape == expected


@pytest.mark.slow
def test_accumulated_lbfgs_steps_equal_plain_optax(toy):
    overrides = {"accumulation_steps": 2, "model.dropout": 0.0, "model.norm": False}
    config, task = create_task(toy, overrides, create_optimizer=lambda _: optax.lbfgs())
    data, optimizer = task.load_data(""), optax.lbfgs()
    batch = create_training_batch_fn(data.train, data.side, 8, 0)(0)

    def compute_loss(params):
        outputs = task.model.apply({"params": params}, batch["image"], batch["side"], train=True)
        return task.loss(outputs, batch).mean()

    @jax.jit
    def take_reference_step(params, opt_state):
        value, grads = jax.value_and_grad(compute_loss)(params)
        updates, opt_state = optimizer.update(
            grads, opt_state, params, value=value, grad=grads, value_fn=compute_loss
        )
        return optax.apply_updates(params, updates), opt_state

    state = jax.device_get(create_train_state(task, config, batch))
    expected = jax.device_get((state.params, optimizer.init(state.params)))
    train_step = create_train_step(task, config, sharding.create_local_mesh(2))
    for _ in range(2):
        state = jax.device_get(train_step(state, batch)[0])
        expected = jax.device_get(take_reference_step(*expected))
    chex.assert_trees_all_close(state.params, expected[0], atol=1e-3)


def test_replacing_initial_variables_reinitializes_optimizer(toy):
    config = experiments.load_config(toy)
    store_params = optax.GradientTransformation(lambda params: params, None)
    optimizer = create_optimizer(config.optimizer, 10, create_custom=lambda _: store_params)
    state = AveragedTrainState.create(
        apply_fn=None, tx=optimizer, params={"w": 1.0}, batch_stats={}, average={}, decay=0.5
    )
    assert state.replace_initial_variables({"params": {"w": np.float32(2)}}).opt_state == [2]


def create_stateful_optimizer(schedule):
    """Its state has a random key, a partition, and a scalar that stays infinite."""
    partition = optax.partition(
        {True: optax.adam(schedule), False: optax.sgd(schedule, 0.9)},
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=100)
    return optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), partition, plateau)


@pytest.mark.slow
@pytest.mark.parametrize("create_custom", [None, create_stateful_optimizer])
def test_resume_is_exact_with_all_options_and_saves_average(toy, tmp_path, create_custom):
    options = {"name": "muon", "schedule": "cosine", "clip_norm": 0.5, "ema_decay": 0.8}
    overrides = {f"optimizer.{key}": value for key, value in options.items()}
    overrides |= {"steps": 12, "checkpoint_every": 6, "evaluate_every": 12, "log_every": 2}
    overrides |= {"accumulation_steps": 2, "steps_per_dispatch": 2}
    writer = mock.Mock()
    config, task = create_task(
        f"{toy}:muon",
        overrides,
        create_optimizer=create_custom,
        create_metric_writer=lambda config, workdir: writer,
    )
    expected = experiments.train(config, tmp_path / "expected", task=task)
    writer.write_scalars.side_effect = [None] * 4 + [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        experiments.train(config, tmp_path / "resumed", task=task)
    writer.reset_mock(side_effect=True)
    other_hooks = TrainingHooks(create_optimizer=None if create_custom else optax.sgd)
    with pytest.raises(UsageError, match=r"create_optimizer\. Resume it with the same task"):
        experiments.train(
            None, tmp_path / "resumed", task=dataclasses.replace(task, training=other_hooks)
        )
    resumed = experiments.train(config, tmp_path / "resumed", task=task)

    assert [call.args[0] for call in writer.write_scalars.call_args_list] == [8, 10, 12]
    chex.assert_trees_all_equal(resumed.variables, expected.variables)
    state = read_latest_checkpoint(resumed.run.checkpoints_directory / "latest")
    chex.assert_trees_all_equal(resumed.variables, state["average"])
    assert not np.allclose(*(x["params"]["Dense_0"]["kernel"] for x in (state, state["average"])))
    logged_loss = resumed.run.read_metrics()[-1]["validation/loss"]
    assert resumed.evaluate(split="validation")["loss"] == pytest.approx(logged_loss)


def test_default_checkpoint_has_no_extra_entries(finished):
    state = read_latest_checkpoint(finished.run.checkpoints_directory / "latest")
    assert state.keys() == {"step", "params", "batch_stats", "opt_state"}
    assert state["opt_state"][0].keys() == {"count", "mu", "nu"}


def test_wandb_example_resumes_and_profiler_writes_trace(toy, finished, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    writer_class = runpy.run_path(write_example("wandb_writer.py", tmp_path))["WandbWriter"]
    config, task = create_task(toy, {}, create_metric_writer=writer_class)
    tracked_run, workdir = wandb.init.return_value, tmp_path / "run"
    tracked_run.log.side_effect = [None] * 5 + [KeyboardInterrupt] + [None] * 8
    with pytest.raises(KeyboardInterrupt):
        experiments.train(config, workdir, task=task)
    assert not (workdir / "profile").exists()
    model = experiments.train(config, workdir, {"profile_start": 22, "profile_steps": 2}, task=task)
    experiments.train(config, workdir, task=task)  # A finished run opens no writer.

    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"]
    assert first["config"]["steps"] == 60
    assert tracked_run.finish.call_count == 2
    logged = {call.kwargs["step"]: call.args[0] for call in tracked_run.log.call_args_list}
    assert logged == {
        row["step"]: {name: value for name, value in row.items() if "/" in name}
        for row in finished.run.read_metrics()
    }
    chex.assert_trees_all_equal(model.variables, finished.variables)
    (trace,) = workdir.glob("profile/plugins/profile/*/*.xplane.pb")
    assert b"train_step" in trace.read_bytes()


@pytest.mark.parametrize(
    ("window", "step_count", "expected"),
    [(range(3, 5), 1, [3, 4]), (range(3, 5), 4, [0, 4]), (range(3, 3), 4, [])],
)
def test_profiler_traces_dispatches_that_overlap_window(monkeypatch, window, step_count, expected):
    monkeypatch.setattr(jax.profiler, "trace", trace := mock.MagicMock())
    monitor, traced_steps = Monitor(mock.MagicMock(), None, window), []
    for step in range(0, 12, step_count):
        monitor.start_dispatch(step, step_count, None)
        if trace.return_value.__enter__.call_count > trace.return_value.__exit__.call_count:
            traced_steps.append(step)
    assert traced_steps == expected


def test_lion_example_sets_optimizer_of_built_in_task(tmp_path):
    path = write_example("lion.py", tmp_path)
    assert load_task(experiments.load_config(path), path).training.create_optimizer is optax.lion


def test_specialized_task_keeps_outer_optimizer_and_own_hooks(toy):
    _, inner = create_task(toy, {}, precondition_updates=dict)
    _, outer = create_task(toy, {}, create_optimizer=optax.sgd)
    task = dataclasses.replace(outer, specialize=lambda info: inner).specialize_to(None)
    assert task.training == TrainingHooks(precondition_updates=dict, create_optimizer=optax.sgd)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.schedule", "step"),
        ("optimizer.ema_decay", 1.0),
        ("optimizer.clip_norm", -1.0),
        ("accumulation_steps", 0),
        ("profile_start", 60),
    ],
)
def test_invalid_option_is_refused_before_writing(toy, tmp_path, key, value):
    with pytest.raises(UsageError, match=f"config.{key} .*got '?{value}"):
        experiments.train(toy, tmp_path / "run", {"profile_steps": 1, key: value})
    assert not (tmp_path / "run").exists()
