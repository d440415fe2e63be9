"""Training, and the bundled model as users call it."""

import csv
import dataclasses
import json
import logging

import jax
import numpy as np
import pytest
import scipy.signal
import skimage.data
from acnn_jax.experiments.commands.configs import load_task
from acnn_jax.experiments.deconvolution.blur import BLUR_FAMILIES
from acnn_jax.experiments.deconvolution.demo import run_demo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from skimage.metrics import peak_signal_noise_ratio as compute_psnr

from acnn_jax import UsageError, experiments
from acnn_jax.data.images import find_images
from acnn_jax.inference.writers import assign_image_names, write_predictions

SIDE = {"radius": 4}


@pytest.fixture(scope="module")
def held_out_directory(tmp_path_factory):
    """Three disjoint crops, one for each split, of a texture that is absent from training."""
    directory, texture = tmp_path_factory.mktemp("held_out"), skimage.data.brick()
    for index, top in enumerate((270, 170, 70)):
        Image.fromarray(texture[top : top + 88, 130:218]).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def deblur_model():
    return experiments.load_model("deblur")


def create_blurred_pair(scene, radius):
    """Returns a blurred image with noise but no JPEG compression, and its ground truth."""
    psf = BLUR_FAMILIES["disk"].compute_psf({"radius": radius})[..., None]
    pixels = scipy.signal.fftconvolve(scene, psf, "valid", (0, 1))
    noise = np.random.default_rng(0).normal(0, 2, pixels.shape)
    return np.rint(pixels + noise).clip(0, 255).astype(np.uint8), scene[20:-20, 20:-20]


def restore_image(model, pixels, side):
    return np.rint(255 * model(pixels[None] / np.float32(255), side)[0]).astype(np.uint8)


def predict_to_directory(model, files, side, output_directory):
    write_predictions(model.predictor, model.predict(files, side), files, output_directory)


def test_paper_acnn_trains_and_reports_all_subsets(small_overrides, held_out_directory, tmp_path):
    overrides = small_overrides | {
        "steps": 2,
        "optimizer.learning_rate": 1e-5,
    }  # Too short for warmup.
    model = experiments.train("deconvolution:acnn_3radii", tmp_path, overrides)
    result = model.evaluate()
    by_radius = result["by_side"]["radius"]
    assert (result["seen"], result["unseen"]) == (by_radius["3"], by_radius["5"])
    # The run's test image has too little texture for a gain, so score on unseen images. Wiener is
    # tuned on the run's validation image.
    assert model.evaluate(str(held_out_directory))["psnr_gain_db"] > 1
    unseen = model.load_data(str(held_out_directory)).test
    wiener = model.task.evaluation.compute_baselines(model.load_data(), unseen)
    assert wiener["wiener_gain_db"].mean() > 1
    assert result["blind"]["by_side"]["radius"].keys() == {"3", "5"}
    suffixes = {path.suffix for path in (tmp_path / "estimator").glob("[!.]*.*")}
    assert suffixes == {".json", ".jsonl", ".safetensors"}


def test_classical_method_is_tuned_without_test_images_and_loads_as_run(small_overrides, tmp_path):
    config = experiments.load_config("deconvolution:richardson_lucy", small_overrides)
    task = load_task(config)
    data = task.load_data(config.data.source)
    without_test = dataclasses.replace(data, test=dataclasses.replace(data.test, readers=[]))
    experiments.train(
        config, tmp_path, task=dataclasses.replace(task, load_data=lambda _: without_test)
    )
    image, sharp = create_blurred_pair(skimage.data.astronaut()[60:160, 170:290], 5)
    restored = restore_image(experiments.load_model(tmp_path), image, {"radius": 5})
    assert compute_psnr(sharp, restored) > compute_psnr(sharp, image) + 1


@pytest.mark.parametrize("radius", [1, 2.5, 7, 12])
def test_bundled_model_restores_image_and_estimates_radius(deblur_model, radius):
    image, sharp = create_blurred_pair(skimage.data.astronaut()[:232, 110:350], radius)
    restored = restore_image(deblur_model, image, {"radius": radius})
    assert compute_psnr(sharp, restored) > compute_psnr(sharp, image) + 1.5
    border = np.ones(image.shape, bool)
    border[4:-4, 4:-4] = False
    assert compute_psnr(sharp[border], restored[border]) > compute_psnr(
        sharp[border], image[border]
    )
    assert deblur_model.estimate_side(image[None] / np.float32(255)) == pytest.approx(
        radius, abs=0.5
    )


def test_bundled_model_preserves_sharp_and_black_images(deblur_model):
    sharp = skimage.data.astronaut()[20:212, 130:330]
    np.testing.assert_array_equal(restore_image(deblur_model, sharp, None), sharp)
    assert restore_image(deblur_model, 0 * sharp, None).max() <= 3


