import gzip
import shutil

import numpy as np
import pytest
from acnn_jax.experiments import bundled
from PIL import Image

from acnn_jax import UsageError, experiments
from acnn_jax.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def model(bars, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    data = shutil.copytree(bars, directory / "data")
    overrides = {"steps": 2, "batch_size": 8, "optimizer.name": "adamw", "data.source": data}
    return experiments.train("digits:cnn_2conv", directory / "run", overrides)


def test_bundled_static_model_predicts_without_side_values(model, tmp_path):
    bundled.bundle(model.run, RunDirectory(tmp_path / "bundle"))
    assert RunDirectory(tmp_path / "bundle").read_config().data.source == ""
    Image.new("L", (28, 28)).save(tmp_path / "a.png")
    table_path = experiments.predict(tmp_path / "bundle", [tmp_path / "a.png"], tmp_path)
    (logits,) = model(np.zeros((1, 28, 28, 1), np.float32))
    header, (name, label, probability) = (row.split(",") for row in table_path.read_text().split())
    assert header == ["file_name", "label", "probability"]
    assert (name, int(label)) == ("a.png", logits.argmax())
    assert float(probability) == pytest.approx(1 / np.exp(logits - logits.max()).sum())


def test_evaluate_detects_changed_or_moved_data(model):
    data = model.run.path.with_name("data")
    labels = data / "t10k-labels-idx1-ubyte.gz"
    labels.write_bytes(gzip.decompress(labels.read_bytes())[:-2] + b"\0\0")
    with pytest.raises(UsageError, match="no longer the data"):
        model.evaluate()
    shutil.rmtree(data)
    with pytest.raises(UsageError, match="has moved, name it with --data"):
        model.evaluate()
