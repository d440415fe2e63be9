"""The `Task` of digit recognition."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optax
from flax import linen as nn
from jax import Array
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data.images import read_image, to_unit_range
from acnn_jax.data.sources import Batch, DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.inference.predictors import ColumnPredictor, compute_class_columns
from acnn_jax.predictor import InputSpec
from acnn_jax.task import EvaluationHooks, Task, TrainingHooks, WidthSearch, create_estimator_task
from acnn_jax.variables import Params

from .data import OFFLINE_SOURCE, DigitFacts, load_data, load_limits
from .domain import Limits, check_domain
from .idx import IMAGE_SIZE
from .models import FIRST_LAYER, NETWORKS, NoiseEstimator, PaperNet


def get_task(config: ConfigDict, info: DatasetInfo[DigitFacts] | None = None) -> Task:
    """Creates the task. `info` describes the training data, once it has been loaded."""
    is_static = config.model.conditioning == "none"
    load_digits = functools.partial(load_data, config.data)
    get_limits = functools.cache(lambda: load_limits(config.data, info.facts if info else {}))
    return Task(
        model=_create_network(config.model),
        load_data=load_digits,
        loss=_compute_cross_entropy,
        metrics=_compute_error_percent,
        objective="error_percent",
        ignores_side=is_static,
        training=TrainingHooks(precondition_updates=_create_preconditioner(config.model)),
        evaluation=EvaluationHooks(offline_source=OFFLINE_SOURCE),
        predictor=ColumnPredictor(
            InputSpec((IMAGE_SIZE, IMAGE_SIZE, 1)),
            lambda path: _read_digit(path, get_limits()),
            functools.partial(compute_class_columns, range(10)),
            lambda sample: int(sample["label"]),
        ),
        estimator=None if is_static else create_estimator_task(NoiseEstimator(), load_digits),
        specialize=functools.partial(get_task, config),
        width_search=WidthSearch("dense"),
    )


def _create_network(model_config: ConfigDict) -> nn.Module:
    if model_config.network not in NETWORKS:
        raise UsageError(
            f"config.model.network must be {' or '.join(NETWORKS)}, got {model_config.network!r}."
        )
    for key in ("filters", "hidden", "dense"):
        if np.any(np.less(model_config[key], 1)):
            raise UsageError(f"config.model.{key} must be positive, got {model_config[key]}.")
    network: nn.Module = NETWORKS[model_config.network](
        conditioning=model_config.conditioning,
        filters=tuple(model_config.filters),
        dense=model_config.dense,
        hidden=tuple(model_config.hidden),
    )
    if isinstance(network, PaperNet):
        # The default is for variants that omit the key, and for runs stored before it existed.
        network = network.clone(threshold_init=model_config.get("threshold_init", True))
    return network


def _create_preconditioner(model_config: ConfigDict) -> Callable[[Params], Params] | None:
    """Returns a function that scales the first layer's updates, or None for a factor of 1."""
    # The default is for variants that omit the key, and for runs stored before it existed.
    factor = model_config.get("first_layer_rate_factor", 1.0)
    if not factor > 0:
        raise UsageError(f"config.model.first_layer_rate_factor must be positive, got {factor}.")

    def scale_first_layer_updates(updates: Params) -> Params:
        return updates | {FIRST_LAYER: optax.tree.scale(factor, updates[FIRST_LAYER])}

    return None if factor == 1 else scale_first_layer_updates


def _compute_cross_entropy(logits: Array, batch: Batch) -> Array:
    losses: Array = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return losses


def _compute_error_percent(logits: Array, batch: Batch) -> dict[str, Array]:
    return {"error_percent": 100.0 * (logits.argmax(-1) != batch["label"]).astype(float)}


def _read_digit(path: Path, limits: Limits) -> NDArray[np.float32]:
    image = read_image(path, "L")
    if image.shape != (IMAGE_SIZE, IMAGE_SIZE):
        # Resampling would blend the noise into gray values, which the networks treat as signal.
        raise UsageError(
            f"{path} is {image.shape[1]}x{image.shape[0]}. Digit models require MNIST's format: "
            "28x28 pixels, with a light foreground on black."
        )
    check_domain(image, limits, path)
    return to_unit_range(image[..., None])
