import logging
import re

import numpy as np
import pandas as pd
import pytest
from acnn_jax.experiments import write_metadata
from acnn_jax.experiments.commands.configs import load_config, load_task
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from acnn_jax import UsageError
from acnn_jax.data.exif import read_capture_settings
from acnn_jax.data.metadata import read_metadata

TAGS = {
    "Make": "NIKON CORPORATION",
    "Model": "NIKON D750",
    "ISOSpeedRatings": 400,
    "ExposureTime": IFDRational(1, 250),
    "FNumber": IFDRational(28, 10),
    "FocalLength": IFDRational(4755, 1000),
    "DateTimeOriginal": "2024:06:01 14:30:00",
}


def save_photo(path, tags=TAGS, seed=0):
    exif = Image.Exif()
    for name, value in tags.items():
        is_main = name in ("Make", "Model", "DateTime")
        (exif if is_main else exif.get_ifd(ExifTags.IFD.Exif))[ExifTags.Base[name]] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 24, 3), np.uint8)
    Image.fromarray(pixels).save(path, exif=exif.tobytes())
    return path


def read_cells(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("list")


@pytest.fixture(autouse=True)
def capture_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("acnn_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "acnn_jax")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_table_has_exif_values(tmp_path, name):
    save_photo(tmp_path / name)
    assert write_metadata(tmp_path).read_text() == (
        "file_name,iso,exposure_time,aperture,focal_length,camera,hour,timestamp\n"
        f"{name},400,0.004,2.8,4.75,NIKON D750,14.5,2024-06-01T14:30:00\n"
    )


@pytest.mark.parametrize(
    ("tags", "field", "expected"),
    [
        ({"ISOSpeedRatings": (200, 0)}, "iso", 200),
        ({"ISOSpeedRatings": 65535, "RecommendedExposureIndex": 102400}, "iso", 102400),
        ({"FNumber": IFDRational(0, 0)}, "aperture", None),
        ({"FNumber": IFDRational(0), "ApertureValue": IFDRational(6)}, "aperture", 8),
        ({"ShutterSpeedValue": IFDRational(10)}, "exposure_time", 1 / 1024),
        ({"ShutterSpeedValue": IFDRational(-(2**31) + 1)}, "exposure_time", None),
        ({"Make": "Apple", "Model": "iPhone\x1b 15  \0junk"}, "camera", "Apple iPhone 15"),
        ({"Model": "Caméra".encode()}, "camera", "Caméra"),
        ({"DateTimeOriginal": "0000:00:00 00:00:00"}, "hour", None),
        ({"DateTimeOriginal": "  :  :  ", "DateTimeDigitized": "2024-06-01 06:15"}, "hour", 6.25),
        ({"DateTime": "2024:06:01 06:15:00"}, "hour", None),
    ],
)
def test_unusual_tags(tmp_path, tags, field, expected):
    settings = read_capture_settings(save_photo(tmp_path / "a.jpg", tags))
    assert getattr(settings, field) == pytest.approx(expected)


def test_damaged_exif_blocks_give_table(tmp_path):
    content, rng = save_photo(tmp_path / "intact.jpg").read_bytes(), np.random.default_rng(0)
    start = content.index(b"Exif\0\0")
    length = int.from_bytes(content[start - 2 : start]) - 2
    for index in range(100):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[start + rng.integers(6, length, 4)] = rng.integers(0, 256, 4)
        (tmp_path / f"{index}.jpg").write_bytes(damaged.tobytes())
    cells = read_cells(write_metadata(tmp_path, include_all=True))
    assert len(cells["file_name"]) > 90
    assert all(float(cell) > 0 for cell in cells["iso"] + cells["exposure_time"] if cell)


def test_logged_command_loads_table_as_written(tmp_path, caplog):
    photos = tmp_path / "photos"
    for index in range(20):
        tags = TAGS | {
            "ISOSpeedRatings": 100 << index % 5,
            "Make": "",
            "Model": "=A1" * (index % 2),
        }
        tags["FNumber"] = IFDRational(index % 3)
        save_photo(photos / ["bus", "-van"][index % 2] / f"{index}.jpg", tags, seed=index)
    save_photo(photos / "bus/screenshot.png", {})
    (photos / "bus/truncated.jpg").write_bytes((photos / "bus/0.jpg").read_bytes()[:-200])
    out = write_metadata(photos, tmp_path / "tables/exif.csv")

    cells = read_cells(out)
    assert (set(cells["camera"]), set(cells["label"])) == ({"'=A1", "unknown"}, {"bus", "'-van"})
    for text in ("bus/screenshot.png", "bus/truncated.jpg", "aperture is empty in 7 of 20 rows"):
        assert text in caplog.text
    side = re.search(r"--config.data.side=(\S+)", caplog.text)[1]
    assert side == "iso:log,camera:category"
    data = load_task(load_config("folder:classify", {"data.side": side})).load_data(str(out))
    assert len(data.train) + len(data.validation) + len(data.test) == 20
    assert len(read_cells(write_metadata(photos, include_all=True))["iso"]) == 21


def test_existing_table_is_copied_and_not_modified(tmp_path):
    for name in ("a.jpg", "é.jpg", "=new.jpg"):
        save_photo(tmp_path / name)
    content = 'File Name;Camera;height;note\né.jpg;north;1,5;"x; ""y"""\n.\\a.jpg;;2;007\n'.encode()
    (tmp_path / "metadata.csv").write_bytes(content)
    with pytest.raises(UsageError, match=r"metadata\.csv exists"):
        write_metadata(tmp_path)

    table = read_metadata(write_metadata(tmp_path, tmp_path / "exif.csv"))
    assert table.get_paths() == [tmp_path / "é.jpg", tmp_path / "a.jpg"]
    assert table.get_numbers("height").tolist() == [1.5, 2]
    assert table.get_numbers("focal_length").tolist() == [4.75, 4.75]
    assert table.get_strings("note").tolist() == ['x; "y"', "007"]
    cells = read_metadata(write_metadata(tmp_path, tmp_path / "all.csv", include_all=True)).cells
    assert cells["file_name"].tolist() == ["é.jpg", "a.jpg", "./=new.jpg"]
    assert cells["Camera"].tolist() == ["north", "", "NIKON D750"]
    assert (tmp_path / "metadata.csv").read_bytes() == content


def test_repeated_rows_of_existing_table_are_kept(tmp_path):
    save_photo(tmp_path / "a.jpg")
    save_photo(tmp_path / "b.jpg", TAGS | {"ISOSpeedRatings": 100})
    (tmp_path / "metadata.csv").write_text("file_name,label\na.jpg,x\nb.jpg,y\na.jpg,z\n")
    cells = read_cells(write_metadata(tmp_path, tmp_path / "exif.csv"))
    assert (cells["label"], cells["iso"]) == (["x", "y", "z"], ["400", "100", "400"])


def test_existing_table_without_rows_needs_include_all(tmp_path):
    save_photo(tmp_path / "a.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,label\n")
    with pytest.raises(UsageError, match="no rows below its header"):
        write_metadata(tmp_path, tmp_path / "exif.csv")
    cells = read_cells(write_metadata(tmp_path, tmp_path / "exif.csv", include_all=True))
    assert (cells["label"], cells["iso"]) == ([""], ["400"])


def test_split_directories_are_not_labels(tmp_path):
    for split in ("test", "train"):
        save_photo(tmp_path / split / "a.jpg", {})
    assert read_cells(write_metadata(tmp_path)) == {"file_name": ["test/a.jpg", "train/a.jpg"]}


@pytest.mark.parametrize(
    ("directory", "out", "message"),
    [
        ("absent", "a.csv", "not a directory"),
        (".", "a.jsonl", r"must end in \.csv"),
        (".", "a.csv", "no readable images"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, directory, out, message):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(UsageError, match=message):
        write_metadata(tmp_path / directory, tmp_path / out)
    assert not (tmp_path / out).exists()
