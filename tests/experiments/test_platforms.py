"""Every experiment's training step, on several devices and hosts and for accelerators."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_config, load_task
from jax.sharding import Mesh

from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.data.sources import ShardAssignment
from acnn_jax.runtime import distributed, sharding
from acnn_jax.storage.run_directory import RunDirectory
from acnn_jax.training.step import create_train_state, create_train_step

NAMES = ["digits:acnn_2conv", "deconvolution:acnn", "counting:acnn_v3", "folder:classify"]


@pytest.fixture
def get_tiny_overrides(bars, survey):
    def get_overrides(name):
        by_experiment = {
            "digits": {"data.source": bars, "estimator.steps": 1},
            "deconvolution": {
                "data.crop": 16,
                "data.test_crop": 16,
                "data.test.radius": 3,
                "estimator.trees": 0,
                "model.taps": 15,
                "model.filters": 2,
                "model.pseudo_inverse": False,
            },
            "counting": {
                "data.rendered_frames": 1,
                "data.scale": 0.1,
                "data.strip": 2,
                "model.filters": "2,2",
            },
            "folder": {
                "data.source": survey,
                "data.side": "camera",
                "data.size": 16,
                "model.width": 2,
            },
        }
        common = {"steps": 4, "batch_size": 4, "log_every": 1, "optimizer.name": "adamw"}
        return by_experiment[name.partition(":")[0]] | common | {"input_shards": 2}

    return get_overrides


def prepare_step(name, overrides, device_count):
    config = load_config(name, overrides)
    task, mesh = (
        load_task(config),
        Mesh(np.array(jax.devices()[:device_count]), (sharding.BATCH_AXIS,)),
    )
    data = task.load_data(config.data.source)
    task = task.specialize_to(data.info)
    batch = create_training_batch_fn(data.train, data.side, 4, 0)(0)
    return (
        create_train_step(task, config, mesh),
        jax.device_get(create_train_state(task, config, batch)),
        batch,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "deconvolution:demo", "counting:best"])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_lowers_for_accelerators_in_bfloat16(get_tiny_overrides, name, platform, monkeypatch):
    overrides = get_tiny_overrides(name) if name in NAMES else {"batch_size": 4}
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    step, state, batch = prepare_step(name, overrides | {"compute_dtype": "bfloat16"}, 4)
    text = step.trace(state, batch).lower(lowering_platforms=(platform,)).as_text()
    assert "bf16" in text
    assert "all_gather" not in text
    assert {
        leaf.dtype for leaf in jax.tree.leaves(jax.eval_shape(step, state, batch)[0].params)
    } == {np.dtype("f")}


def launch_processes(name, overrides, workdir, process_count, devices_per_process):
    """Starts `process_count` training processes that communicate over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "acnn_jax.experiments.cli", "train", f"--config={name}"]
    command += [f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in overrides.items())]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices_per_process)}
    if process_count > 1:
        environment |= {f"JAX_COORDINATOR_{key}ADDRESS": address for key in ("", "BIND_")}
        environment |= {"JAX_NUM_PROCESSES": str(process_count)}
    return [
        subprocess.Popen(command, env=environment | {"JAX_PROCESS_ID": str(i)})
        for i in range(process_count)
    ]


def wait_for_statuses(processes):
    try:
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()


def read_curves(workdir):
    rows = RunDirectory(workdir).read_metrics()
    return {f"{row['step']} {k}": v for row in rows for k, v in row.items() if "/" in k}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_two_hosts_match_single_device_metrics(get_tiny_overrides, name, tmp_path):
    assert wait_for_statuses(
        launch_processes(name, get_tiny_overrides(name), tmp_path / "one", 1, 1)
    ) == [0]
    assert wait_for_statuses(
        launch_processes(name, get_tiny_overrides(name), tmp_path / "four", 2, 2)
    ) == [0, 0]
    assert json.loads((tmp_path / "four/run.json").read_bytes())["hardware"] == "4 x cpu"
    assert read_curves(tmp_path / "four") == pytest.approx(
        read_curves(tmp_path / "one"), rel=1e-3, abs=1e-4
    )
    step, *operands = prepare_step(name, get_tiny_overrides(name), 4)
    compiled = step.lower(*operands).compile().as_text()
    assert "all-reduce" in compiled
    assert "all-gather" not in compiled


@pytest.mark.slow
def test_two_hosts_resume_after_sigterm_and_sigkill(toy, tmp_path):
    overrides = {"steps": 900, "checkpoint_every": 50, "evaluate_every": 300, "model.dropout": 0.0}

    def list_checkpoints():
        return {
            path.name
            for path in tmp_path.glob("interrupted/checkpoints/latest/*")
            if path.name.isdigit()
        }

    for signal_number, expected in ((signal.SIGTERM, [143, 143]), (signal.SIGKILL, None)):
        before, processes = (
            list_checkpoints(),
            launch_processes(toy, overrides, tmp_path / "interrupted", 2, 1),
        )
        while not list_checkpoints() - before and processes[0].poll() is None:
            time.sleep(0.01)
        processes[1].send_signal(signal_number)
        statuses = wait_for_statuses(processes)
        assert statuses == expected if expected else all(statuses)
    for name in ("interrupted", "uninterrupted"):
        assert wait_for_statuses(launch_processes(toy, overrides, tmp_path / name, 2, 1)) == [0, 0]
    weights = [
        (tmp_path / name / "weights.safetensors").read_bytes()
        for name in ("interrupted", "uninterrupted")
    ]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("environment", "joins"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
    ],
)
def test_distributed_initializes_only_for_described_cluster(monkeypatch, environment, joins):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append(a))
    monkeypatch.setattr(os, "environ", environment)
    distributed.initialize_distributed()
    assert len(calls) == joins


def test_host_shards_concatenate_to_full_batch(toy):
    data = load_task(load_config(toy), toy).load_data("")
    full_batch, *shards = (
        create_training_batch_fn(data.train, data.side, 8, 0, ShardAssignment(2, indices))(3)[
            "id"
        ].tolist()
        for indices in (range(2), range(1), range(1, 2))
    )
    assert full_batch == shards[0] + shards[1]
