"""A small regression whose answer depends on the side value, with dropout and batch norm."""

import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from acnn_jax import AdaptiveConv, ArraySource, Dataset, SideEncoding, Task
from acnn_jax.runtime.sharding import BATCH_AXIS


class Net(nn.Module):
    dropout: float
    norm: bool
    wide: bool

    @nn.compact
    def __call__(self, image, side, train):
        if self.wide:  # Muon updates only kernels with 16 or more inputs and outputs.
            x = AdaptiveConv(16, 1, hidden=(2,))(nn.Dense(16)(image), side)
        else:
            x = AdaptiveConv(4, 3, hidden=(4,), use_bias=False)(image, side)
        if self.norm:
            x = nn.BatchNorm(not train, momentum=0.8, axis_name=BATCH_AXIS)(x)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(1)(x.mean(1))[:, 0]


def get_config(variant=""):
    config = ConfigDict(
        {
            "steps": 60,
            "batch_size": 32,
            "log_every": 5,
            "evaluate_every": 10,
            "checkpoint_every": 20,
            "optimizer": {"learning_rate": 0.03},
            "model": {"dropout": 0.1, "norm": True},
        }
    )
    if variant == "muon":
        config.optimizer.name, config.model.wide = "muon", True
    return config


def create_split(sample_count, seed):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(sample_count, 5, 1)).astype(np.float32)
    side = rng.choice([1.0, 3.0], (sample_count, 1))
    target = image.sum((1, 2)) * (side[:, 0] - 2).astype(np.float32)
    return ArraySource(
        {"image": image, "side": side, "target": target, "id": np.arange(sample_count)}
    )


def load_data(source):
    side = SideEncoding.fit({"gain": [1, 3]})
    return Dataset(
        "toy",
        str(source.endswith("other")),
        side,
        create_split(100, 0),
        create_split(50, 1),
        create_split(1001, 2),
    )


def get_task(config):
    return Task(
        model=Net(config.model.dropout, config.model.norm, config.model.get("wide", False)),
        load_data=load_data,
        loss=lambda y, batch: (y - batch["target"]) ** 2,
        metrics=lambda y, batch: {"id": batch["id"]},
    )
