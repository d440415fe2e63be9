"""Groups a stream of samples into batches of one shape."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..data.sources import Batch


def batch_by_shape(
    samples: Iterable[Batch], max_batch_size: int
) -> Iterator[tuple[Sequence[Batch], int]]:
    """Yields consecutive samples of equal shapes, and the batch size to pad them to.

    Padding the last batch avoids a recompilation. A group that is smaller than one batch is
    yielded a sample at a time: with mixed sizes, padding each group would multiply the work.
    """
    for _, group in itertools.groupby(samples, _get_shapes):
        first_batch = list(itertools.islice(group, max_batch_size))
        batch_size = max_batch_size if len(first_batch) == max_batch_size else 1
        remaining = itertools.chain(first_batch, group)  # noqa: B031 (it continues the iteration)
        for batch in itertools.batched(remaining, batch_size, strict=False):
            yield batch, batch_size


def _get_shapes(sample: Batch) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return sample["image"].shape, np.shape(sample["side"])
