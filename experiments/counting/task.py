"""The crowd counting task."""

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

from acnn_jax.data.sources import Batch, DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.predictor import InputSpec
from acnn_jax.task import Task, WidthSearch
from acnn_jax.variables import Variables

from ..common.density.model import MapNet
from ..common.density.predictor import DensityPredictor
from ..common.density.task import Outputs, create_density_task, create_map_task
from .data import load_data, load_signature
from .frames import CountingFacts
from .models import create_model
from .prediction import FrameLoader
from .ridge import PatternRidge

_MIN_GAIN, _MAX_GAIN = 0.8, 1.25  # A larger count error is not a calibration error.
_EXPORT_SHAPE = (240, 320)  # The default of `export`: Mall's frames at half size.


def get_task(config: ConfigDict, info: DatasetInfo[CountingFacts] | None = None) -> Task:
    """Creates the task. `info` describes the training data, once it has been loaded."""
    _validate_data_config(config.data)
    model = create_model(config)
    # The default is for run directories that were stored without this key.
    calibrate = config.model.get("calibrate", False)
    load_source = functools.partial(load_data, config.data, model, info=info)
    if isinstance(model, MapNet):
        task = create_map_task(model, load_source, config.model.count_weight)
    else:
        loss = functools.partial(_compute_squared_loss, config.model)
        task = create_density_task(model, load_source, loss)
    return dataclasses.replace(
        task,
        fit=model.fit if isinstance(model, PatternRidge) else None,
        training=dataclasses.replace(
            task.training, calibrate_variables=_calibrate_gain if calibrate else None
        ),
        predictor=_create_predictor(config.data, model.stride, info) if info else None,
        specialize=functools.partial(get_task, config),
        width_search=WidthSearch("width" if isinstance(model, MapNet) else "filters"),
    )


def _create_predictor(
    config: ConfigDict, stride: int, info: DatasetInfo[CountingFacts]
) -> DensityPredictor:
    varies_by_row = {"perspective", "row"} & set(config.side)
    input_spec = InputSpec(
        image_shape=(*_EXPORT_SHAPE, 3 if config.colour else 1),
        side_map_shape=(_EXPORT_SHAPE[0], 1) if varies_by_row else (),
    )
    get_signature = functools.cache(lambda: load_signature(config, info.facts))
    return DensityPredictor(
        input_spec,
        stride,
        lambda side, _, mask: (
            FrameLoader(info, config.colour, side, mask, get_signature).load_sample
        ),
    )


def _validate_data_config(config: ConfigDict) -> None:
    for key in ("sigma", "strip", "rendered_frames"):
        if config[key] <= 0:
            raise UsageError(f"config.data.{key} must be positive, got {config[key]}.")
    if config.scale < 0:
        raise UsageError(f"config.data.scale must be 0 or more, got {config.scale}.")
    if len(config.crop) != 2 or min(config.crop) <= 0:
        raise UsageError(f"config.data.crop must be two positive sizes, got {config.crop}.")
    if not config.zooms or min(config.zooms) <= 0:
        raise UsageError(
            f"config.data.zooms must be one or more positive factors, got {config.zooms}."
        )
    if not config.side:
        raise UsageError(
            f"config.data.side must name a side value, got {config.side}. Every dataset has 'row'."
        )
    if not config.bands or not set(config.bands) <= {1, 2, 3}:
        raise UsageError(
            f"config.data.bands must list some of 1, 2 and 3 (from the top), got {config.bands}."
        )


def _compute_squared_loss(config: ConfigDict, outputs: Outputs, batch: Batch) -> Array:
    """Sums the squared density error, any classification loss and the absolute count error."""
    # The defaults are for MCNN, and for run directories that were stored without these keys.
    density_scale, count_weight = config.get("density_scale", 1), config.get("count_weight", 0.0)
    errors = (outputs["density"] - batch["density"]) * density_scale
    losses: Array = errors**2
    if "people" in outputs:
        losses += config.auxiliary_weight * optax.softmax_cross_entropy_with_integer_labels(
            outputs["people"], batch["people"]
        )
    count_errors = abs((errors * batch["weight"]).mean((1, 2)))
    loss: Array = jnp.mean(losses * batch["weight"], (1, 2)) + count_weight * count_errors
    return loss


def _calibrate_gain(variables: Variables, means: Mapping[str, float]) -> Variables:
    """Adds a gain that cancels the validation bias: networks undercount on unseen frames."""
    predicted = means["people"] + means["bias"]
    gain = np.clip(means["people"] / predicted, _MIN_GAIN, _MAX_GAIN) if predicted > 0 else 1
    return variables | {"calibration": {"gain": np.float32(gain)}}
