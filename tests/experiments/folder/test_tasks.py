import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image, ImageOps

from acnn_jax import UsageError, experiments
from acnn_jax.backbones import ResNet18, load_params
from acnn_jax.backbones.weights import find_weights


def read_table(path):
    return pd.read_csv(path, keep_default_na=False)


@pytest.fixture(scope="module")
def classifier(survey_overrides, tmp_path_factory):
    return experiments.train(
        "folder:classify", tmp_path_factory.mktemp("classifier"), survey_overrides
    )


def test_classifier_uses_side_values_of_each_row(classifier, survey, tmp_path):
    scores = classifier.evaluate()
    assert (scores["accuracy"], list(scores["by_side"]["camera"])) == (100, ["=b", "NA"])
    expected = read_table(survey)
    actual = read_table(experiments.predict(classifier.run.path, survey, tmp_path))
    assert list(actual) == ["file_name", "label", "probability", "camera", "hour"]
    assert actual["label"].equals(expected["label"])
    assert set(actual["camera"]) == {"NA", "'=b"}
    actual = read_table(
        experiments.predict(classifier.run.path, survey, tmp_path, {"camera": "NA"})
    )
    assert (actual["label"] == expected["label"]).equals(expected["camera"] == "NA")


def test_new_table_uses_training_classes_and_categories(classifier, survey, tmp_path):
    table = read_table(survey).query("camera == 'NA' and label == 'dark'").assign(split="test")
    for name in table["file_name"]:  # Mirrored copies are unseen images, so all are scored.
        ImageOps.mirror(Image.open(survey.parent / name)).save(tmp_path / name)
    table.to_csv(tmp_path / "other.csv", index=False)
    scores = classifier.evaluate(str(tmp_path / "other.csv"))
    assert (scores["accuracy"], scores["samples"]) == (100, len(table))
    table.assign(camera="c").to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(UsageError, match="row 2, column camera: Training had no camera 'c'"):
        experiments.predict(classifier.run.path, tmp_path / "other.csv", tmp_path)


@pytest.mark.slow
def test_export_runs_without_package_at_any_batch_size(classifier, tmp_path):
    images = np.random.default_rng(0).random((5, 16, 16, 3), np.float32)
    side = {"camera": "NA", "hour": 7}
    np.savez(tmp_path / "case", images=images, expected=classifier(images, side))
    experiments.export(classifier.run.path, tmp_path / "adaptive")
    experiments.export(classifier.run.path, tmp_path / "frozen", side)
    assert not any(
        "manifold" in path
        for path in safetensors.numpy.load_file(tmp_path / "frozen/weights.safetensors")
    )
    script = """
import sys; sys.modules["acnn_jax"] = sys.modules["flax"] = None
import jax, numpy as np, safetensors.numpy
case = np.load("case.npz")
for name, sides in {"adaptive": [np.float32([[1, 7]] * 5)], "frozen": []}.items():
    program = jax.export.deserialize(bytearray(open(f"{name}/model.stablehlo", "rb").read()))
    weights = safetensors.numpy.load_file(f"{name}/weights.safetensors")
    for size in (1, 5):
        y = program.call(weights, *(x[:size] for x in (case["images"], *sides)))
        np.testing.assert_allclose(y, case["expected"][:size], atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(UsageError, match="not from an export"):
        experiments.export(classifier.run.path, classifier.run.path)


@pytest.mark.slow
def test_regression_fits_large_target_with_small_variance(survey_overrides, survey, tmp_path):
    model = experiments.train(
        "folder:regress", tmp_path / "run", survey_overrides | {"data.target": "level"}
    )
    scores = model.evaluate()
    assert scores["mae"] < scores["rmse"] < 25  # Predicting the mean has an MAE of 65.
    actual = read_table(experiments.predict(model.run.path, survey, tmp_path))
    assert abs(actual["value"] - read_table(survey)["level"]).mean() < 25


@pytest.mark.slow
def test_restoration_improves_psnr_and_preserves_image_size(survey_overrides, survey, tmp_path):
    overrides = {"data.target": "clean", "data.crop": 16, "steps": 150, "batch_size": 8}
    model = experiments.train("folder:restore", tmp_path / "run", survey_overrides | overrides)
    assert model.evaluate()["by_side"]["camera"]["=b"]["psnr_gain_db"] > 6
    experiments.predict(
        model.run.path, survey.parent / "3.png", tmp_path, {"camera": "=b", "hour": 1}
    )
    assert Image.open(tmp_path / "3.png").size == Image.open(survey.parent / "3.png").size


@pytest.mark.slow
def test_counting_learns_from_point_annotations(survey_overrides, survey, tmp_path):
    overrides = {
        "data.size": 32,
        "data.sigma": 1.0,
        "steps": 150,
        "batch_size": 4,
        "model.width": 8,
    }
    model = experiments.train("folder:count", tmp_path / "run", survey_overrides | overrides)
    assert model.evaluate()["mae"] < 0.5  # A constant prediction has an MAE of 1.
    counts = read_table(experiments.predict(model.run.path, survey, tmp_path / "out"))["count"]
    assert abs(counts - np.arange(160) % 4).mean() < 0.5
    density = np.load(tmp_path / "out/3.npy")
    assert density.shape == Image.open(survey.parent / "3.png").size[::-1]
    assert density.sum() == pytest.approx(counts[3], rel=1e-4)


@pytest.mark.slow
def test_resnet_is_initialized_with_pretrained_weights(survey_overrides, resnet_weights, tmp_path):
    overrides = {"model.pretrained": resnet_weights, "steps": 1, "optimizer.learning_rate": 0.0}
    model = experiments.train(
        "folder:classify_resnet", tmp_path, survey_overrides | overrides | {"batch_size": 1}
    )
    actual, expected = (
        model.variables["params"]["backbone"],
        load_params(ResNet18(), resnet_weights),
    )
    assert actual["block_4_first"].pop("manifold")["codes"]["kernel"].shape[1] == 4
    jax.tree.map(np.testing.assert_array_equal, actual["block_4_first"], expected["block_4_first"])


@pytest.mark.slow
def test_model_without_side_columns_predicts_without_side_values(
    survey_overrides, survey, tmp_path
):
    model = experiments.train(
        "folder:classify", tmp_path, survey_overrides | {"data.side": "", "steps": 2}
    )
    assert (
        len(read_table(experiments.predict(model.run.path, survey.parent / "0.png", tmp_path))) == 1
    )


@pytest.mark.slow
def test_pretrained_resnet_learns_sun397_in_few_steps(real_data, tmp_path):
    files = sorted((real_data / "SUN397").glob("[cmh]/*/*.jpg"))[::3]
    labels = [file.parent.name for file in files]
    table = pd.DataFrame({"file_name": files, "label": labels, "noise": np.arange(len(files)) % 7})
    table.to_csv(tmp_path / "metadata.csv", index=False)
    try:
        find_weights(experiments.load_config("folder:classify_resnet").model.pretrained)
    except UsageError:
        pytest.skip("the pretrained weights cannot be downloaded")
    overrides = {"data.source": tmp_path / "metadata.csv", "data.side": "noise", "steps": 30}
    model = experiments.train("folder:classify_resnet", tmp_path / "run", overrides)
    assert model.evaluate()["accuracy"] > 60  # There are four classes.
