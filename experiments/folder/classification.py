"""`folder:classify`: predicts a class for each image."""

import dataclasses
import functools
from typing import TypedDict

import numpy as np
import optax
import pandas as pd
from jax import Array
from ml_collections import ConfigDict

from acnn_jax.data.sources import Batch, Dataset, DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.inference.predictors import compute_class_columns
from acnn_jax.task import Task

from .dataset import DatasetBuilder
from .encoder_task import create_encoder_dataset, create_encoder_task

MAX_CLASSES = 100_000


class ClassificationFacts(TypedDict):
    classes: list[str]


def create_classification_task(
    config: ConfigDict, info: DatasetInfo[ClassificationFacts] | None
) -> Task:
    classes = info.facts["classes"] if info else []
    task = create_encoder_task(
        config,
        info,
        load_data=functools.partial(_load_data, config, info),
        loss=_compute_cross_entropy,
        compute_columns=functools.partial(compute_class_columns, classes),
        get_target=lambda sample: classes[sample["target"]],
        output_count=len(classes),
    )
    return dataclasses.replace(task, metrics=_compute_accuracy, objective="accuracy", maximise=True)


def _load_data(
    config: ConfigDict, info: DatasetInfo[ClassificationFacts] | None, source: str
) -> Dataset[ClassificationFacts]:
    column = config.data.target
    builder = DatasetBuilder(config, info, source, class_column=column)
    labels = builder.table.get_strings(column)
    if not info:
        builder.table.check_category_spelling(column)
    classes = info.facts["classes"] if info else sorted(set(labels[builder.is_training]))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UsageError(
            f"The column {column} must have 2 to {MAX_CLASSES:,} classes, got {len(classes):,}."
        )
    class_indices = pd.Index(classes).get_indexer(labels).astype(np.int32)
    builder.table.raise_on_invalid_rows(
        column, class_indices < 0, "is not a class of the training split"
    )
    facts = ClassificationFacts(classes=classes)
    return create_encoder_dataset(builder, info, config.data, class_indices, facts)


def _compute_cross_entropy(logits: Array, batch: Batch) -> Array:
    losses: Array = optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"])
    return losses


def _compute_accuracy(logits: Array, batch: Batch) -> dict[str, Array]:
    return {"accuracy": 100.0 * (logits.argmax(-1) == batch["target"])}
