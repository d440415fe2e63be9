"""Batch iterators. Each batch is a function of its step, so resuming requires only the step."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..side import SideEncoding
from .sources import SINGLE_SHARD, Batch, ShardAssignment, Source, stack_samples

_SHUFFLE_STREAM, _AUGMENTATION_STREAM, _EVALUATION_STREAM = range(3)  # Independent RNG streams.
_MAX_THREADS = 16


def iterate_training_batches(
    source: Source,
    encoding: SideEncoding,
    batch_size: int,
    seed: int,
    steps: range,
    assignment: ShardAssignment = SINGLE_SHARD,
) -> Iterable[Batch]:
    """Returns the training batches of `steps`, which background threads prefetch."""
    batch_fn = create_training_batch_fn(source, encoding, batch_size, seed, assignment)
    return _prefetch_batches(batch_fn, steps)


def create_training_batch_fn(
    source: Source,
    encoding: SideEncoding,
    batch_size: int,
    seed: int,
    assignment: ShardAssignment = SINGLE_SHARD,
) -> Callable[[int], Batch]:
    """Returns a function from a step to its batch. Each epoch is a new permutation of `source`."""

    @functools.lru_cache(maxsize=2)
    def get_permutation(epoch: int) -> NDArray[np.intp]:
        return np.random.default_rng([seed, _SHUFFLE_STREAM, epoch]).permutation(len(source))

    def create_batch(step: int) -> Batch:
        epochs, offsets = np.divmod(step * batch_size + np.arange(batch_size), len(source))
        indices = np.concatenate(
            [get_permutation(int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        seeds = [seed, _AUGMENTATION_STREAM, step]
        return _read_batch(source, encoding, indices, seeds, assignment)

    return create_batch


def iterate_evaluation_batches(
    source: Source,
    encoding: SideEncoding,
    batch_size: int,
    assignment: ShardAssignment = SINGLE_SHARD,
) -> Iterable[Batch]:
    """Returns all samples in order. The last batch is padded with copies of the last sample."""

    def create_batch(start: int) -> Batch:
        indices = np.minimum(start + np.arange(batch_size), len(source) - 1)
        return _read_batch(source, encoding, indices, [_EVALUATION_STREAM, start], assignment)

    return _prefetch_batches(create_batch, range(0, len(source), batch_size))


def stack_batches(batches: Iterable[Batch], batch_count: int) -> Iterator[Batch]:
    """Stacks consecutive batches as [B, batch_count, ...]. A `batch_count` of 1 adds no axis."""
    for group in itertools.batched(batches, batch_count, strict=True):
        yield stack_samples(group, 1) if batch_count > 1 else group[0]


def _read_batch(
    source: Source,
    encoding: SideEncoding,
    indices: NDArray[np.intp],
    seeds: list[int],
    assignment: ShardAssignment,
) -> Batch:
    """Reads this host's shards of `indices`, each with a separate RNG, and encodes "side"."""
    shard_indices = np.split(indices, assignment.shard_count)
    shards = []
    for shard in assignment.indices:
        rng = np.random.default_rng([*seeds, shard] if len(shard_indices) > 1 else seeds)
        shards.append(source.batch(shard_indices[shard], rng))
    batch = shards[0]
    if len(shards) > 1:
        batch = {name: np.concatenate([shard[name] for shard in shards]) for name in batch}
    return batch | {"side": encoding.encode(batch["side"])}


def _prefetch_batches(batch_fn: Callable[[int], Batch], indices: range) -> Iterable[Batch]:
    import grain  # Imported lazily, so that inference does not incur its import time.

    thread_count = min(max((os.process_cpu_count() or 1) // 2, 1), _MAX_THREADS)
    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=max(thread_count, 8))
    dataset = grain.MapDataset.source(indices).map(batch_fn)
    batches: Iterable[Batch] = dataset.to_iter_dataset(options)
    return batches
