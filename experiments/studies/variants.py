"""The model variants that `compare` trains: overrides of one config, matched in cost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from flax import linen as nn
from ml_collections import ConfigDict

from acnn_jax.costs import count_macs
from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.data.sources import Batch, Dataset
from acnn_jax.errors import UsageError
from acnn_jax.storage.mirror import localize_source
from acnn_jax.task import Task
from acnn_jax.variables import Variables, count_parameters

from ..commands.configs import apply_overrides

ACNN, CNN, CONTROL = "ACNN", "CNN", "ACNN, shuffled side"
CONDITIONED_BASELINES = {"CNN-X": "channels", "FiLM": "film"}
"""The conditioning mode of each baseline that uses the side values, by label."""

COST_NAMES = {"parameters": "parameters", "macs": "MACs"}
"""The heading of each `Cost`."""

_CONDITIONING_KEY = "model.conditioning"
_BISECTION_STEPS = 12
_MAX_WIDTH_SCALE = 32.0

type Cost = Literal["parameters", "macs"]
"""The parameter count, or the multiply-accumulates (MACs) for one test sample."""

type Variant = dict[str, Any]
"""Config overrides by dotted key."""

type _Modes = str | Sequence[str]
type _Widths = int | tuple[int, ...]


def create_variants(
    config: ConfigDict,
    create_task: Callable[[ConfigDict], Task],
    sweep_layers: bool,
    match: Cost = "parameters",
) -> dict[str, Variant]:
    """Returns the ACNN, its baselines and its shuffled-side control, by label.

    The baselines are conditioned in the same layers as the ACNN, and resized to its cost `match`.
    `sweep_layers` adds an ablation for each layer, in which only that layer is adaptive.
    """
    if match not in COST_NAMES:
        raise UsageError(f"match must be {' or '.join(COST_NAMES)}, got {match!r}.")
    task = create_task(config)
    _validate_comparable(task, config)
    data = task.load_data(localize_source(config.data.source))
    if not data.side.names:
        raise UsageError(f"{data.name} has no side values. Name them in config.data.side.")
    batch = read_test_sample(data)

    def compute_cost(variant: Variant) -> float:
        model = create_task(apply_overrides(config, variant)).specialize_to(data.info).model
        initialize = functools.partial(model.init, train=False)
        shapes = jax.eval_shape(initialize, jax.random.key(0), batch["image"], batch["side"])
        if match == "parameters":
            return count_parameters(shapes)
        if (macs := count_sample_macs(model, shapes, batch)) is None:
            raise UsageError("match='macs' needs a model whose MACs do not depend on its inputs.")
        return macs

    modes = config.model.conditioning
    modes_by_label = {
        label: _replace_modes(modes, mode)
        for label, mode in ({CNN: "none"} | CONDITIONED_BASELINES).items()
    }
    if sweep_layers:
        modes_by_label |= _create_layer_ablations(modes)
    adaptive: Variant = {_CONDITIONING_KEY: _replace_modes(modes, "adaptive")}
    target_cost = compute_cost(adaptive)
    matched = {
        label: _match_cost(
            {_CONDITIONING_KEY: variant_modes},
            compute_cost,
            width_key=f"model.{task.width_search.key}",
            base_widths=config.model[task.width_search.key],
            multiple=task.width_search.multiple,
            target_cost=target_cost,
        )
        for label, variant_modes in modes_by_label.items()
    }
    return {ACNN: adaptive, CNN: matched[CNN], CONTROL: adaptive | {"shuffle_side": True}} | matched


def read_test_sample(data: Dataset) -> Batch:
    """Returns a batch of one test sample, with standardized side values."""
    if not len(data.test):
        raise UsageError(f"{data.name} has no test split.")
    return create_training_batch_fn(data.test, data.side, 1, 0)(0)


def count_sample_macs(model: nn.Module, variables: Variables, batch: Batch) -> float | None:
    """Returns the MACs of inference, with filter generation, or None if they depend on values."""
    apply = functools.partial(model.apply, train=False)
    try:
        return count_macs(apply, variables, batch["image"], batch["side"])
    except ValueError:
        return None


def _validate_comparable(task: Task, config: ConfigDict) -> None:
    if task.fit:
        raise UsageError("compare needs a model that is trained by gradients, but task.fit is set.")
    model_config = config.get("model", {})
    for key in ("conditioning", task.width_search.key):
        if model_config.get(key) is None:
            raise UsageError(f"compare needs config.model.{key}, but it is not set.")


def _replace_modes(modes: _Modes, new_mode: str) -> _Modes:
    """Sets the conditioned layers to `new_mode`, or all layers if none is conditioned."""
    if isinstance(modes, str):
        return new_mode
    is_static = set(modes) == {"none"}
    return tuple(new_mode if mode != "none" or is_static else mode for mode in modes)


def _create_layer_ablations(modes: _Modes) -> dict[str, _Modes]:
    if isinstance(modes, str) or len(modes) < 2:
        raise UsageError(
            "To sweep layers, config.model.conditioning must list one mode per layer for at least "
            f"2 layers, got {modes!r}."
        )
    layers = range(len(modes))
    return {
        f"ACNN, layer {layer + 1} only": tuple("adaptive" if i == layer else "none" for i in layers)
        for layer in layers
    }


def _match_cost(
    variant: Variant,
    compute_cost: Callable[[Variant], float],
    *,
    width_key: str,
    base_widths: _Widths | list[int],
    multiple: int,
    target_cost: float,
) -> Variant:
    """Adds the scaled `base_widths` whose cost is closest to `target_cost`.

    It bisects the scale geometrically, and rounds each width to a multiple of `multiple`.
    """
    base_widths = tuple(base_widths) if isinstance(base_widths, list) else base_widths

    def scale_widths(scale: float) -> _Widths:
        widths: _Widths = jax.tree.map(
            lambda width: multiple * max(round(width * scale / multiple), 1), base_widths
        )
        return widths

    cost_errors: dict[_Widths, float] = {}
    low, high = 1 / _MAX_WIDTH_SCALE, _MAX_WIDTH_SCALE
    for _ in range(_BISECTION_STEPS):
        midpoint = (low * high) ** 0.5
        if (widths := scale_widths(midpoint)) not in cost_errors:
            cost_errors[widths] = compute_cost(variant | {width_key: widths}) - target_cost
        low, high = (midpoint, high) if cost_errors[widths] < 0 else (low, midpoint)
    return variant | {width_key: min(cost_errors, key=lambda widths: abs(cost_errors[widths]))}
