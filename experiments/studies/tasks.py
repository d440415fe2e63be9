"""The task of a run in `compare` or `sweep`."""

import dataclasses

import jax
from ml_collections import ConfigDict

from acnn_jax.errors import UsageError
from acnn_jax.task import Task

from ..commands.configs import load_task


def load_study_task(config: ConfigDict, config_name: str | None) -> Task:
    """Returns the task without its side estimator, which a study does not score."""
    if (process_count := jax.process_count()) > 1:
        raise UsageError(
            f"compare and sweep run in one process, but the cluster has {process_count}. Call "
            "configure_process(distributed=False)."
        )
    return _remove_estimator(load_task(config, config_name))


def _remove_estimator(task: Task) -> Task:
    return dataclasses.replace(
        task, estimator=None, specialize=lambda info: _remove_estimator(task.specialize_to(info))
    )
