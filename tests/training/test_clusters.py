"""Hosts without a shared disk, preemption, and Slurm."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from acnn_jax import UsageError, experiments
from acnn_jax.errors import Preempted
from acnn_jax.runtime.distributed import initialize_distributed
from acnn_jax.training.recorder import TrainingRecorder

CONFIG = f"--config={Path(__file__).with_name('cluster_config.py')}"


def run_on_hosts(hosts, *arguments):
    """Runs a command in each host's own directory. Returns the statuses and process 0's output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_NUM_PROCESSES": str(len(hosts))}
    environment |= {f"JAX_COORDINATOR_{key}ADDRESS": address for key in ("", "BIND_")}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "acnn_jax.experiments.cli", *arguments, CONFIG],
            cwd=host,
            env=environment | {"JAX_PROCESS_ID": str(index)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index, host in enumerate(hosts)
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
        print(*outputs)
        return [process.returncode for process in processes], outputs[0]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def hosts(tmp_path):
    directories = [tmp_path / "host0", tmp_path / "host1"]
    for directory in directories:
        directory.mkdir()
        (directory / "data.txt").write_text("same")
    return directories


@pytest.mark.slow
def test_hosts_without_shared_disk_stop_before_estimator_and_resume(hosts):
    (hosts[1] / "run").mkdir()
    (hosts[1] / "run/run.json").write_text("Reading this raises an error.")
    (hosts[0] / "terminate").touch()
    assert run_on_hosts(hosts, "train", "--workdir=run")[0] == [143, 143]
    assert (hosts[0] / "run/weights.safetensors").exists()
    assert list(hosts[0].glob("run/estimator/checkpoints/latest/*"))
    assert not (hosts[0] / "run/estimator/weights.safetensors").exists()

    assert run_on_hosts(hosts, "train", "--workdir=run")[0] == [0, 0]
    statuses, output = run_on_hosts(hosts, "evaluate", "run", "--json")
    assert statuses == [0, 0]
    scores = json.loads(re.search(r"^\{.*", output, re.MULTILINE)[0])
    assert scores["id"] == scores["blind"]["id"] == pytest.approx(500)
    for host in hosts:
        assert (host / "histories.txt").read_text() == "[]\n[2, 0, 1]\n[2, 0, 1]\n"
    assert [path.name for path in (hosts[1] / "run").iterdir()] == ["run.json"]


@pytest.mark.slow
def test_hosts_with_different_data_are_refused(hosts):
    (hosts[1] / "data.txt").write_text("different")
    statuses, output = run_on_hosts(hosts, "train", "--workdir=run")
    assert statuses[0] == 2
    assert statuses[1] != 0
    assert "processes [1] differs" in output


def test_sigterm_during_last_checkpoint_is_not_lost(toy, tmp_path, monkeypatch):
    record_step = TrainingRecorder.record_step

    def record_then_terminate(*arguments):
        record_step(*arguments)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(TrainingRecorder, "record_step", record_then_terminate)
    with pytest.raises(Preempted):
        experiments.train(toy, tmp_path, {"steps": 1})
    assert experiments.train(toy, tmp_path, {"steps": 1}).run.weights_file.exists()


def get_initialize_options(monkeypatch, environment):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
        patch.setattr(os, "environ", environment)
        initialize_distributed()
    return calls[0]


def create_slurm_environment(visible, tasks_per_node, local_id):
    return {
        "CUDA_VISIBLE_DEVICES": visible,
        "SLURM_STEP_NUM_TASKS": "8",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": "2",
        "SLURM_LOCALID": str(local_id),
    }


@pytest.mark.parametrize(
    ("visible", "tasks_per_node", "local_id", "variables", "expected"),
    [
        ("0,1,2,3", "1(x8)", 0, {}, [0, 1, 2, 3]),
        ("0,1,2,3", "4(x3)", 3, {}, [3]),
        ("4,5,6,7", "3(x2),2", 1, {}, [2, 3]),
        ("3", "4(x3)", 3, {"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("2,3", "2(x4)", 1, {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("0,1", "2(x4)", 1, {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"}, [0, 1]),
        ("0,1", "2(x4)", 1, {"SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ("0,1", "2(x4)", 1, {"SLURM_GPUS_PER_TASK": "1"}, [1]),  # With --gpu-bind=none.
        ("0,1,2,3", "1(x8)", 0, {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
        ("", "1(x8)", 0, {}, None),
    ],
)
def test_slurm_task_gets_its_share_of_gpus(
    monkeypatch, visible, tasks_per_node, local_id, variables, expected
):
    environment = create_slurm_environment(visible, tasks_per_node, local_id) | variables
    assert get_initialize_options(monkeypatch, environment) == {"local_device_ids": expected}


def test_indivisible_gpu_count_names_override(monkeypatch):
    with pytest.raises(UsageError, match=r"3 Slurm tasks.* 4 GPUs.*JAX_LOCAL_DEVICE_IDS"):
        get_initialize_options(monkeypatch, create_slurm_environment("0,1,2,3", "3(x3)", 0))


def test_mpi4py_detection_is_requested_by_name(monkeypatch):
    options = get_initialize_options(monkeypatch, {"ACNN_CLUSTER": "mpi4py"})
    assert options == {"cluster_detection_method": "mpi4py"}


@pytest.mark.parametrize(("status", "expected"), [(143, "requeue 7\n"), (0, ""), (2, "")])
def test_documented_slurm_script_requeues_only_after_sigterm(status, expected):
    page = (Path(__file__).parents[2] / "docs/launching.md").read_text("utf-8")
    script = re.search(r"#!/bin/bash\n#SBATCH.*?(?=```)", page, re.DOTALL)[0]
    mocks = f'SLURM_JOB_ID=7; srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}\n'
    result = subprocess.run(["bash", "-c", mocks + script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, expected)
