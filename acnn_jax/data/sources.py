"""The interface between a dataset and the training loop."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ..side import SideEncoding

type Batch = dict[str, Any]
"""Arrays with one row per sample: "image", "side" in its original units, and the targets."""


class Source(Protocol):
    """One split, read a batch at a time. `rng` is for augmentation, and is seeded by the step."""

    def __len__(self) -> int: ...
    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch: ...


@runtime_checkable
class TableSource(Source, Protocol):
    """A split whose N samples are rows of a table, each with fixed side values."""

    def get_side_values(self) -> NDArray[np.float64]:
        """Returns [N, side values], in their original units."""

    def get_groups(self) -> NDArray[np.intp]:
        """Returns [N], an ID that dependent rows share, whichever split they are in."""


class ShardAssignment(NamedTuple):
    """A batch has `shard_count` equal shards, each with its own `rng`. A host reads `indices`."""

    shard_count: int
    indices: range


SINGLE_SHARD = ShardAssignment(1, range(1))


class SplitAssignment(NamedTuple):
    """The `identities` of N images' content, and their `splits` [N], from `data.assignment`."""

    identities: NDArray[np.uint8]
    splits: NDArray[np.intp]


@dataclasses.dataclass(frozen=True)
class ArraySource:
    """A split that is held in memory.

    Attributes:
      arrays: "image", "side" and the targets, each with one row per sample.

    Example:
      >>> len(ArraySource({"image": np.zeros((5, 8, 8, 1)), "side": np.zeros((5, 1))}))
      5
    """

    arrays: Mapping[str, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.arrays["image"])

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        return {name: array[indices] for name, array in self.arrays.items()}


@dataclasses.dataclass(frozen=True)
class DatasetInfo[Facts: Mapping[str, Any] = Mapping[str, Any]]:
    """What a run stores about its training data, for `Task.specialize`.

    Attributes:
      facts: the dataset's `facts`. Each experiment declares their keys in a `TypedDict`.
      side: the side encoding that was fitted on the training split.
    """

    facts: Facts
    side: SideEncoding


@dataclasses.dataclass(frozen=True)
class Dataset[Facts: Mapping[str, Any] = Mapping[str, Any]]:
    """The splits of one dataset.

    Attributes:
      name: the dataset's name in results.
      fingerprint: a hash of the content, by which a run recognizes its data at another path.
      side: the side encoding, fitted on the training split.
      train, validation, test: the splits. If `validation` is empty, a run keeps its last weights.
      facts: JSON values that inference needs, such as the class names. A run stores them.
      assignment: the split of each image, if the splits depend on it. A run stores it.

    Example:
      >>> split = ArraySource({"image": np.zeros((2, 8, 8, 1)), "side": np.array([[1.0], [2.0]])})
      >>> side = SideEncoding.fit({"gain": split.arrays["side"]})
      >>> Dataset("gains", "v1", side, split, split, split).info.side.names
      ['gain']
    """

    name: str
    fingerprint: str
    side: SideEncoding
    train: Source
    validation: Source
    test: Source
    facts: Facts = dataclasses.field(default_factory=dict)  # type: ignore[assignment]
    assignment: SplitAssignment | None = None

    @property
    def info(self) -> DatasetInfo[Facts]:
        return DatasetInfo(self.facts, self.side)


def stack_samples(samples: Sequence[Batch], axis: int = 0) -> Batch:
    return {name: np.stack([sample[name] for sample in samples], axis) for name in samples[0]}


def compute_fingerprint(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
