import functools
import gzip
import hashlib
import http.server
import importlib.util
import io
import shutil
import sys
import threading

import numpy as np
import pytest
from acnn_jax.experiments.digits import data, download, idx
from acnn_jax.experiments.digits.corruption import add_salt_and_pepper, warp_images
from PIL import Image

from acnn_jax import UsageError, experiments


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def load_dataset(source):
    return data.load_data(experiments.load_config("digits").data, str(source))


@pytest.mark.parametrize("level", [0.0, 0.3, 0.8, 1.0])
def test_noise_is_half_salt_and_half_pepper(level, rng):
    noisy = add_salt_and_pepper(np.full((301, 27, 25), 100, np.uint8), [level], rng)
    fractions = [(noisy == value).mean() for value in (0, 255, 100)]
    np.testing.assert_allclose(
        fractions, [level / 2, level / 2, 1 - level], atol=0.004 if level else 0
    )


def test_warp_is_small_and_preserves_gray_values(rng):
    images = np.zeros((200, 28, 28), np.uint8)
    images[:, 8:20, 11:17] = np.arange(1, 201)[:, None, None]
    warped = warp_images(images, 1.0, rng)
    assert all(set(np.unique(image)) == {0, value} for value, image in enumerate(warped, 1))
    assert 0.002 < (warped != images).mean() < 0.04


def test_splits_are_disjoint_and_cover_every_level(bars, rng):
    dataset, splits = load_dataset(bars), idx.read_idx_directory(bars)
    assert [len(dataset.train), len(dataset.validation), len(dataset.test)] == [990, 90, 270]
    combined = np.concatenate([dataset.train.digits.images, dataset.validation.digits.images])
    np.testing.assert_array_equal(combined, splits["train"].images)
    batch = dataset.test.batch(np.arange(270), rng)
    clean = np.tile(splits["test"].images, (9, 1, 1))
    changed_fractions = (
        ((batch["image"][..., 0] * 255).round() != clean)[clean > 0].reshape(9, -1).mean(1)
    )
    np.testing.assert_allclose(changed_fractions, batch["side"][::30, 0], atol=0.05)
    np.testing.assert_array_equal(batch["label"], np.tile(splits["test"].labels, 9))


def test_noise_is_fixed_for_testing_and_resampled_for_training(bars, rng):
    indices = np.array([89, 50])
    first, second = load_dataset(bars), load_dataset(bars)
    np.testing.assert_array_equal(
        first.test.batch(indices, rng)["image"][1], second.test.batch(indices[1:], rng)["image"][0]
    )
    assert not np.array_equal(*(first.train.batch(indices + 500, rng)["image"] for _ in range(2)))


@pytest.mark.parametrize(
    "rename",
    [lambda name: name[:-3], lambda name: name, lambda name: name[:-3].replace("-idx", ".idx")],
)
def test_decompressed_files_have_same_fingerprint(bars, tmp_path, rename):
    for path in bars.iterdir():
        (tmp_path / rename(path.name)).write_bytes(gzip.decompress(path.read_bytes()))
    assert load_dataset(tmp_path).fingerprint == load_dataset(bars).fingerprint


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda compressed: compressed[:-9], "labels.* is corrupt"),
        (lambda compressed: gzip.decompress(compressed)[:-1], "labels.* is corrupt"),
        (lambda compressed: b"", "labels.* is not an idx file"),
        (lambda compressed: b"<html>Not found</html>", "labels.* is not an idx file"),
        (lambda compressed: gzip.decompress(compressed)[:-1] + b"\x1a", "labels from 0 to 26"),
        (lambda compressed: b"\0\0\x08\x01\0\0\0\x01\x07", "one 8-bit 28x28 image for each label"),
    ],
)
def test_invalid_idx_file_raises_usage_error(bars, tmp_path, corrupt, message):
    path = shutil.copytree(bars, tmp_path / "copy") / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        load_dataset(path.parent)


