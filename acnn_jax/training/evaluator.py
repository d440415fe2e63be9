"""Runs a model over a split and averages its metrics, with each sample counted once."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from ml_collections import ConfigDict
from numpy.typing import NDArray

from ..data.batching import iterate_evaluation_batches
from ..data.sources import Batch, Source
from ..runtime import sharding
from ..runtime.distributed import gather_to_host
from ..side import SideEncoding
from ..task import EvaluationHooks, SampleMetrics, Task
from ..variables import Variables
from .executables import jit_shared
from .side_groups import GroupFn, decode_columns, group_by_level, group_by_range
from .step import split_micro_batches


class Evaluator:
    """Computes a task's metrics for any variables on any split, and compiles once."""

    def __init__(self, task: Task, config: ConfigDict, side: SideEncoding, mesh: Mesh) -> None:
        def compute_metrics(variables: Variables, batch: Batch) -> Batch:
            outputs = task.model.apply(variables, batch["image"], batch["side"], train=False)
            return {"loss": task.loss(outputs, batch), **task.metrics(outputs, batch)}

        def evaluate_shard(variables: Variables, batch: Batch) -> Batch:
            micro_batches = split_micro_batches(
                batch, config.accumulation_steps, config.micro_batch_size
            )
            metrics = lax.map(lambda part: compute_metrics(variables, part), micro_batches)
            return {name: lax.collapse(values, 0, 2) for name, values in metrics.items()}

        self._evaluate_batch = jit_shared(sharding.jit_data_parallel(evaluate_shard, mesh))
        self._side, self._mesh, self._batch_size = side, mesh, config.batch_size

    def __call__(
        self, variables: Variables, source: Source, transform: Callable[[Batch], Batch] = dict
    ) -> tuple[SampleMetrics, NDArray[np.float32]]:
        """Returns each sample's metrics, and its standardized side vector before `transform`."""
        variables = sharding.put_on_mesh(variables, self._mesh, sharding.REPLICATED)
        results, shards = [], sharding.get_shard_assignment(self._mesh)
        for batch in iterate_evaluation_batches(source, self._side, self._batch_size, shards):
            batch, sides = sharding.put_on_mesh(
                (transform(batch), _reduce_side_maps(batch["side"])), self._mesh, sharding.SHARDED
            )
            results.append((self._evaluate_batch(variables, batch), sides))
            if len(results) > 1:  # Fetch the previous batch while the devices compute this one.
                results[-2] = gather_to_host(results[-2])
        results[-1] = gather_to_host(results[-1])
        metrics, sides = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(source)], *results)
        return metrics, sides


def compute_means(metrics: SampleMetrics) -> dict[str, float]:
    return {name: float(x.mean(dtype=np.float64)) for name, x in metrics.items() if x.ndim == 1}


def summarize_metrics(
    metrics: SampleMetrics,
    sides: NDArray[np.float32],
    encoding: SideEncoding,
    hooks: EvaluationHooks,
) -> dict[str, Any]:
    """Returns the scores overall, on each subset, and by level or range of each side value."""

    def summarize_subset(mask: NDArray[np.bool_] | slice) -> dict[str, float]:
        selected = {name: values[mask] for name, values in metrics.items()}
        return compute_means(selected) | hooks.aggregate_metrics(selected)

    def summarize_groups(group_samples: GroupFn) -> dict[str, dict[str, dict[str, float]]]:
        return {
            feature.name: {label: summarize_subset(mask) for label, mask in groups.items()}
            for feature, column in zip(encoding.columns, columns, strict=True)
            if (groups := group_samples(feature, column))
        }

    columns = decode_columns(sides, encoding)
    masks = hooks.select_subsets(np.transpose(columns))
    subsets = {name: summarize_subset(mask) for name, mask in masks.items()}
    return {
        **summarize_subset(slice(None)),
        **subsets,
        "by_side": summarize_groups(group_by_level),
        "by_side_range": summarize_groups(group_by_range),
    }


def _reduce_side_maps(side: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns [B, Z], with NaN for each value that varies within its sample's map."""
    low, high = (extreme(side, tuple(range(1, side.ndim - 1))) for extreme in (np.min, np.max))
    return np.where(low == high, low, np.float32(np.nan))
