"""The compact network, the frontier's costs, and the bundled model `motion`."""

import dataclasses
import math

import jax
import numpy as np
import pytest
import scipy.signal
import skimage.data
from acnn_jax.experiments.cli import main
from acnn_jax.experiments.commands.configs import load_task
from acnn_jax.experiments.deconvolution.blur import BLUR_FAMILIES, PSFGenerator
from acnn_jax.experiments.deconvolution.camera_motion import compute_side_maps, render_blur
from acnn_jax.experiments.deconvolution.compact import MAP_TILE_SIZE
from acnn_jax.experiments.deconvolution.data import create_side_encoding
from acnn_jax.experiments.deconvolution.tables import TABLES
from acnn_jax.experiments.deconvolution.varying_blur import apply_wiener_by_tile
from acnn_jax.experiments.studies import reproduction
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio as compute_psnr

from acnn_jax import UsageError, experiments, freeze
from acnn_jax.costs import count_macs
from acnn_jax.data.images import to_uint8, to_unit_range

BLUR = {"length": 11, "angle": 30}


@pytest.fixture(scope="module")
def motion_model():
    return experiments.load_model("motion")


@pytest.fixture(scope="module")
def sharp():
    return to_unit_range(skimage.data.astronaut()[30:222, 130:322])


def apply_blur(image, blur):
    padded = np.pad(image, [(20, 20), (20, 20), (0, 0)], "reflect")
    psf = BLUR_FAMILIES["motion"].compute_psf(blur)[..., None]
    return scipy.signal.fftconvolve(padded, psf, "valid", (0, 1)).astype("f")


def add_noise(image):
    return to_unit_range(to_uint8(image + np.random.default_rng(0).normal(0, 0.008, image.shape)))


def test_angle_encoding_has_period_180():
    encoding = create_side_encoding(experiments.load_config("deconvolution:compact").data)
    side = encoding.encode([[9, 0], [9, 180], [9, 90], [5, 160]])
    np.testing.assert_allclose(side[0], side[1], atol=1e-6)
    np.testing.assert_allclose(side[0, 1:], -side[2, 1:], atol=1e-6)
    expected = BLUR_FAMILIES["motion"].compute_psf({"length": 5, "angle": 160})
    np.testing.assert_allclose(PSFGenerator("motion", encoding)(side)[3], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("conditioning", "side_channels"), [("adaptive", 0), ("film", 0), ("none", 0), ("channels", 3)]
)
def test_frozen_model_macs_equal_convolution_macs(conditioning, side_channels):
    config = experiments.load_config("deconvolution:compact", {"model.conditioning": conditioning})
    model, image = load_task(config).model, np.zeros((1, 8, 6, 3), "f")
    shapes = jax.eval_shape(model.init, jax.random.key(0), image, np.zeros((1, 3), "f"))
    variables = jax.tree.map(lambda shape: np.zeros(shape.shape, "f"), shapes)
    frozen, weights = freeze(model, variables, image, np.zeros(3))
    head, body = 25 * (12 + side_channels) * 16, 9 * (16 + side_channels) * (6 * 16 + 12)
    assert count_macs(frozen.apply, weights, image) == (head + body) * 8 * 6 / 4


@pytest.mark.parametrize("name", ["frontier", "frontier-disk", "demo"])
def test_table_rows_share_training_budget_and_test_data(name):
    configs = [experiments.load_config(row.config) for row in TABLES[name].rows]
    budgets = [(c.steps, c.batch_size, c.data.crop, c.data.test_crop, c.data.test) for c in configs]
    assert all(budget == budgets[0] for budget in budgets)


@pytest.mark.slow
def test_frontier_writes_table_and_plot(image_directory, tmp_path, monkeypatch):
    variants = ("compact_shuffled", "frontier_wiener_cnn")
    rows = [row for row in TABLES["frontier"].rows if row.config.endswith(variants)]
    table = dataclasses.replace(TABLES["frontier"], rows=rows)
    monkeypatch.setattr(reproduction, "load_tables", lambda: {"frontier": table})
    overrides = {"steps": 2, "data.test_crop": 48, "data.test.length": 11, "data.test.angle": 30}
    result = experiments.reproduce("frontier", image_directory, tmp_path, overrides=overrides)
    control, hybrid = (row["ours"] for row in result["rows"])
    assert control["kMAC/pixel"]["mean"] == pytest.approx(5.088)
    convolution_macs = (9 * 24 * 16 + 3 * 9 * 16 * (16 + 8) + 16 * 12) / 4
    assert hybrid["kMAC/pixel"]["mean"] * 1000 > convolution_macs + 500  # Its transforms count.
    assert control["ms/megapixel"]["mean"] > 0
    assert np.std(Image.open(tmp_path / "frontier.png")) > 10


@pytest.mark.parametrize(("length", "angle"), [(3, 100), (8, 0), (11, 30), (15, 135)])
def test_motion_restores_blur_only_with_correct_angle(motion_model, sharp, length, angle):
    blurred = add_noise(apply_blur(sharp, {"length": length, "angle": angle}))
    correct, opposite, perpendicular = (
        motion_model(blurred[None], {"length": length, "angle": angle - offset})[0]
        for offset in (0, 180, 90)
    )
    assert compute_psnr(sharp, correct) > compute_psnr(sharp, blurred) + 2.5
    assert compute_psnr(sharp, correct) > compute_psnr(sharp, perpendicular) + 3
    np.testing.assert_allclose(opposite, correct, atol=1e-4)


