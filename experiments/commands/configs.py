"""Finds a config, applies overrides to it, and finds the task that it describes."""

import ast
import importlib
import inspect
import os
import runpy
from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from acnn_jax.errors import UsageError
from acnn_jax.paths import parse_local_path
from acnn_jax.storage import run_config
from acnn_jax.task import Task

type Overrides = Mapping[str, Any]
"""Config values by dotted key."""

PUBLISHED_EXPERIMENTS = ("digits", "deconvolution", "counting", "transfer")
EXPERIMENTS = (*PUBLISHED_EXPERIMENTS, "folder")


def load_config(name: str, overrides: Overrides | None = None) -> ConfigDict:
    """Loads a config by name.

    Args:
      name: EXPERIMENT:VARIANT or FILE.py[:VARIANT]. A file defines `get_config()` or
        `get_config(variant)`. Its config names a built-in `experiment`, or else the file also
        defines `get_task(config)`.
      overrides: values by dotted key. Text is parsed as the key's type.

    Returns:
      A config with every key that the training loop reads.

    Example:
      >>> load_config("digits:acnn_2conv", {"steps": "500"}).steps
      500
    """
    namespace, variant = _load_config_namespace(name)
    get_config = namespace.get("get_config")
    if get_config is None:
        raise UsageError(f"{name} defines no get_config().")
    arguments = [variant] if variant else []
    try:
        inspect.signature(get_config).bind(*arguments)
    except TypeError:
        problem = "takes no variant" if variant else f"needs a variant: {name}:VARIANT"
        raise UsageError(f"The get_config of {name} {problem}.") from None
    try:
        config = get_config(*arguments)
    except LookupError as error:  # Config files do not import UsageError.
        raise UsageError(f"{name}: {error.args[0]}") from None
    return apply_overrides(config, overrides)


def apply_overrides(config: ConfigDict, overrides: Overrides | None) -> ConfigDict:
    """Returns a complete copy of `config`. A text override is parsed as its key's type."""
    config = run_config.add_defaults(config)
    for key, value in (overrides or {}).items():
        _apply_override(config, key, value)
    return config


def resolve_config(config: str | ConfigDict, overrides: Overrides | None) -> ConfigDict:
    """Returns a complete copy of a config, or of a named one, with `overrides` applied."""
    if isinstance(config, str):
        return load_config(config, overrides)
    return apply_overrides(config, overrides)


def load_task(config: ConfigDict, name: str | None = None) -> Task:
    """Returns the task that the config file `name` defines, or else that of `config.experiment`."""
    get_task = _load_config_namespace(name)[0].get("get_task") if name else None
    if get_task is None:
        if config.get("experiment") not in EXPERIMENTS:
            raise UsageError(
                "This config names no built-in experiment. Give the file that defines its "
                "get_task, as --config=FILE.py: opening a run directory never runs code."
            )
        get_task = importlib.import_module(f"..{config.experiment}.task", __package__).get_task
    task: Task = get_task(config)
    return task


def _load_config_namespace(name: str) -> tuple[dict[str, Any], str]:
    """Returns the namespace of a config file or module, and the requested variant."""
    file, _, variant = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    file, variant = (file, variant) if file else (name, "")
    if file in EXPERIMENTS:
        return vars(importlib.import_module(f"..{file}.config", __package__)), variant
    if file.endswith(".py") and parse_local_path(file, "config").is_file():
        return runpy.run_path(file), variant
    raise UsageError(
        f"{file} is neither an experiment ({', '.join(EXPERIMENTS)}) nor an existing .py file."
    )


def _apply_override(config: ConfigDict, key: str, value: Any) -> None:
    current = flatten_dict(config.to_dict(), sep=".")
    if key not in current:
        raise UsageError(f"The config has no key {key!r}. Its keys are {', '.join(current)}.")
    try:
        config.update_from_flattened_dict({key: _cast_to_type_of(current[key], value)})
    except OverflowError, SyntaxError, TypeError, ValueError:
        message = f"config.{key} takes a value like {current[key]!r}, got {value!r}."
        raise UsageError(message) from None


def _cast_to_type_of(default: Any, value: Any) -> Any:
    """Converts `value` to the type of `default`, and parses it if it is text."""
    if isinstance(default, str):
        return ",".join(value) if isinstance(value, tuple | list) else os.fspath(value)
    is_text_list = isinstance(default, tuple | list) and default and isinstance(default[0], str)
    if is_text_list and isinstance(value, str) and not {*value} & {*"'\"(["}:
        value = [word.strip() for word in value.split(",")]
    if isinstance(value, str):
        value = ast.literal_eval(value.capitalize() if isinstance(default, bool) else value)
    if isinstance(default, tuple | list):
        items = value if isinstance(value, tuple | list) else [value]
        return type(default)(
            _cast_to_type_of(default[0], item) if default else item for item in items
        )
    if default is not None and type(default)(value) != value:
        raise ValueError(value)
    return value if default is None else type(default)(value)
