"""`predict` refuses images that are unlike the training digits, and accepts noisy ones."""

import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.digits import data
from acnn_jax.experiments.digits.domain import MNIST_LIMITS, check_domain, fit_limits
from PIL import Image, ImageDraw

from acnn_jax import UsageError, experiments
from acnn_jax.data.sources import DatasetInfo


@pytest.fixture(scope="module")
def read_input():
    return experiments.load_model("digits").predictor.read_input


def draw_seven(noise=0.0, seed=0):
    image = Image.new("L", (112, 112))
    ImageDraw.Draw(image).line([(28, 30), (80, 30), (50, 96)], fill=250, width=10)
    rng, pixels = np.random.default_rng(seed), np.array(image.reduce(4))
    is_corrupted = rng.random(pixels.shape) < noise
    pixels[is_corrupted] = rng.choice([0, 255], is_corrupted.sum())
    return pixels


@pytest.mark.parametrize("noise", [0, 0.1, 0.5, 0.8])
def test_light_ink_is_accepted_and_dark_ink_is_refused(read_input, tmp_path, noise):
    path = tmp_path / "seven.png"
    for seed in range(10):
        pixels = draw_seven(noise, seed)
        Image.fromarray(pixels).save(path)
        np.testing.assert_allclose(read_input(path)[..., 0], pixels / 255, 1e-6)
        Image.fromarray(255 - pixels).save(path)
        with pytest.raises(UsageError, match=r"seven\.png has a light .* invert dark ink"):
            read_input(path)


@pytest.mark.parametrize("ink", [0, 255])
def test_transparent_canvas_is_refused(read_input, tmp_path, ink):
    pixels = np.dstack([np.full((28, 28), ink, np.uint8), draw_seven()])
    Image.fromarray(pixels).save(tmp_path / "seven.png")
    with pytest.raises(UsageError, match="transparent background"):
        read_input(tmp_path / "seven.png")


@pytest.mark.parametrize(
    ("noise", "quality"), [(0, 75), (0, 95), (0.1, 95), (0.8, 75), (0.8, 99), (0.8, 100)]
)
def test_jpeg_artifacts_are_refused(read_input, tmp_path, noise, quality):
    Image.fromarray(draw_seven(noise)).save(tmp_path / "seven.jpg", quality=quality)
    with pytest.raises(UsageError, match="JPEG compression"):
        read_input(tmp_path / "seven.jpg")


def test_resized_noise_and_gray_paper_are_refused(read_input, tmp_path):
    resized = Image.fromarray(draw_seven(0.3)).resize((56, 56)).resize((28, 28))
    for image in (resized, Image.fromarray(draw_seven().clip(5))):
        image.save(tmp_path / "seven.png")
        with pytest.raises(UsageError, match="resizing and gray paper"):
            read_input(tmp_path / "seven.png")


def test_limits_follow_training_data(tmp_path):
    dark_ink = 255 - draw_seven()
    check_domain(dark_ink, fit_limits(dark_ink[None]), tmp_path)
    assert fit_limits(draw_seven()[None]) == MNIST_LIMITS


def test_run_without_limits_recomputes_them(tmp_path, monkeypatch):
    pixels = draw_seven().clip(5)
    digits = data.Digits(np.stack([pixels] * 12), np.full(12, 7))
    monkeypatch.setattr(data, "read_idx_directory", lambda _: {"train": digits, "test": digits})
    task = load_task(load_config("digits:cnn_2conv", {"data.source": tmp_path}))
    info = DatasetInfo({}, task.load_data(str(tmp_path)).side)
    Image.fromarray(pixels).save(tmp_path / "seven.png")
    assert task.specialize_to(info).predictor.read_input(tmp_path / "seven.png").min() > 0
