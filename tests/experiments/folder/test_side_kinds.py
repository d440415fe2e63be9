import re

import numpy as np
import pandas as pd
import pytest
import scipy.special
from acnn_jax.experiments.folder.side_columns import (
    find_rotation_column,
    fit_side_encoding,
    parse_side_columns,
    read_side_values,
)
from acnn_jax.experiments.reports.models import describe_model
from PIL import Image

from acnn_jax import UsageError, experiments
from acnn_jax.data.metadata import read_metadata


def read_column(directory, cells, spec):
    rows = "".join(f"a.png;{cell}\n" for cell in cells.split("|"))
    (directory / "metadata.csv").write_text(f"file_name;x\n{rows}")
    return read_side_values(read_metadata(directory), spec, None)["x"].tolist()


@pytest.mark.parametrize(
    ("cells", "spec", "expected"),
    [
        ("1/1000|0,5|2", "x", [0.001, 0.5, 2]),
        ("f/2,8|F/11", "x:log", [2.8, 11]),
        ("2024:06:01 10:30:00|18:15|7,5", "x:hour", [10.5, 18.25, 7.5]),
        ("2024-02-01|March 1, 2024|100", "x:day", [32, 61, 100]),
    ],
)
def test_cells_are_converted_to_numbers(tmp_path, cells, spec, expected):
    assert read_column(tmp_path, cells, spec) == expected


@pytest.mark.parametrize(
    ("cells", "spec", "message"),
    [
        ("1|0", "x:log", "positive"),
        ("1/60|1/1.000", "x", "could be thousands"),
        ("2024-02-01|01/02/2024", "x:day", "unambiguous date"),
        ("3|10:30", "x", "x:hour or x:day"),
    ],
)
def test_invalid_cell_is_reported_with_its_row(tmp_path, cells, spec, message):
    with pytest.raises(UsageError, match=f"row 3, column x: .*{message}"):
        read_column(tmp_path, cells, spec)


def test_rotation_is_cyclic_in_degrees():
    assert find_rotation_column("tilt:360,iso:log") is None
    assert find_rotation_column("tilt:360, Angle : Rotation") == "Angle"
    encoding = fit_side_encoding({"angle": np.array([10.0, 50.0])}, "angle:rotation")
    assert encoding.row({"angle": -90}).tolist() == [270]


@pytest.mark.parametrize(
    ("spec", "message"),
    [("a:rotation,b:rotation", "at most one rotation"), ("a:hour,a:day", "give a one kind")],
)
def test_conflicting_kinds_are_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_side_columns(spec)


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    directory, rng, rows = tmp_path_factory.mktemp("data") / "street", np.random.default_rng(0), []
    directory.mkdir()
    for index in range(60):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(directory / f"{index}.png")
        timestamp = f"2024-06-01 {index % 24:02}:30"
        rows.append([f"{index}.png", ["<bus>", "van"][index % 2], f"1/{index + 2}", timestamp])
    table = pd.DataFrame(rows, columns=["file_name", "label", "exposure", "time"])
    table.to_csv(directory / "metadata.csv", index=False)
    return directory / "metadata.csv"


def train_classifier(table_path, workdir, conditioning):
    data = {"data.source": table_path, "data.side": "exposure:log,time:hour", "data.size": 8}
    model = {"model.width": 2, "model.conditioning": conditioning}
    return experiments.train("folder:classify", workdir, data | model | {"steps": 2})


@pytest.mark.slow
def test_stored_run_reads_tables_and_flags_alike(table_path, tmp_path):
    model = train_classifier(table_path, tmp_path / "run", "film")
    row = pd.read_csv(experiments.predict(model.run.path, table_path, tmp_path / "a")).iloc[6]
    side, path = {"exposure": "1/8", "time": "2020:01:01 06:30:00"}, table_path.parent / "6.png"
    flag_row = pd.read_csv(experiments.predict(model.run.path, path, tmp_path / "b", side)).iloc[0]
    assert (row["exposure"], row["time"]) == (0.125, 6.5)
    assert flag_row.drop("probability").to_dict() == row.drop("probability").to_dict()
    image = np.asarray(Image.open(path), np.float32)[None] / 255
    logits = model(image, {"exposure": 0.125, "time": 6.5})
    expected = [scipy.special.softmax(logits).max()] * 2
    np.testing.assert_allclose([row["probability"], flag_row["probability"]], expected, rtol=1e-4)
    assert describe_model(model) == "run, FiLM"


@pytest.mark.slow
def test_static_model_predicts_and_reports_with_log_column(table_path, tmp_path):
    model = train_classifier(table_path, tmp_path / "cnn/seed0", "none")
    predictions = pd.read_csv(experiments.predict(model.run.path, table_path, tmp_path / "out"))
    html = experiments.report(model.run.path, tmp_path / "page.html").read_text("utf-8")
    assert "<h1>street: cnn/seed0, no side information</h1>" in html
    assert 'alt="accuracy by exposure"' in html
    assert len(re.findall(r"<td>exposure = [\d.]+ to [\d.]+</td>", html)) == 2
    pattern = r"<figcaption>exposure ([\d.]+).*?true label: (.*?)</p><p>predicted label: (.*?)<"
    captions = re.findall(pattern, html)
    assert len(captions) == 4
    for exposure, true_label, predicted_label in captions:
        index = round(1 / float(exposure)) - 2
        assert true_label == ["&lt;bus&gt;", "van"][index % 2]
        assert predicted_label.strip("&lgt;") == predictions["label"][index].strip("<>")
