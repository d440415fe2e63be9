"""The control condition: the same data, with side values that are independent of the samples."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .sources import Batch, Dataset, Source, TableSource

_POOL_SIZE = 256
_POOL_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class _PermutedSideSource:
    """Permutes a table's side values once, so that a model can memorize them like a real column."""

    source: TableSource

    def __len__(self) -> int:
        return len(self.source)

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        return self.source.batch(indices, rng) | {"side": self._side_values[indices]}

    def get_side_values(self) -> NDArray[np.float64]:
        return self._side_values

    def get_groups(self) -> NDArray[np.intp]:
        return self.source.get_groups()

    @functools.cached_property
    def _side_values(self) -> NDArray[np.float64]:
        return np.random.default_rng(0).permutation(self.source.get_side_values())


@dataclasses.dataclass(frozen=True)
class _ResampledSideSource:
    """Replaces each sample's side values with those of a random sample from the same split.

    Each position of a side map is sampled independently, because all frames of a camera have the
    same map.
    """

    source: Source

    def __len__(self) -> int:
        return len(self.source)

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        batch = self.source.batch(indices, rng)
        return batch | {"side": rng.choice(self._side_pool, batch["side"].shape[:-1])}

    @functools.cached_property
    def _side_pool(self) -> NDArray[Any]:
        """The side values of a random subset only, because reading them also reads the images."""
        rng = np.random.default_rng(0)
        batches = np.resize(rng.permutation(len(self)), _POOL_SIZE).reshape(-1, _POOL_BATCH_SIZE)
        values = np.concatenate([self.source.batch(indices, rng)["side"] for indices in batches])
        return values.reshape(-1, values.shape[-1])


def shuffle_side_values(data: Dataset) -> Dataset:
    """Returns a copy of `data` whose side values are shuffled within each split.

    A `TableSource` gets one fixed permutation. Other sources can synthesize their side values, so
    theirs are resampled for every batch.
    """
    train, validation, test = (
        (
            _PermutedSideSource(split)
            if isinstance(split, TableSource)
            else _ResampledSideSource(split)
        )
        for split in (data.train, data.validation, data.test)
    )
    return dataclasses.replace(data, train=train, validation=validation, test=test)
