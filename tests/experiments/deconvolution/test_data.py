import io
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.deconvolution import degradation, image_sources
from acnn_jax.experiments.deconvolution.blur import BLUR_FAMILIES, PSF_RADIUS
from acnn_jax.experiments.deconvolution.image_sources import open_image_splits
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from acnn_jax import UsageError
from acnn_jax.data.batching import create_training_batch_fn

ROW_OFFSETS, COLUMN_OFFSETS = np.mgrid[-PSF_RADIUS : PSF_RADIUS + 1, -PSF_RADIUS : PSF_RADIUS + 1]


def load_dataset(overrides, variant="acnn"):
    config = load_config(f"deconvolution:{variant}", overrides)
    return load_task(config).load_data(config.data.source)


def compute_covariance(psf):
    return np.cov([COLUMN_OFFSETS.ravel(), -ROW_OFFSETS.ravel()], aweights=psf.ravel(), bias=True)


@settings(max_examples=20)
@given(st.floats(1, 20))
def test_disk_psf_equals_pixel_coverage(radius):
    subpixels = (np.arange(41 * 30) + 0.5) / 30 - 20.5
    area = (np.hypot(subpixels[:, None], subpixels) < radius).reshape(41, 30, 41, 30).mean((1, 3))
    psf = BLUR_FAMILIES["disk"].compute_psf({"radius": radius})
    np.testing.assert_allclose(psf * area.sum(), area, atol=0.03)


def test_gaussian_and_motion_psfs_have_expected_covariance():
    rotation = np.array([[3**0.5, -1], [1, 3**0.5]]) / 2  # By 30 degrees.
    gaussian = BLUR_FAMILIES["gaussian"].compute_psf(
        {"sigma_along": 4, "sigma_across": 1.5, "angle": 30}
    )
    np.testing.assert_allclose(
        rotation.T @ compute_covariance(gaussian) @ rotation, [[16, 0], [0, 2.25]], atol=0.1
    )
    motion = BLUR_FAMILIES["motion"].compute_psf({"length": 21, "angle": 30})
    np.testing.assert_allclose(
        rotation.T @ compute_covariance(motion) @ rotation, [[36.8, 0], [0, 0]], atol=0.5
    )


@pytest.mark.parametrize("family", BLUR_FAMILIES.values(), ids=BLUR_FAMILIES)
@pytest.mark.parametrize("fraction", [0, 0.37, 1])
def test_psfs_are_symmetric_and_equal_in_numpy_and_jax(family, fraction):
    values = {name: low + fraction * (high - low) for name, (low, high) in family.limits.items()}
    psf = family.compute_psf(values)
    assert psf.sum() == pytest.approx(1)
    np.testing.assert_allclose(psf, psf[::-1, ::-1], atol=1e-6)
    np.testing.assert_allclose(psf, family.compute_psf(values, jnp), atol=1e-5)


def test_degradation_matches_blur_noise_and_jpeg_reference():
    scene = np.random.default_rng(0).random((72, 88, 3), np.float32)
    values = {"length": 15, "angle": 20, "noise": 0.01, "quality": 70, "jpeg_shift": 0}
    psf = BLUR_FAMILIES["motion"].compute_psf(values)[..., None]
    noise = 0.01 * np.random.default_rng(1).standard_normal((32, 48, 3), np.float32)
    pixels = np.rint(255 * (scipy.signal.convolve(scene, psf, "valid") + noise))
    buffer = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, "JPEG", quality=70)
    degraded = degradation.degrade_image(
        scene, BLUR_FAMILIES["motion"], values, np.random.default_rng(1)
    )
    assert np.mean(np.rint(255 * degraded) == np.asarray(Image.open(buffer))) > 0.95


def test_pairs_are_aligned_for_any_orientation_and_jpeg_shift(small_overrides):
    no_degradation = {"radius": 0.5, "noise": 0, "quality": 100, "jpeg_shift": (0, 5, 15)}
    data = load_dataset(
        small_overrides | {f"data.train.{name}": value for name, value in no_degradation.items()}
    )
    batch = data.train.batch(np.arange(10), np.random.default_rng(0))
    assert abs(batch["image"] - batch["sharp"]).mean() < 0.01 < batch["sharp"].std()


def test_training_batches_are_determined_by_seed_and_step(small_overrides):
    data = load_dataset(small_overrides)
    first, repeated, next_step, other_seed = (
        create_training_batch_fn(data.train, data.side, 4, seed)(step)["image"]
        for seed, step in [(0, 3), (0, 3), (0, 4), (1, 3)]
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, next_step)
    assert not np.array_equal(first, other_seed)


