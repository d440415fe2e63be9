import logging

import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.common.density.model import MapNet
from acnn_jax.experiments.folder.points import read_points
from acnn_jax.experiments.folder.side_columns import read_side_values
from acnn_jax.experiments.studies.markdown import format_table
from PIL import Image

from acnn_jax import SideEncoding, UsageError
from acnn_jax.data.metadata import read_metadata


def read_column(directory, cells, spec="x"):
    rows = "".join(f"a.png,{cell}\n" for cell in cells.split("|"))
    (directory / "metadata.csv").write_text(f"file_name,x\n{rows}")
    return read_side_values(read_metadata(directory), spec, None)["x"].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        "NA|NA|NA|1.5",
        "n/a|n/a|n/a|1.5 m",
        "auto|auto|auto|100",
        "F1.8|F2.8|F11",
        "ISO 100|ISO 200",
        "$5|$10",
        "1/0|1/60",
        "1/2/2024|3/4/2024",
        "2024:06:01 10:30:00|2024:06:01 18:05:00",
        "June 1 2024|May 3 2024",
    ],
)
def test_quantities_do_not_become_categories(tmp_path, cells):
    with pytest.raises(UsageError, match=r"row 2, column x: .* not a plain number.*x:category"):
        read_column(tmp_path, cells)


@pytest.mark.parametrize(
    ("cells", "spec"), [("cam1|cam2", "x"), ("NA|EU", "x"), ("1|North|north", "x:category")]
)
def test_labels_are_categories(tmp_path, cells, spec):
    assert read_column(tmp_path, cells, spec) == cells.split("|")


def test_case_variants_are_refused(tmp_path):
    with pytest.raises(UsageError, match="row 4, column x: 'north' differs from 'North'"):
        read_column(tmp_path, "North|South|north")


@pytest.mark.parametrize(
    ("cells", "spec", "expected"),
    [
        ("b|a", "x", "categorical: a, b"),
        ("3|1", "x", "numeric, from 1 to 3"),
        ("3|1", "x:24", "cyclic, with period 24"),
    ],
)
def test_column_kind_is_logged(tmp_path, caplog, monkeypatch, cells, spec, expected):
    monkeypatch.setattr(logging.getLogger("acnn_jax"), "propagate", True)
    with caplog.at_level(logging.INFO, "acnn_jax"):
        read_column(tmp_path, cells, spec)
    assert f"Side column x is {expected}." in caplog.text


def test_terminal_escapes_are_printed_as_text():
    with pytest.raises(UsageError, match=r"only a\\x1b\[2J\."):
        SideEncoding.fit({"camera": ["a\x1b[2J"]}).row({"camera": "b"})
    assert format_table(["x"], [["\x1b[2J\n\x9b"]]).endswith(r"| \x1b[2J\n\x9b |")


def load_counting_data(directory, points):
    rng = np.random.default_rng(0)
    names = [f"{index}.bmp" for index in range(10)]
    for name in names:
        Image.fromarray(rng.integers(0, 256, (160, 240), np.uint8)).save(directory / name)
    (directory / "metadata.csv").write_text("\n".join(["file_name", *names]))
    rows = [f"{name},{point}" for name in names for point in points.split()]
    (directory / "dots.csv").write_text("\n".join(["file_name,x,y", *rows]))
    return load_task(load_config("folder:count")).load_data(str(directory))


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ("", r"dots\.csv has no point"),
        ("0.2,0.9 1,0.5", "Convert fractions"),
        ("20,90 100,50", "Convert percentages"),
        ("20,90 100,200", "row 3, column y: '200' is outside .* 240 pixels wide and 160 high"),
        ("-50,150", "row 2, column x: '-50' is outside"),
    ],
)
def test_points_that_are_not_pixels_are_refused(tmp_path, points, message):
    with pytest.raises(UsageError, match=message):
        load_counting_data(tmp_path, points)


def test_points_on_image_border_are_counted(tmp_path):
    data = load_counting_data(tmp_path, "240,160 -2,30 120,80")
    batch = data.test.batch(np.arange(1), np.random.default_rng(0))
    assert batch["density"].sum() * MapNet.stride**2 == pytest.approx(3, rel=1e-3)


def test_each_split_directory_has_its_own_points(tmp_path):
    for split, x in {"test": 5, "train": 7}.items():
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.png").touch()
        (tmp_path / split / "metadata.csv").write_text("file_name\na.png")
        (tmp_path / split / "dots.csv").write_text(f"file_name,x,y\na.png,{x},3")
    table = read_metadata(tmp_path)
    points = read_points(table, "dots.csv", table.get_paths(), np.full((2, 2), 10))
    assert np.array(points).tolist() == [[[5, 3]], [[7, 3]]]
