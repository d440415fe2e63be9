"""Checks that a run's weights are finite, and that they belong to its model."""

import functools
from typing import Any

import jax
import numpy as np
from flax.errors import FlaxError
from flax.traverse_util import flatten_dict

from ..errors import UsageError
from ..storage.run_directory import RunDirectory
from ..task import Task
from ..variables import Variables

_TRAINED_COLLECTIONS = ("params", "batch_stats")


def read_finite_weights(run: RunDirectory) -> Variables:
    """Returns the variables of `run`, or raises `UsageError` for a NaN or an infinity."""
    variables = run.read_weights()
    for path, values in flatten_dict(variables, sep="/").items():
        if not np.isfinite(values).all():
            raise UsageError(
                f"The weights of {run.path} have NaN or infinite values in {path}. "
                "Restore the file, or train again."
            )
    return variables


def find_weight_mismatch(task: Task, variables: Variables, images: Any, sides: Any) -> str | None:
    """Describes the first variable that does not fit `task.model`. It only traces the model."""
    if task.fit:  # The shapes come from `fit`, and the model may not support `init`.
        try:
            apply = functools.partial(task.model.apply, train=False)
            jax.eval_shape(apply, variables, images, sides)
        except KeyError as error:
            return f"{error} is missing"
        except (FlaxError, IndexError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(".:")
            return f"for inputs of shape {images.shape[1:]}, {cause}"
        return None
    initialize = functools.partial(task.model.init, train=False)
    expected = _get_shapes(jax.eval_shape(initialize, jax.random.key(0), images, sides))
    actual = _get_shapes(variables)
    for path in expected | actual:
        if path not in actual:
            return f"{path} is missing"
        if path not in expected:
            return f"{path} is not in the model"
        if actual[path] != expected[path]:
            return (
                f"{path} has the shape {actual[path]}, but inputs of shape {images.shape[1:]} "
                f"need {expected[path]}"
            )
    return None


def _get_shapes(variables: Any) -> dict[str, tuple[int, ...]]:
    trained = {name: variables.get(name, {}) for name in _TRAINED_COLLECTIONS}
    return {path: leaf.shape for path, leaf in flatten_dict(trained, sep="/").items()}