def test_both_ways_averages_upright_and_rotated_outputs(deblur_model):
    image = skimage.data.chelsea()[None, 100:137, 150:203] / np.float32(255)
    apply_augmented = jax.jit(deblur_model.task.model.clone(both_ways=True).apply)
    rotated = np.flip(deblur_model(np.flip(image, (1, 2)), {"radius": 1}), (1, 2))
    expected = (deblur_model(image, {"radius": 1}) + rotated) / 2
    actual = apply_augmented(deblur_model.variables, image, deblur_model.side.encode([[1]]))
    unclipped = (expected > 0.05) & (expected < 0.95)  # The mean comes before the clipping.
    np.testing.assert_allclose(actual[unclipped], expected[unclipped], atol=1e-3)


def test_tiled_inference_matches_whole_image(deblur_model):
    image = create_blurred_pair(skimage.data.coffee()[100:232], 9)[0][None] / np.float32(255)
    assert image.shape[2] > deblur_model.input_spec.tile_size
    expected = deblur_model._apply(deblur_model.variables, image, deblur_model.side.encode([[9]]))
    assert abs(deblur_model(image, {"radius": 9}) - expected).mean(axis=(0, 1, 3)).max() < 2 / 255


def test_predict_preserves_sizes_names_and_completed_outputs(deblur_model, tmp_path, caplog):
    (tmp_path / "in/nested").mkdir(parents=True)
    image = Image.fromarray(skimage.data.chelsea()[:37, :53])
    profile = ImageCms.createProfile("sRGB")
    image.save(tmp_path / "in/a.1.jpg", icc_profile=ImageCms.ImageCmsProfile(profile).tobytes())
    image.convert("L").save(tmp_path / "in/nested/a.1.jpg")
    image.resize((1, 1)).save(tmp_path / "in/pixel.png")
    (tmp_path / "in/broken.jpg").write_bytes((tmp_path / "in/a.1.jpg").read_bytes()[:-200])
    files, output_directory = find_images([tmp_path / "in"]), tmp_path / "out"
    caplog.set_level(logging.INFO, "acnn_jax")
    for _ in range(2):  # The second call overwrites the first call's outputs.
        with pytest.raises(UsageError, match=r"broken\.jpg"):
            predict_to_directory(deblur_model, files, None, output_directory)
    with (output_directory / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    sizes = {row["picture"]: Image.open(output_directory / row["picture"]).size for row in rows}
    assert sizes == {"a.1.png": (53, 37), "nested/a.1.png": (53, 37), "pixel.png": (1, 1)}
    assert f"a.1.png, radius={float(rows[0]['radius']):.3g}" in caplog.text
    assert "icc_profile" in Image.open(output_directory / "a.1.png").info
    assert np.isfinite(deblur_model(np.ones((1, 1, 1, 3), np.float32))).all()


@pytest.mark.parametrize(
    ("input_name", "message"), [("a.png", "is an input"), ("a.jpg", "not from acnn")]
)
def test_predict_does_not_overwrite_user_images(deblur_model, tmp_path, input_name, message):
    for name in ("a.png", "a.jpg"):
        Image.new("RGB", (5, 4), "red").save(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UsageError, match=message):
        predict_to_directory(deblur_model, find_images([tmp_path / input_name]), SIDE, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("radius", [0, -3, 21])
def test_out_of_range_radius_raises_usage_error(deblur_model, radius):
    with pytest.raises(UsageError, match=r"radius must be from 0\.1 to 20"):
        deblur_model(np.zeros((1, 8, 8, 3)), {"radius": radius})


_NAME_PARTS = ["", "/", "../", "x/"], ["a", "A", "a.1", "a.jpg", "a-2"], [".jpg", ".png", ".PNG"]


@given(st.lists(st.tuples(*map(st.sampled_from, _NAME_PARTS)).map("".join), unique=True))
def test_image_names_are_unique_and_inside_output_directory(names):
    image_names = assign_image_names(names).values()
    assert len({name.lower() for name in image_names}) == len(names)
    assert all(name.endswith(".png") and name[0] not in "/." for name in image_names)


@pytest.mark.slow
def test_bundled_model_is_evaluated_on_offline_images_by_default(deblur_model):
    result = deblur_model.evaluate()
    assert result["data"] == "scikit-image's photos"
    assert result["blind"]["psnr_gain_db"] > result["wiener_gain_db"] + 1 > 2


@pytest.mark.slow
def test_demo_ranks_acnn_first_and_writes_figures(tmp_path):
    run_demo(tmp_path, {"steps": 300})
    rows = json.loads((tmp_path / "demo.json").read_bytes())["rows"]
    gains = {row["label"]: row["ours"]["gain dB"]["mean"] for row in rows}
    assert gains["ACNN"] > gains["FiLM"] > gains["CNN"] > 0
    assert all(np.std(Image.open(tmp_path / n)) > 10 for n in ("restored.png", "filters.png"))
