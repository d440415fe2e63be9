"""Converts labeled images to a `Dataset` whose "image" arrays are backbone features."""

import dataclasses
import functools
from typing import TypedDict

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.backbones.extractor import FeatureExtractor, compute_content_digest
from acnn_jax.data.sources import Batch, Dataset, DatasetInfo, compute_fingerprint
from acnn_jax.errors import UsageError
from acnn_jax.side import SideEncoding

from .dataset import ClassificationDataset, Split, apply_split_history
from .readers import read_dataset


class TransferFacts(TypedDict):
    classes: list[str]
    multilabel: bool
    backbone_digest: str


@dataclasses.dataclass(frozen=True)
class FeatureSource:
    """The features of one split, extracted on first access."""

    split: Split
    extractor: FeatureExtractor

    def __len__(self) -> int:
        return len(self.split.images)

    def batch(self, indices: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        labels = self.split.labels[indices]
        return {"image": self.features[indices], "side": labels[:, :0], "labels": labels}

    @functools.cached_property
    def features(self) -> NDArray[np.float32]:
        return self.extractor.extract(self.split.images)


def load_data(
    config: ConfigDict,
    extractor: FeatureExtractor,
    info: DatasetInfo[TransferFacts] | None,
    source: str,
) -> Dataset[TransferFacts]:
    """Loads `source`. With a run's `info`, it must have the classes of that run's training data."""
    data = read_dataset(source, config.data.protocol, config.seed, config.data.train_per_class)
    if info:
        _check_compatibility(data, info.facts)
    data, assignment = apply_split_history(data)
    digests = [
        *map(compute_content_digest, [*data.train.images, *data.test.images]),
        extractor.digest,
    ]
    return Dataset(
        name=data.name,
        fingerprint=compute_fingerprint(np.array(digests), data.train.labels, data.test.labels),
        side=SideEncoding(()),
        train=FeatureSource(data.train, extractor),
        validation=FeatureSource(Split([], data.test.labels[:0]), extractor),
        test=FeatureSource(data.test, extractor),
        facts=TransferFacts(
            classes=list(data.classes), multilabel=data.multilabel, backbone_digest=extractor.digest
        ),
        assignment=assignment,
    )


def _check_compatibility(data: ClassificationDataset, facts: TransferFacts) -> None:
    if list(data.classes) != facts["classes"]:
        mismatched = sorted(set(facts["classes"]) ^ set(data.classes))[:10]
        raise UsageError(f"{data.name} must have the model's classes, but differs in {mismatched}.")
    if data.multilabel != facts["multilabel"]:
        raise UsageError(
            f"{data.name} must have multilabel={facts['multilabel']} like the model's training "
            f"data, got {data.multilabel}."
        )