@pytest.fixture
def stop_mirror(bars, tmp_path, monkeypatch):
    """Serves `bars` as the MNIST mirror on loopback, and yields a function that stops it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=bars)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "MIRROR", f"http://127.0.0.1:{server.server_port}")
    for path in bars.iterdir():
        checksum = (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
        monkeypatch.setitem(download.CHECKSUMS, path.stem, checksum)

    def stop_server():
        server.shutdown()
        server.server_close()

    yield stop_server
    stop_server()


def test_download_is_cached(bars, stop_mirror, capsys):
    assert load_dataset("").fingerprint == load_dataset(bars).fingerprint
    stop_mirror()
    assert load_dataset("").fingerprint == load_dataset(bars).fingerprint
    assert not capsys.readouterr().out


@pytest.mark.usefixtures("stop_mirror")
def test_download_does_not_require_tfds_or_array_record(bars, monkeypatch):
    for name in ("tensorflow_datasets", "array_record"):
        monkeypatch.setitem(sys.modules, name, None)
    spec = importlib.util.find_spec(download.__name__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    assert load_dataset("").fingerprint == load_dataset(bars).fingerprint


@pytest.mark.usefixtures("stop_mirror")
def test_corrupt_cached_file_is_downloaded_again(bars, tmp_path):
    load_dataset("")
    (path,) = tmp_path.rglob("t10k-labels*")
    path.write_bytes(bytes(path.stat().st_size))
    assert load_dataset("").fingerprint == load_dataset(bars).fingerprint


@pytest.mark.usefixtures("stop_mirror")
def test_checksum_mismatch_raises_usage_error_and_is_not_cached(tmp_path):
    size, _ = download.CHECKSUMS["t10k-labels-idx1-ubyte"]
    download.CHECKSUMS["t10k-labels-idx1-ubyte"] = (size, "0" * 64)
    with pytest.raises(UsageError, match="checksum"):
        load_dataset("")
    assert not list(tmp_path.rglob("t10k-labels*"))


def test_failed_download_error_lists_files_and_flag(stop_mirror):
    stop_mirror()
    with pytest.raises(UsageError, match=r"train-images-idx3-ubyte\.gz.*--config\.data\.source"):
        load_dataset("")


def test_tfds_source_matches_idx_files(bars):
    import tensorflow_datasets as tfds

    splits = idx.read_idx_directory(bars)

    class Bars(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(28, 28, 1)),
                "label": tfds.features.ClassLabel(num_classes=10),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(digits) for split, digits in splits.items()}

        def _generate_examples(self, digits):
            for index, (image, label) in enumerate(zip(*digits, strict=True)):
                png = io.BytesIO()
                Image.fromarray(image).save(png, "PNG")
                yield index, {"image": png.getvalue(), "label": int(label)}

    options = tfds.download.DownloadConfig(try_download_gcs=False)
    Bars(file_format="array_record").download_and_prepare(download_config=options)

    def sort_samples(digits):
        return sorted((int(label), image.tobytes()) for image, label in zip(*digits, strict=True))

    assert sort_samples(load_dataset("tfds:bars").test.digits) == sort_samples(splits["test"])
    with pytest.raises(
        UsageError, match=r"TensorFlow.*tfds build absent --file_format=array_record"
    ):
        load_dataset("tfds:absent")


@pytest.mark.slow
def test_real_mnist_matches_sizes_and_checksums(real_data):
    dataset = load_dataset(real_data / "mnist")
    assert (dataset.name, len(dataset.train), len(dataset.test)) == ("MNIST", 495_000, 90_000)
    assert dataset.test.digits.labels[:5].tolist() == [7, 2, 1, 0, 4]
    for name, checksum in download.CHECKSUMS.items():
        content = (real_data / "mnist" / f"{name}.gz").read_bytes()
        assert (len(content), hashlib.sha256(content).hexdigest()) == checksum
