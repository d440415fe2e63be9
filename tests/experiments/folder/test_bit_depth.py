import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_task, resolve_config
from PIL import Image


@pytest.mark.parametrize(
    ("variant", "target"),
    [
        ("classify", "label"),
        ("regress", "label"),
        ("restore", "file_name"),
        ("count", "points.csv"),
    ],
)
def test_12_bit_dataset_has_one_scale_in_training_and_prediction(tmp_path, variant, target):
    rng, rows = np.random.default_rng(0), ["file_name,label,split"]
    images = [rng.integers(limit, size=(32, 32), dtype=np.uint16) for limit in (4096, 99, 999, 200)]
    for index, split in enumerate(["train", "train", "validation", "test"]):
        Image.fromarray(images[index]).save(tmp_path / f"{index}.tif")
        rows.append(f"{index}.tif,{index % 2},{split}")
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    (tmp_path / "points.csv").write_text("file_name,x,y\n0.tif,9,20\n1.tif,15,4\n3.tif,25,25\n")
    overrides = {"data.target": target, "data.size": 32}
    task = load_task(resolve_config(f"folder:{variant}", overrides), None)
    data = task.load_data(str(tmp_path))
    task, expected = task.specialize_to(data.info), images[3] / 4095

    for dataset in (data, task.load_data(str(tmp_path))):
        image = dataset.test.batch(np.zeros(1, np.intp), rng)["image"][0]
        np.testing.assert_allclose(image[..., 0], expected, atol=1e-5)
    sample = task.predictor.create_loader({}, lambda _: None)(tmp_path / "3.tif")
    np.testing.assert_allclose(sample["image"][:32, :32, 0], expected, atol=1e-5)