def test_motion_preserves_sharp_image_at_length_0(motion_model, sharp):
    assert compute_psnr(sharp, motion_model(sharp[None], {"length": 0, "angle": 0})[0]) > 35


def test_frozen_motion_is_a_small_static_network_with_equal_outputs(motion_model, sharp):
    image, side = sharp[None, :37, :53], motion_model.side.encode(motion_model.side.row(BLUR))
    frozen, variables = freeze(motion_model.task.model, motion_model.variables, image, side)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables)) < 42_000
    actual = jax.jit(frozen.apply)(variables, image)
    np.testing.assert_allclose(actual, motion_model(image, BLUR), atol=1e-4)


def test_constant_side_map_matches_scalar_side(motion_model, sharp):
    side = {"length": np.full((3, 1), 11), "angle": np.full((1, 5), 210)}
    np.testing.assert_allclose(
        motion_model(sharp[None], side), motion_model(sharp[None], BLUR), atol=1e-4
    )


@pytest.mark.parametrize("camera_motion", ["rotation", "zoom"])
def test_side_maps_match_rendered_blur(camera_motion):
    impulse, center = np.zeros((121, 161, 3), "f"), (25, 130)
    impulse[center] = 1
    rate = 11 / math.hypot(35, 50)
    blur = {k: v[center] for k, v in compute_side_maps(camera_motion, impulse.shape, rate).items()}
    assert blur["length"] == pytest.approx(11)
    actual, expected = render_blur(impulse, camera_motion, rate), apply_blur(impulse, blur)
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.95


@pytest.mark.parametrize("camera_motion", ["rotation", "zoom"])
def test_motion_restores_varying_blur_without_seams(motion_model, sharp, camera_motion):
    rate = 14 / math.hypot(96, 96)
    blurred = add_noise(render_blur(sharp, camera_motion, rate))
    restored = motion_model(blurred[None], compute_side_maps(camera_motion, sharp.shape, rate))[0]
    assert compute_psnr(sharp, restored) > compute_psnr(sharp, blurred) + 2.5
    for axis in (0, 1):  # At a seam, the error would be discontinuous.
        error_gradient = abs(np.diff(restored - sharp, axis=axis)).mean((1 - axis, 2))
        assert (
            error_gradient[MAP_TILE_SIZE - 1 :: MAP_TILE_SIZE].mean() < 1.2 * error_gradient.mean()
        )


def test_tiled_wiener_matches_whole_image_wiener_on_a_uniform_blur(
    sharp, image_directory, tmp_path
):
    overrides = {"data.source": image_directory, "data.test_crop": 48}
    overrides |= {f"data.test.{name}": value for name, value in BLUR.items()}
    wiener_model = experiments.train("deconvolution:frontier_colour_wiener", tmp_path, overrides)
    blurred = add_noise(apply_blur(sharp, BLUR))[:96, :96]
    side = {name: np.full((96, 96), float(value)) for name, value in BLUR.items()}
    assert (
        compute_psnr(
            wiener_model(blurred[None], BLUR)[0], apply_wiener_by_tile(blurred, side, wiener_model)
        )
        > 40
    )


def test_predict_reads_side_maps_from_npy_files(motion_model, sharp, tmp_path):
    halves = apply_blur(sharp, BLUR)[:96], apply_blur(sharp, BLUR | {"angle": 120})[96:]
    blurred = add_noise(np.concatenate(halves))
    Image.fromarray(to_uint8(blurred)).save(tmp_path / "image.png")
    np.save(tmp_path / "angle.npy", [[30], [120]])
    flags = ["--side=length=11", f"--side=angle={tmp_path}/angle.npy", f"--out={tmp_path}/out"]
    assert main(["predict", "motion", str(tmp_path / "image.png"), *flags]) == 0
    restored = to_unit_range(np.asarray(Image.open(tmp_path / "out/image.png")))
    for half in (np.s_[:96], np.s_[96:]):
        assert (
            compute_psnr(sharp[half], restored[half]) > compute_psnr(sharp[half], blurred[half]) + 3
        )


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ({"length": 16}, r"length must be within .* 0 to 15, got 16"),
        ({"length": [[3], [16]]}, r"length must be within .* 0 to 15, got 16"),
        ({"length": [3, 5]}, r"each of the 1 images, got 2\. .* shape \[rows, columns\]"),
        ({"length": [[3, np.nan]]}, "length map needs a finite number"),
        ({"length": np.ones((2, 2)), "angle": np.ones((3, 3))}, "must broadcast together"),
        ({"length": np.ones((12, 8))}, "12 rows and 8 columns, but each image has only 8 and 12"),
        ({"length": "missing.npy"}, "Cannot read the length map missing.npy"),
        ({"radius": [[3]]}, "takes the side values"),
    ],
)
def test_invalid_side_raises_usage_error(motion_model, side, message):
    with pytest.raises(UsageError, match=message):
        motion_model(np.zeros((1, 8, 12, 3), "f"), BLUR | side)