def test_variants_share_test_images(small_overrides):
    acnn_split = load_dataset(small_overrides).test
    best_split = load_dataset(small_overrides | {"data.test.radius": (4, 3, 5)}, "best").test
    expected = acnn_split.batch(np.array([0]), np.random.default_rng(0))
    actual = best_split.batch(np.array([0, 1]), np.random.default_rng(1))
    np.testing.assert_array_equal(actual["image"][1], expected["image"][0])


def test_unseen_radii_are_excluded_from_training_and_validation(small_overrides):
    data = load_dataset(small_overrides, "acnn_3radii")
    sides = [
        set(split.batch(np.arange(40) % len(split), np.random.default_rng(0))["side"].ravel())
        for split in (data.train, data.validation, data.test)
    ]
    assert sides == [{3, 7, 11}, {3}, {3, 5}]


def test_directory_splits_are_disjoint_and_independent_of_path(image_directory, tmp_path, caplog):
    copy_directory = shutil.copytree(image_directory, tmp_path / "copy")
    Image.new("RGB", (30, 200)).save(copy_directory / "icon.png")
    original, copy = (
        open_image_splits(str(image_directory), 88),
        open_image_splits(str(copy_directory), 88),
    )
    heights = [[len(read()) for read in split] for split in copy.splits]
    assert list(map(len, heights)) == [10, 1, 1]
    assert sorted(np.concatenate(heights)) == list(range(90, 102))
    assert original.fingerprint == copy.fingerprint
    assert "Skipped 1 images" in caplog.text


def test_images_exceeding_cache_are_center_cropped(tmp_path, monkeypatch):
    monkeypatch.setattr(image_sources, "CACHE_BYTES", 3 * 600 * 600 * 3)  # Three RGB images.
    images = np.random.default_rng(0).integers(256, size=(3, 300, 1000, 3), dtype=np.uint8)
    for name, pixels in zip("abc", images, strict=True):
        Image.fromarray(pixels).save(tmp_path / f"{name}.bmp")
    read = open_image_splits(str(tmp_path), 224).splits[0][0]
    assert sum(np.array_equal(read(), pixels[:, 200:800]) for pixels in images) == 1
    assert read() is read()


@pytest.mark.parametrize(("prefix", "line_ending"), [("", "\n"), ("\ufeff", " \r\n\r\n")])
def test_flickr8k_split_files_define_splits(image_directory, tmp_path, prefix, line_ending):
    shutil.copytree(image_directory, tmp_path / "Flicker8k_Dataset")
    (tmp_path / "Flickr8k_text").mkdir()
    for split, numbers in {"train": [3, 1], "dev": [0], "test": [7]}.items():
        file = tmp_path / f"Flickr8k_text/Flickr_8k.{split}Images.txt"
        file.write_bytes((prefix + "".join(f"{n}.png{line_ending}" for n in numbers)).encode())
    splits = open_image_splits(str(tmp_path), 88).splits
    assert [[len(read()) for read in split] for split in splits] == [[93, 91], [90], [97]]
    file.write_text("absent.jpg")
    with pytest.raises(UsageError, match=r"testImages.txt lists 'absent.jpg'"):
        open_image_splits(str(tmp_path), 88)


def test_tfds_source_yields_prepared_images(image_directory):
    import tensorflow_datasets as tfds

    class SampleImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"image": tfds.features.Image()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from (
                (file.name, {"image": file.read_bytes()}) for file in image_directory.iterdir()
            )

    SampleImages(file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    splits = open_image_splits("tfds:sample_images", 92).splits
    images_by_height = {len(read()): read() for split in splits for read in split}
    assert sorted(images_by_height) == list(range(92, 102))
    np.testing.assert_array_equal(images_by_height[95], Image.open(image_directory / "5.png"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.crop": 184}, "at least 224x224"),
        (
            {"data.train.radius": (3, 25)},
            r"train.radius must be .* from 0.1 to 20, got \(3.0, 25.0\)",
        ),
        (
            {"data.test.noise": (0.1, 0.2, 0.3)},
            "data.test must have lists of equal length.*'noise': 3",
        ),
        ({"data.blur": "motion"}, "data.train must have the keys .* for motion blur"),
        ({"data.side": ("noise",)}, "data.side must include .'radius'."),
        ({"model.filters": 8}, "filters must be at least 12.* got 8.*pseudo_inverse=False"),
        ({"model.taps": 20}, "taps must be positive and odd, got 20"),
        ({"model.network": "mlp"}, "network must be one of paper, .* got 'mlp'"),
        ({"data.test_crop": 8}, "data.test_crop must be at least 16, got 8"),
    ],
)
def test_invalid_config_raises_usage_error(small_overrides, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(small_overrides | overrides)


@pytest.mark.slow
def test_flickr8k_splits_have_expected_sizes(real_data):
    data = load_dataset({"data.source": real_data / "flickr8k"})
    assert [len(split) for split in (data.train, data.validation, data.test)] == [760, 300, 1000]
