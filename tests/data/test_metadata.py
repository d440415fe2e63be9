import numpy as np
import pytest

from acnn_jax import UsageError
from acnn_jax.data import metadata
from acnn_jax.data.metadata import read_metadata

CANONICAL_CSV = 'file_name,camera_name,tilt\nin/é.png,NA,-1.5\nb.png,"x, y",20\n'
DIALECTS = {
    "canonical": CANONICAL_CSV,
    "excel": "\ufefffile_name;camera_name;tilt\r\nin\\é.png;NA;-1,5\r\nb.png;x, y;20\r\n;;\r\n",
    "tabs": "file_name\tcamera_name\ttilt\nin/é.png\tNA\t-1,5\nb.png\tx, y\t2e1",
    "headers": CANONICAL_CSV.replace(
        "file_name,camera_name,tilt", ' File Name, "Camera name",TILT '
    ),
    "title": 'sep=,\n"My 5" survey, of file_name rows\n\n'
    + CANONICAL_CSV.replace("\nb", "\n\n,,\nb"),
    "classic mac": CANONICAL_CSV.replace("\n", "\r").replace("é", "e\u0301"),
    "spaces": 'tilt, file_name, camera_name\n\u22121.5, ./in/é.png , NA,\n+20, b.png, "x, y",\n',
}


@pytest.fixture
def parser(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("in/é.png", "b.png"):
        (tmp_path / name).touch()

    def write_and_parse(content):
        (tmp_path / "metadata.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        table = read_metadata(tmp_path)
        return (
            table.get_paths(),
            table.get_strings("camera_name").tolist(),
            table.get_numbers("tilt").tolist(),
        )

    return write_and_parse


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialect_parses_like_canonical_csv(parser, tmp_path, dialect):
    expected_paths = [tmp_path / "in/é.png", tmp_path / "b.png"]
    assert parser(DIALECTS[dialect]) == (expected_paths, ["NA", "x, y"], [-1.5, 20])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CANONICAL_CSV.encode("cp1252"), "not UTF-8.*CSV UTF-8"),
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8"),
        ("", "No row .* names the column file_name"),
        (
            "Title\n\n" + CANONICAL_CSV.replace("20", "twenty"),
            "row 5, column tilt: 'twenty' is not",
        ),
        (CANONICAL_CSV.replace("20", "inf"), "row 3, column tilt"),
        (CANONICAL_CSV.replace("20", '"1,5"'), "row 3, column tilt: '1,5' is not"),
        (CANONICAL_CSV.replace("20", "1,5"), "row 3 has more cells"),
        (CANONICAL_CSV.replace("NA", ""), "row 2, column camera_name: the cell is empty"),
        (CANONICAL_CSV.replace(",20", ""), "row 3, column tilt: the cell is empty"),
        (
            CANONICAL_CSV.replace("b.png", "c.png"),
            r"row 3, column file_name: there is no file .*c\.png",
        ),
        (
            CANONICAL_CSV.replace("tilt", "angle"),
            "no column 'tilt'. Its columns are file_name, camera",
        ),
        (CANONICAL_CSV.replace("tilt", "Camera Name"), "more than one column 'camera_name'"),
        (CANONICAL_CSV.replace('y"', "y"), "Cannot read"),
        (DIALECTS["excel"].replace("20", "1.200"), "row 3.*could be thousands"),
    ],
)
def test_invalid_or_ambiguous_table_raises_usage_error(parser, content, message):
    with pytest.raises(UsageError, match=message):
        parser(content)


def test_too_many_rows_raises_usage_error(parser, monkeypatch):
    monkeypatch.setattr(metadata, "MAX_ROWS", 2)
    with pytest.raises(UsageError, match="limit of 2 rows"):
        parser(CANONICAL_CSV)


def test_numbers_keep_float64_precision(tmp_path):
    values = np.random.default_rng(0).normal(size=50).tolist()
    (tmp_path / "t.csv").write_text("file_name,x\n" + "".join(f"a,{x!r}\n" for x in values))
    np.testing.assert_allclose(
        read_metadata(tmp_path / "t.csv").get_numbers("x"), values, rtol=1e-12
    )
