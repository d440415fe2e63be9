"""The files that `predict` and `export` write, with an identity function as the model."""

import csv
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from acnn_jax import UsageError
from acnn_jax.data.decoding import decode_image
from acnn_jax.data.images import find_images
from acnn_jax.export import export
from acnn_jax.files import write_atomically
from acnn_jax.inference.model import Prediction
from acnn_jax.inference.predictors import RestorationPredictor
from acnn_jax.inference.table import format_cell
from acnn_jax.inference.writers import write_predictions

PIXELS = np.random.default_rng(0).integers(1, 2**16, size=(6, 9, 4), dtype=np.uint16)
RGBA = (PIXELS >> 8).astype(np.uint8) | 1
PREDICTOR = RestorationPredictor(bit_depth=None, keeps_grayscale=True)


def load_sample(path):
    return PREDICTOR.create_loader({}, lambda _: None)(path)


def predict_identity(input_path, output_directory, get_side=lambda name: {}):
    files = find_images([input_path])
    samples = ((name, load_sample(path)) for name, path in files.items())
    predictions = (
        Prediction(name, PREDICTOR.postprocess(sample["image"], sample), get_side(name))
        for name, sample in samples
    )
    table_path = write_predictions(PREDICTOR, predictions, files, output_directory)
    with table_path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_images(directory, *names):
    directory.mkdir()
    for name in names:
        Image.fromarray(RGBA[..., :3]).save(directory / name)
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize(
    "gray", [PIXELS[..., 0], PIXELS[..., 0] >> 4, RGBA[..., 0].astype(np.int32)]
)
def test_high_bit_depth_gray_round_trips(tmp_path, gray):
    tifffile.imwrite(tmp_path / "a.tif", gray)
    assert load_sample(tmp_path / "a.tif")["image"].max() > 0.9
    predict_identity(tmp_path / "a.tif", tmp_path)
    with Image.open(tmp_path / "a.png") as output:
        assert output.mode == "I;16"
        np.testing.assert_array_equal(output, gray)


def test_16_bit_color_and_alpha_round_trip(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, photometric="rgb", extrasamples=["unassalpha"])
    predict_identity(tmp_path / "a.tif", tmp_path)
    np.testing.assert_array_equal(np.dstack(decode_image(tmp_path / "a.png")), PIXELS)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_alpha_and_exif_are_kept_and_output_is_upright(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Model] = orientation, "X100"
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ISOSpeedRatings: 800}
    stored_pixels = np.rot90(RGBA) if orientation == 6 else RGBA
    Image.fromarray(stored_pixels).save(tmp_path / name, exif=exif.tobytes(), lossless=True)
    predict_identity(tmp_path / name, tmp_path / "out")
    with Image.open(tmp_path / "out/a.png") as output:
        np.testing.assert_array_equal(output, RGBA)
        exif = output.getexif()
    assert exif.get(ExifTags.Base.Orientation, 1) == 1
    assert exif[ExifTags.Base.Model] == "X100"
    assert exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ISOSpeedRatings] == 800
    assert ExifTags.Base.StripOffsets not in exif


@pytest.mark.parametrize("hidden_value", [0, 255])
def test_transparent_pixels_add_no_edge(tmp_path, hidden_value):
    image = Image.new("RGBA", (40, 30), (51, 102, 153, 255))
    image.paste((*[hidden_value] * 3, 0), (0, 0, 25, 20))
    image.save(tmp_path / "a.png")
    expected = np.broadcast_to([0.2, 0.4, 0.6], (30, 40, 3))
    np.testing.assert_allclose(load_sample(tmp_path / "a.png")["image"], expected, atol=1e-6)


def test_only_formulas_are_quoted():
    for text in ("+1", "-1", "-2.5e-3", "-.5", "-", "a-b"):
        assert format_cell(text) == text
    for text in ("=1", "-1+A1", "+cmd|x", " @SUM(A1)", "-inf"):
        assert format_cell(text) == f"'{text}"


def test_unusual_file_names_resolve(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("acnn_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "acnn_jax")
    names = ["-5deg.png", "\x1b[2J.png", "a" * 244 + ".png", "b" * 251 + ".jpg", "b" * 251 + ".bmp"]
    rows = predict_identity(write_images(tmp_path / "in", *names), tmp_path / "out")
    assert {row["file_name"] for row in rows} == {"./-5deg.png", *names[1:]}
    assert {tmp_path / "out" / row["picture"] for row in rows} == set(tmp_path.glob("out/*.png"))
    assert len({row["picture"] for row in rows}) == len(names)
    assert any(message.startswith(r"\x1b[2J.png -> ") for message in caplog.messages)
    assert not any("\x1b" in message for message in caplog.messages)


def test_rows_of_other_inputs_are_kept_and_own_rows_are_replaced(tmp_path):
    first, second = write_images(tmp_path / "1", "a.jpg"), write_images(tmp_path / "2", "b.jpg")
    predict_identity(first, tmp_path / "out", lambda _: {"note": "=x"})
    predict_identity(second, tmp_path / "out", lambda _: {"radius": 1.0})
    assert predict_identity(second, tmp_path / "out", lambda _: {"radius": 2.0}) == [
        {"file_name": "a.jpg", "picture": "a.png", "note": "'=x", "radius": ""},
        {"file_name": "b.jpg", "picture": "b.png", "note": "", "radius": "2"},
    ]


@pytest.mark.parametrize("deleted_name", ["a.png", "predictions.csv"])
def test_other_input_of_same_name_raises_usage_error(tmp_path, deleted_name):
    predict_identity(write_images(tmp_path / "1", "a.jpg"), tmp_path / "out")
    (tmp_path / "out" / deleted_name).unlink()
    expected = read_files(tmp_path / "out")
    with pytest.raises(UsageError, match="another input"):
        predict_identity(write_images(tmp_path / "2", "a.jpg"), tmp_path / "out")
    assert read_files(tmp_path / "out") == expected


@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_user_table_is_not_replaced(tmp_path, has_earlier_run):
    directory = write_images(tmp_path / "in", "a.jpg")
    if has_earlier_run:
        predict_identity(directory, tmp_path)
    (tmp_path / "predictions.csv").write_text("file_name,notes\n")
    with pytest.raises(UsageError, match="not from acnn or was edited"):
        predict_identity(directory, tmp_path)
    assert (tmp_path / "predictions.csv").read_text() == "file_name,notes\n"


def test_concurrent_predictions_keep_all_rows(tmp_path):
    names = [[f"{prefix}{index}.jpg" for index in range(5)] for prefix in "ab"]
    barrier = threading.Barrier(2, timeout=60)

    def get_side(name):
        if name.endswith("0.jpg"):
            barrier.wait()
        return {}

    def predict_directory(names):
        directory = write_images(tmp_path / names[0][0], *names)
        return predict_identity(directory, tmp_path / "out", get_side)

    with ThreadPoolExecutor(2) as pool:
        rows = max(pool.map(predict_directory, names), key=len)
    assert sorted(row["file_name"] for row in rows) == names[0] + names[1]


def test_concurrent_atomic_writes_leave_one_complete_file(tmp_path):
    contents = [bytes([index]) * 50_000 for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_atomically, [tmp_path / "a"] * 16, contents))
    assert (tmp_path / "a").read_bytes() in contents
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_export_does_not_replace_user_metadata(tmp_path):
    (tmp_path / "export.json").write_text("{}")
    with pytest.raises(UsageError, match=r"export\.json is not from an export"):
        export(lambda _, x: x, {}, [(1,)], tmp_path)
