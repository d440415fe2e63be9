"""Blind deblurring leaves an image unchanged unless it has a disk blur in the training range."""

import csv

import numpy as np
import pytest
import scipy.signal
import skimage.data
import skimage.morphology
from acnn_jax.experiments.deconvolution.disk_evidence import has_disk_blur
from PIL import Image

from acnn_jax import experiments
from acnn_jax.inference.writers import write_predictions

SCENE = skimage.data.astronaut()[:200, 130:330] / 255
KERNELS = {
    "disk_5": skimage.morphology.disk(5),
    "disk_15": skimage.morphology.disk(15),
    "gaussian": np.outer(*[scipy.signal.windows.gaussian(25, 3)] * 2),
    "motion": np.ones((1, 15)),
    "diagonal_motion": np.eye(9),
    "sharp": np.ones((1, 1)),
}


def create_image(name):
    kernel = KERNELS[name][..., None] / KERNELS[name].sum()
    blurred = scipy.signal.fftconvolve(SCENE, kernel, "same", (0, 1))[20:-20, 20:-20]
    noise = np.random.default_rng(0).normal(0, 2, blurred.shape)
    return np.rint(255 * blurred + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture
def model(monkeypatch):
    """The bundled estimator, with a restoration network that returns zeros."""
    model = experiments.load_model("deblur")
    monkeypatch.setattr(model, "compute_outputs", lambda inputs, *_, **__: np.zeros_like(inputs))
    return model


def test_call_restores_only_disk_blur_in_range(model):
    images = np.stack(list(map(create_image, KERNELS))) / np.float32(255)
    outputs = model(images)
    assert not outputs[0].any()
    np.testing.assert_array_equal(outputs[1:], images[1:])
    assert not model(images, {"radius": 5}).any()


def test_predict_writes_status_and_unchanged_pixels(model, tmp_path):
    files = {name: tmp_path / f"{name}.png" for name in ("gaussian", "disk_5")}
    for name, path in files.items():
        Image.fromarray(create_image(name)).save(path)
    table = write_predictions(model.predictor, model.predict(files), files, tmp_path / "out")
    unchanged, restored = csv.DictReader(table.read_text().splitlines())
    assert unchanged["status"].startswith("unchanged")
    assert restored["status"] == "restored"
    output = Image.open(tmp_path / "out" / unchanged["picture"])
    np.testing.assert_array_equal(output, create_image("gaussian"))


@pytest.mark.parametrize("radius", [0.5, 2, 3, 7, 12])
def test_wrong_radius_is_rejected(radius):
    assert not has_disk_blur(create_image("disk_5") / 255, {"radius": radius})


@pytest.mark.parametrize("size", [1, 16, 48, 64])
def test_small_sharp_and_flat_crops_are_rejected(size):
    for image in (SCENE[60:, 60:][:size, :size], np.ones((size, size, 3))):
        assert not any(has_disk_blur(image, {"radius": radius}) for radius in range(1, 13))
