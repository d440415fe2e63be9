"""The `Task` of transfer learning. Its `fit` replaces the gradient-based training loop."""

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.backbones import FeatureExtractor
from acnn_jax.backbones.imagenet import IMAGE_SIZE
from acnn_jax.data.sources import Batch, DatasetInfo
from acnn_jax.errors import UsageError
from acnn_jax.inference.predictors import ColumnPredictor
from acnn_jax.predictor import InputSpec
from acnn_jax.task import EvaluationHooks, SampleMetrics, Task
from acnn_jax.variables import Variables

from .dataset import DIFFICULT
from .features import TransferFacts, load_data
from .metrics import compute_metrics
from .models import BoostedStumps, LinearSVM


def get_task(config: ConfigDict) -> Task:
    extractor = FeatureExtractor(
        config.backbone.name,
        layers=config.backbone.layers.replace(",", " ").split(),
        weights=config.backbone.weights,
        cache=config.backbone.cache,
        batch_size=config.batch_size,
    )
    model = _create_classifier(config.model.classifier, extractor)
    if config.data.train_per_class < 0:
        raise UsageError(
            f"config.data.train_per_class must be non-negative, got {config.data.train_per_class}."
        )
    task: Task = Task(
        model=model,
        load_data=functools.partial(load_data, config, extractor, None),
        loss=_compute_hamming_loss,
        metrics=lambda scores, batch: {"scores": scores, "labels": batch["labels"]},
        ignores_side=True,
        fit=model.fit,
        evaluation=EvaluationHooks(
            summarize_variables=functools.partial(_count_selected_features, extractor.widths)
        ),
        specialize=lambda info: _specialize_task(config, extractor, task, info),
    )
    return task


def _create_classifier(name: str, extractor: FeatureExtractor) -> BoostedStumps | LinearSVM:
    if name == "stumps":
        return BoostedStumps()
    if name == "svm":
        return LinearSVM(tuple(extractor.widths.values()))
    raise UsageError(f"config.model.classifier must be stumps or svm, got {name!r}.")


def _specialize_task(
    config: ConfigDict, extractor: FeatureExtractor, task: Task, info: DatasetInfo[TransferFacts]
) -> Task:
    facts = info.facts
    if facts["backbone_digest"] != extractor.digest:
        raise UsageError(
            "config.backbone.weights must be the weights that this model was trained with: "
            f"expected the digest {facts['backbone_digest']}, got {extractor.digest}."
        )

    def aggregate_metrics(samples: SampleMetrics) -> dict[str, float]:
        return compute_metrics(samples["scores"], samples["labels"], facts["multilabel"])

    return dataclasses.replace(
        task,
        load_data=functools.partial(load_data, config, extractor, info),
        evaluation=dataclasses.replace(task.evaluation, aggregate_metrics=aggregate_metrics),
        predictor=ColumnPredictor(
            InputSpec((IMAGE_SIZE, IMAGE_SIZE, 3), extract_features=extractor),
            extractor.read,
            functools.partial(_decode_labels, np.array(facts["classes"]), facts["multilabel"]),
        ),
    )


def _count_selected_features(
    layer_widths: Mapping[str, int], variables: Variables
) -> dict[str, float]:
    """Counts the distinct features that the stumps split on, in total and in each layer."""
    if "features" not in (params := variables["params"]):
        return {}
    feature_indices = np.unique(params["features"][np.isfinite(params["thresholds"])])
    counts, _ = np.histogram(feature_indices, np.cumsum([0, *layer_widths.values()]))
    return {"selected": float(len(feature_indices))} | {
        f"selected_{layer}": float(count) for layer, count in zip(layer_widths, counts, strict=True)
    }


def _compute_hamming_loss(scores: Array, batch: Batch) -> Array:
    labels = batch["labels"]
    return jnp.mean(((scores > 0) != (labels > 0)) & (labels != DIFFICULT), 1)


def _decode_labels(
    classes: NDArray[np.str_], multilabel: bool, scores: NDArray[np.floating]
) -> dict[str, str]:
    return {"label": " ".join(classes[scores > 0]) if multilabel else str(classes[scores.argmax()])}
