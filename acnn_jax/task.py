"""`Task`: the definition of an experiment, for training, evaluation and inference."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import optax
from flax import linen as nn
from jax import Array
from ml_collections import ConfigDict
from numpy.typing import NDArray

from .data.sources import Batch, Dataset, DatasetInfo, Source
from .predictor import Predictor
from .variables import Params, Variables

type SampleMetrics = dict[str, NDArray[Any]]
"""Metrics by name, each with one row per sample."""

type Masks = Mapping[str, NDArray[np.bool_]]
type LoadDataFn = Callable[[str], Dataset[Any]]
type FitFn = Callable[[ConfigDict, Dataset[Any]], Variables]
type OptimizerFactory = Callable[[optax.Schedule], optax.GradientTransformation]


class ScalarWriter(Protocol):
    """Sends a run's metrics to an experiment tracker. See `TrainingHooks.create_metric_writer`."""

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Receives each logged step. A resumed run repeats the steps after its checkpoint."""

    def close(self) -> None:
        """Is called once, whether training finishes, fails or is preempted."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingHooks:
    """Optional steps of the training loop.

    Attributes:
      initialize_variables: replaces the random variables of a new run, given the dataset.
      precondition_updates: a linear map P of the parameter tree. The optimizer steps along P u
        for coordinates u, which can be better scaled than the parameters.
      calibrate_variables: adjusts the best variables, given their mean validation metrics.
        Without a validation split it is not called.
      create_optimizer: returns any Optax optimizer, given the config's learning-rate schedule, in
        place of `config.optimizer.name`. Its `update` also gets `value`, `grad` and `value_fn`.
      create_metric_writer: opens a `ScalarWriter`, given the config and the run directory. Only
        process 0 calls it, each time that training starts or resumes.

    Example:
      >>> hooks = TrainingHooks(create_optimizer=lambda schedule: optax.sgd(schedule, 0.9))
    """

    initialize_variables: Callable[[Variables, Dataset[Any]], Variables] | None = None
    precondition_updates: Callable[[Params], Params] | None = None
    calibrate_variables: Callable[[Variables, Mapping[str, float]], Variables] | None = None
    create_optimizer: OptimizerFactory | None = None
    create_metric_writer: Callable[[ConfigDict, str], ScalarWriter] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationHooks:
    """Optional additions to the results of `evaluate` and `report`.

    Attributes:
      compute_baselines: other methods' metrics on each sample of a split of the dataset.
      select_subsets: named masks of the samples, from their side values [N, side values].
      aggregate_metrics: scores that are not means, from the metrics of all samples.
      summarize_variables: statistics of the trained variables.
      offline_source: a data source that needs no download, for a bundled model's report.
    """

    compute_baselines: Callable[[Dataset[Any], Source], SampleMetrics] = lambda data, split: {}
    select_subsets: Callable[[NDArray[np.float64]], Masks] = lambda side: {}
    aggregate_metrics: Callable[[SampleMetrics], dict[str, float]] = lambda metrics: {}
    summarize_variables: Callable[[Variables], dict[str, float]] = lambda variables: {}
    offline_source: str = ""


@dataclasses.dataclass(frozen=True)
class WidthSearch:
    """How `compare` matches its models' sizes.

    Attributes:
      key: the key of `config.model` that holds the widths to scale.
      multiple: each width is a multiple of this.
    """

    key: str = "width"
    multiple: int = 1


@dataclasses.dataclass(frozen=True)
class Task:
    """An experiment: a model, its data and its loss, with optional hooks.

    Attributes:
      model: called as `model(image, side, train=...)`, with standardized side values. It may use
        the "dropout" random stream, and "batch_stats" with `axis_name="batch"`.
      load_data: reads a source: the config's `data.source`, or another to evaluate on.
      loss: one value per sample, from the model's outputs and the batch.
      metrics: named values per sample, likewise. Evaluation reports the mean of each one that is
        a scalar per sample; the others are for `evaluation.aggregate_metrics`.
      objective: the validation metric that selects the best checkpoint.
      maximise: whether a higher objective is better.
      fit: returns the trained variables, in place of the gradient-based loop.
      ignores_side: whether the model is a baseline that needs no side values.
      training: hooks into the training loop.
      evaluation: hooks into evaluation.
      predictor: reads users' files and formats the outputs. `predict` needs it.
      estimator: from `create_estimator_task`, for inference without side values.
        `config.estimator` configures its training.
      specialize: returns the task for known training data, as for a model whose size depends on
        the number of classes.
      width_search: how `compare` resizes the model.

    Example:
      >>> def compute_loss(outputs, batch):
      ...     return ((outputs - batch["target"]) ** 2).mean(-1)
      >>> task = Task(model, load_data, compute_loss)  # doctest: +SKIP
    """

    model: nn.Module
    load_data: LoadDataFn
    loss: Callable[[Any, Batch], Array]
    metrics: Callable[[Any, Batch], Mapping[str, Array]] = lambda outputs, batch: {}
    objective: str = "loss"
    maximise: bool = False
    _: dataclasses.KW_ONLY
    fit: FitFn | None = None
    ignores_side: bool = False
    training: TrainingHooks = TrainingHooks()
    evaluation: EvaluationHooks = EvaluationHooks()
    predictor: Predictor[Any] | None = None
    estimator: Task | None = None
    specialize: Callable[[DatasetInfo[Any]], Task] | None = None
    width_search: WidthSearch = WidthSearch()

    def specialize_to(self, info: DatasetInfo[Any]) -> Task:
        """Returns the task for training data that `info` describes.

        This task's optimizer and metric writer, if it has them, apply to the specialized one too.
        """
        if self.specialize is None:
            return self
        task = self.specialize(info)
        hooks = {
            name: hook
            for name in ("create_optimizer", "create_metric_writer")
            if (hook := getattr(self.training, name))
        }
        return dataclasses.replace(task, training=dataclasses.replace(task.training, **hooks))


def create_estimator_task(
    model: nn.Module, load_data: LoadDataFn, fit: FitFn | None = None
) -> Task:
    """Creates the task of regressing the standardized side values from the image.

    Args:
      model: called like `Task.model`. It must ignore its `side` argument.
      load_data: that of the main task.
      fit: as `Task.fit`.

    Returns:
      A task with a squared-error loss, for `Task.estimator`.
    """
    return Task(model, load_data, _compute_side_error, fit=fit)


def _compute_side_error(outputs: Array, batch: Batch) -> Array:
    error: Array = outputs - batch["side"]
    return (error**2).mean(-1)
