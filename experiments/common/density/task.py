"""The task, loss and metrics of density networks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from acnn_jax.data.sources import Batch
from acnn_jax.task import EvaluationHooks, LoadDataFn, SampleMetrics, Task, TrainingHooks

from .model import MapNet

type Outputs = Mapping[str, Array]


def create_density_task(
    model: nn.Module, load_data: LoadDataFn, loss: Callable[[Outputs, Batch], Array]
) -> Task:
    """Creates a task that scores `model`'s "density" output by its count errors."""
    return Task(
        model,
        load_data,
        loss,
        metrics=_compute_count_metrics,
        objective="mae",
        evaluation=EvaluationHooks(aggregate_metrics=_compute_rmse),
    )


def create_map_task(model: MapNet, load_data: LoadDataFn, count_weight: float) -> Task:
    """Creates `MapNet`'s task. `count_weight` weights the absolute count error in the loss."""
    loss = functools.partial(_compute_poisson_loss, count_weight=count_weight)
    initialize = model.load_pretrained_backbone if model.pretrained else None
    return dataclasses.replace(
        create_density_task(model, load_data, loss),
        training=TrainingHooks(initialize_variables=initialize),
    )


def _compute_poisson_loss(outputs: Outputs, batch: Batch, count_weight: float) -> Array:
    """Sums each cell's Poisson deviance, which keeps counts unbiased, and adds the count error."""
    areas = batch["weight"] * MapNet.stride**2
    predicted, target = outputs["density"] * areas + 1e-8, batch["density"] * areas + 1e-8
    deviance = (predicted - target - target * jnp.log(predicted / target)).sum((1, 2))
    loss: Array = deviance + count_weight * abs((predicted - target).sum((1, 2)))
    return loss


def _compute_count_metrics(outputs: Outputs, batch: Batch) -> dict[str, Array]:
    """Returns the count errors in the region of interest, and in any bands of it."""
    errors = (outputs["density"][:, None] * batch["areas"]).sum((2, 3)) - batch["counts"]
    error, *band_errors = errors.T
    metrics = {"mae": abs(error), "mse": error**2, "bias": error, "people": batch["counts"][:, 0]}
    if band_errors:
        metrics |= {f"band{band}_mae": abs(value) for band, value in enumerate(band_errors, 1)}
        metrics["band_mae"] = abs(errors[:, 1:]).mean(1)
    return metrics


def _compute_rmse(metrics: SampleMetrics) -> dict[str, float]:
    return {"rmse": math.sqrt(metrics["mse"].mean(dtype=float))}
