"""Side values for each image, and runs whose weights are invalid."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
from acnn_jax.experiments import bundled

from acnn_jax import SideEncoding, UsageError, experiments

IMAGES = np.random.default_rng(0).random((2, 28, 28, 1), np.float32)


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(bundled.DIRECTORY / "digits", tmp_path / "run")


def edit_weights(run_directory, edit):
    path = run_directory / "weights.safetensors"
    weights = safetensors.numpy.load_file(path)
    name = next(name for name in sorted(weights) if name.endswith("bias"))
    safetensors.numpy.save_file(edit(weights, name), path)


def test_each_image_gets_its_own_side_value(run_directory):
    model = experiments.load_model(run_directory)
    expected = [model(IMAGES[i, None], {"noise": x})[0] for i, x in enumerate((0.1, 0.5))]
    np.testing.assert_allclose(model(IMAGES, {"noise": np.array([0.1, 0.5])}), expected, atol=1e-3)


def test_categories_for_each_image_combine_with_scalars(monkeypatch):
    model = experiments.load_model("digits")
    model.side = SideEncoding.fit({"camera": ["a", "b"], "hour": [0, 9]})
    monkeypatch.setattr(model, "compute_outputs", lambda inputs, side_values: side_values)
    assert model(IMAGES, {"camera": ["b", "a"], "hour": 3}).tolist() == [[1, 3], [0, 3]]


def test_values_for_each_image_combine_with_side_maps(monkeypatch):
    model = experiments.load_model("motion")
    monkeypatch.setattr(model, "compute_outputs", lambda inputs, side_values: side_values)
    side_values = model(np.zeros((2, 8, 8, 3)), {"length": [[3], [5]], "angle": [10, 20]})
    assert side_values[:, :, 0].tolist() == [[[3, 10], [5, 10]], [[3, 20], [5, 20]]]


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ([0.1, 0.2, 0.3], "each of the 2 images, got 3"),
        ([[0.1], [0.2]], r"noise must be a scalar .* \(2, 1\)"),
        ([0.1, np.nan], "noise must be a number"),
    ],
)
def test_invalid_side_array_raises_usage_error(noise, message):
    with pytest.raises(UsageError, match=message):
        experiments.load_model("digits")(IMAGES, {"noise": noise})


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_weights_are_refused_on_load(run_directory, value):
    edit_weights(run_directory, lambda w, name: w | {name: np.full_like(w[name], value)})
    with pytest.raises(UsageError, match=r"NaN or infinite values in .*bias"):
        experiments.load_model(run_directory)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w, name: w | {name: np.zeros(1, "f")}, r"bias has the shape \(1,\)"),
        (lambda w, name: w | {"params/extra": w[name]}, "params/extra is not in the model"),
    ],
)
def test_mismatched_weights_are_refused(run_directory, edit, message):
    edit_weights(run_directory, edit)
    with pytest.raises(UsageError, match=message):
        experiments.load_model(run_directory)(IMAGES, {"noise": 0.1})


def test_other_models_weights_are_refused_by_export(run_directory, tmp_path):
    shutil.copy(bundled.DIRECTORY / "motion/weights.safetensors", run_directory)
    with pytest.raises(UsageError, match=r"do not match the model .* is missing"):
        experiments.export(run_directory, tmp_path / "out")


def test_other_models_weights_are_refused_for_fitted_estimator(tmp_path):
    directory = shutil.copytree(bundled.DIRECTORY / "deblur", tmp_path / "run")
    shutil.copy(bundled.DIRECTORY / "digits/weights.safetensors", directory / "estimator")
    with pytest.raises(UsageError, match="estimator do not match the model"):
        experiments.load_model(directory).estimate_side(np.zeros((1, 8, 8, 3), "f"))
