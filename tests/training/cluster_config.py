"""The toy task with an estimator and stored splits. Each host's data is a file that it reads."""

import dataclasses
import os
import runpy
import signal
import time
from pathlib import Path

import numpy as np
from flax import linen as nn

from acnn_jax.data.assignment import get_split_history
from acnn_jax.data.sources import SplitAssignment

_toy = runpy.run_path(str(Path(__file__).with_name("toy_config.py")))


class Estimator(nn.Module):
    @nn.compact
    def __call__(self, image, side, train):
        return nn.Dense(1)(image.mean(1))


def get_config():
    config = _toy["get_config"]()
    config.evaluate_every = config.checkpoint_every = config.steps
    config.estimator = {"steps": 40, "batch_size": 32}
    return config


def load_data(source):
    """Logs the stored splits that it is given, for the test to compare between hosts."""
    with Path("histories.txt").open("a") as file:
        print(get_split_history().assignment.splits.tolist(), file=file)
    assignment = SplitAssignment(np.zeros((3, 4), np.uint8), np.array([2, 0, 1]))
    fingerprint = Path("data.txt").read_text()
    return dataclasses.replace(
        _toy["load_data"](source), fingerprint=fingerprint, assignment=assignment
    )


def terminate_if_requested(variables, data):
    """Runs on process 0, after the model's last step and before the estimator's first."""
    if (request := Path("terminate")).exists():
        request.unlink()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)  # For the notice to reach the other process.
    return variables


def get_task(config):
    task = dataclasses.replace(_toy["get_task"](config), load_data=load_data)
    hooks = dataclasses.replace(task.training, initialize_variables=terminate_if_requested)
    estimator = dataclasses.replace(
        task,
        model=Estimator(),
        loss=lambda y, batch: (y - batch["side"])[:, 0] ** 2,
        training=hooks,
    )
    return dataclasses.replace(task, estimator=estimator)
