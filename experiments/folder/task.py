"""Validates the config, and creates the `Task` for its kind of target."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from acnn_jax.data.sources import DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.task import Task

from .classification import create_classification_task
from .counting import create_counting_task
from .regression import create_regression_task
from .restoration import create_restoration_task
from .side_columns import find_rotation_column, parse_side_columns

MIN_SIZE, MAX_SIZE = 8, 4096
MAX_SHIFT = 0.5

_TASK_FACTORIES: dict[str, Callable[[ConfigDict, DatasetInfo[Any] | None], Task]] = {
    "classify": create_classification_task,
    "regress": create_regression_task,
    "count": create_counting_task,
    "restore": create_restoration_task,
}


def get_task(config: ConfigDict, info: DatasetInfo | None = None) -> Task:
    """Returns the task, specialized to the training data if `info` is given."""
    _validate_config(config)
    if not parse_side_columns(config.data.side):
        config = ConfigDict(config.to_dict())
        config.model.conditioning = ("none",)
    return dataclasses.replace(
        _TASK_FACTORIES[config.kind](config, info),
        ignores_side=set(config.model.conditioning) == {"none"},
        specialize=lambda training_info: get_task(config, training_info),
    )


def _validate_config(config: ConfigDict) -> None:
    data = config.data
    if config.kind not in _TASK_FACTORIES:
        raise UsageError(
            f"config.kind must be one of {', '.join(_TASK_FACTORIES)}, got {config.kind!r}."
        )
    # Only counting and restoration have data.crop, and only counting has data.sigma.
    for key in ("size", "crop"):
        if key in data and not MIN_SIZE <= data[key] <= MAX_SIZE:
            raise UsageError(
                f"config.data.{key} must be from {MIN_SIZE} to {MAX_SIZE}, got {data[key]}."
            )
    if "sigma" in data and data.sigma <= 0:
        raise UsageError(f"config.data.sigma must be positive, got {data.sigma}.")
    # Only classification and regression have these keys.
    if not 0 <= data.get("shift", 0) <= MAX_SHIFT:
        raise UsageError(
            f"config.data.shift is a fraction of the image size and must be from 0 to {MAX_SHIFT}, "
            f"got {data.shift}."
        )
    for section, key in (("data", "exposure"), ("model", "side_noise")):
        if not (value := config[section].get(key, 0)) >= 0:
            raise UsageError(f"config.{section}.{key} must be 0 or more, got {value}.")
    if data.get("flip") and (name := find_rotation_column(data.side)):
        raise UsageError(f"config.data.flip must be False: a flip negates the rotation {name}.")
    if config.model.width < 1:
        raise UsageError(f"config.model.width must be positive, got {config.model.width}.")
    if data.target.casefold() in (name.casefold() for name, _ in parse_side_columns(data.side)):
        raise UsageError(
            f"config.data.side must not include the target {data.target!r}, got {data.side!r}."
        )
