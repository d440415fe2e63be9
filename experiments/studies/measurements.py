"""What the verdict needs from a finished run, beyond its mean scores."""

import math
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from acnn_jax.data.sources import TableSource
from acnn_jax.errors import UsageError
from acnn_jax.files import write_atomically
from acnn_jax.inference.model import TrainedModel
from acnn_jax.storage.run_directory import RunDirectory

from .intervals import SampleScores
from .variants import count_sample_macs, read_test_sample

_FILE_NAME = "test_samples.safetensors"


class Measurements(NamedTuple):
    """A run's objective on each test sample, and its cost.

    Attributes:
      scores: the objective. Unless the test split is a `TableSource`, each sample is its own group.
      macs: the multiply-accumulates for one test sample, or None if they depend on its values.
    """

    scores: SampleScores
    macs: float | None


def measure_run(model: TrainedModel) -> Measurements:
    """Returns the measurements of a finished run, which it caches in the run directory."""
    path = model.run.path / _FILE_NAME
    if not path.exists():
        write_atomically(path, safetensors.numpy.save(_evaluate_samples(model)))
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        scores, macs = SampleScores(arrays["values"], arrays["groups"]), arrays["macs"].item()
    except (KeyError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is damaged: {error}. Delete it to evaluate again.") from None
    return Measurements(scores, None if math.isnan(macs) else macs)


def read_losses(run: RunDirectory) -> dict[str, float] | None:
    """Returns the first and last logged training losses and the last validation loss, if any."""
    rows = run.read_metrics()
    if not rows or "validation/loss" not in rows[-1]:
        return None
    return {
        "first_training": rows[0]["train/loss"],
        "training": rows[-1]["train/loss"],
        "validation": rows[-1]["validation/loss"],
    }


def _evaluate_samples(model: TrainedModel) -> dict[str, NDArray[np.number]]:
    data = model.load_data()
    values = model.evaluator(model.variables, data.test)[0][model.task.objective]
    groups = data.test.get_groups() if isinstance(data.test, TableSource) else range(len(values))
    macs = count_sample_macs(model.task.model, model.variables, read_test_sample(data))
    return {
        "values": np.array(values, np.float64),
        "groups": np.array(groups, np.int64),
        "macs": np.array(math.nan if macs is None else macs, np.float64),
    }
