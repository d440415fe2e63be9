"""The config keys that the training loop reads: defaults, validation and comparison."""

import json
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from ..errors import UsageError
from .version import FORMAT_VERSION

_DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "steps": 1000,
    "batch_size": 128,
    "accumulation_steps": 1,
    "micro_batch_size": 0,
    "evaluate_every": 1000,
    "checkpoint_every": 1000,
    "log_every": 100,
    "profile_start": 10,
    "profile_steps": 0,
    "init_from": "",
    "compute_dtype": "float32",
    "steps_per_dispatch": 0,
    "input_shards": 0,
    "shuffle_side": False,
    "data": {"source": ""},
    "optimizer": {
        "name": "adamw",
        "learning_rate": 1e-3,
        "matrix_learning_rate": 1e-2,
        "weight_decay": 0.0,
        "warmup": 0.05,
        "schedule": "linear",
        "clip_norm": 0.0,
        "ema_decay": 0.0,
    },
}
_MINIMA = {
    **dict.fromkeys(["steps", "batch_size", "evaluate_every", "checkpoint_every", "log_every"], 1),
    **dict.fromkeys(["seed", "micro_batch_size", "optimizer.weight_decay", "optimizer.warmup"], 0),
    **dict.fromkeys(["optimizer.learning_rate", "optimizer.matrix_learning_rate"], 0),
    **dict.fromkeys(["steps_per_dispatch", "input_shards", "profile_start", "profile_steps"], 0),
    **dict.fromkeys(["optimizer.clip_norm", "optimizer.ema_decay"], 0),
    "accumulation_steps": 1,
}
_FRACTION_KEYS = {"optimizer.warmup", "optimizer.ema_decay"}
_CHOICES = {
    "compute_dtype": ("float32", "bfloat16"),
    "optimizer.name": ("adamw", "muon"),
    "optimizer.schedule": ("linear", "cosine", "constant"),
}
_KEYS_IGNORED_BY_FORMAT_1 = {"optimizer.schedule", "optimizer.clip_norm", "optimizer.ema_decay"}
# These change neither the weights nor which checkpoint is best.
_RESUME_MUTABLE_KEYS = {
    "log_every",
    "checkpoint_every",
    "steps_per_dispatch",
    "profile_start",
    "profile_steps",
    "data.source",
}


def add_defaults(config: ConfigDict) -> ConfigDict:
    """Returns a locked copy of `config` with every key that the loop reads."""
    complete = ConfigDict(_DEFAULTS, type_safe=False)
    complete.update(ConfigDict(config.to_dict()))
    return ConfigDict(complete.to_dict()).lock()


def validate_config(config: ConfigDict) -> None:
    for key, value in flatten_dict(config.to_dict(), sep=".").items():
        if _is_unknown_key(key):
            raise UsageError(
                f"config.{key} is not a key of the optimizer. Its keys are "
                f"{', '.join(_DEFAULTS['optimizer'])}."
            )
        name = key.removeprefix("estimator.")
        if name in _MINIMA and not value >= _MINIMA[name]:
            raise UsageError(f"config.{key} must be at least {_MINIMA[name]}, got {value}.")
        if name in _FRACTION_KEYS and value >= 1:
            raise UsageError(f"config.{key} is a fraction and must be below 1, got {value}.")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise UsageError(f"config.{key} must be {' or '.join(_CHOICES[name])}, got {value!r}.")
    if config.profile_steps and config.profile_start >= config.steps:
        raise UsageError(
            f"config.profile_start must be below the {config.steps} steps, "
            f"got {config.profile_start}."
        )
    if config.batch_size % (config.input_shards or 1):
        raise UsageError(
            f"config.input_shards must divide the batch size of {config.batch_size}, "
            f"got {config.input_shards}."
        )


def serialize_config(config: ConfigDict) -> dict[str, Any]:
    """Returns `config` after a round trip through JSON, as a run directory stores it."""
    try:
        serialized: dict[str, Any] = json.loads(json.dumps(config.to_dict()))
    except TypeError as error:
        raise UsageError(f"A config holds only numbers, text and lists of them: {error}.") from None
    return serialized


def deserialize_config(stored: dict[str, Any], format_version: int = FORMAT_VERSION) -> ConfigDict:
    """Returns a run's complete config, without the keys that had no effect on its training."""
    values = flatten_dict(stored, keep_empty_nodes=True)
    ignored_keys = _KEYS_IGNORED_BY_FORMAT_1 if format_version == 1 else set()
    known = {
        path: value
        for path, value in values.items()
        if not _is_unknown_key(key := ".".join(path))
        and key.removeprefix("estimator.") not in ignored_keys
    }
    return add_defaults(ConfigDict(unflatten_dict(known)))


def describe_differences(stored: dict[str, Any], requested: dict[str, Any]) -> list[str]:
    """Describes each key that differs between two serialized configs and affects the result."""
    before, after = flatten_dict(stored, sep="."), flatten_dict(requested, sep=".")
    return [
        f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
        for key in sorted((before.keys() | after.keys()) - _RESUME_MUTABLE_KEYS)
        if before.get(key) != after.get(key) and not _is_unknown_key(key)
    ]


def _is_unknown_key(key: str) -> bool:
    """Returns whether the dotted `key` is an optimizer key that the loop does not read."""
    section, _, name = key.removeprefix("estimator.").partition(".")
    return section == "optimizer" and name not in ("", *_DEFAULTS["optimizer"])
