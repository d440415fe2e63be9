"""Divides a node's GPUs among the tasks of a Slurm step. JAX's default is one for each task."""

import re
from collections.abc import Mapping

from ..errors import UsageError


def select_local_devices(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's indices among its visible GPUs, or None to leave the choice to JAX."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not visible or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    gpu_count = len(visible.split(","))
    is_bound_to_task = gpu_count in (1, _get_gpus_per_task(environment))
    if is_bound_to_task or gpu_count < int(environment.get("SLURM_GPUS_ON_NODE", 0)):
        return list(range(gpu_count))
    task_count = _get_local_task_count(environment)
    gpus_per_task, remainder = divmod(gpu_count, task_count)
    if remainder:
        raise UsageError(
            f"The {task_count} Slurm tasks on this node cannot share its {gpu_count} GPUs equally. "
            "Change --ntasks-per-node, or list each task's GPUs in JAX_LOCAL_DEVICE_IDS."
        )
    start = gpus_per_task * int(environment["SLURM_LOCALID"])
    return list(range(start, start + gpus_per_task))


def _get_gpus_per_task(environment: Mapping[str, str]) -> int | None:
    """Parses `--gpus-per-task`, from values such as "2", "a100:2" and "cpu=8,gres/gpu=2"."""
    if count := environment.get("SLURM_GPUS_PER_TASK"):
        return int(count.rpartition(":")[2])
    match = re.search(r"gpu[^,]*[:=](\d+)(,|$)", environment.get("SLURM_TRES_PER_TASK", ""))
    return int(match[1]) if match else None


def _get_local_task_count(environment: Mapping[str, str]) -> int:
    """Parses the run-length encoded task counts of the nodes, such as "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    return counts[int(environment["SLURM_NODEID"])]
