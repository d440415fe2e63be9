"""`folder:regress`: predicts a number for each image.

The network predicts the offset from the training mean. Unlike a large target with a small
variance, that offset is accurate in float32.
"""

import dataclasses
import functools
import math
from typing import TypedDict

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from acnn_jax.data.sources import Batch, Dataset, DatasetInfo
from acnn_jax.side import SideFeature
from acnn_jax.task import EvaluationHooks, SampleMetrics, Task

from .dataset import DatasetBuilder
from .encoder_task import create_encoder_dataset, create_encoder_task


class RegressionFacts(TypedDict):
    """The standardization of the target, fitted on the training split. `scale` is approximate."""

    mean: float
    scale: float


def create_regression_task(config: ConfigDict, info: DatasetInfo[RegressionFacts] | None) -> Task:
    mean, scale = (info.facts["mean"], info.facts["scale"]) if info else (0.0, 1.0)

    def compute_rmse(metrics: SampleMetrics) -> dict[str, float]:
        return {"rmse": scale * math.sqrt(metrics["loss"].mean(dtype=float))}

    task = create_encoder_task(
        config,
        info,
        load_data=functools.partial(_load_data, config, info),
        loss=lambda outputs, batch: (_compute_residuals(outputs, batch) / scale) ** 2,
        compute_columns=lambda outputs: {"value": mean + float(outputs[0])},
        get_target=lambda sample: mean + float(sample["target"]),
        output_scale=scale,
    )
    return dataclasses.replace(
        task,
        metrics=lambda outputs, batch: {"mae": abs(_compute_residuals(outputs, batch))},
        evaluation=EvaluationHooks(aggregate_metrics=compute_rmse),
        objective="mae",
    )


def _load_data(
    config: ConfigDict, info: DatasetInfo[RegressionFacts] | None, source: str
) -> Dataset[RegressionFacts]:
    builder = DatasetBuilder(config, info, source)
    targets = builder.table.get_numbers(config.data.target)
    if info:
        facts = info.facts
    else:
        statistics = SideFeature.fit(config.data.target, targets[builder.is_training])
        # The scale is a constant of the compiled program. Rounded, it is the same for most seeds.
        scale = 2.0 ** round(math.log2(statistics.scale))
        facts = RegressionFacts(mean=statistics.mean, scale=scale)
    offsets = (targets - facts["mean"]).astype(np.float32)
    return create_encoder_dataset(builder, info, config.data, offsets, facts)


def _compute_residuals(outputs: Array, batch: Batch) -> Array:
    residuals: Array = outputs[:, 0] - batch["target"]
    return residuals
