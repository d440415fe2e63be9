import pytest

from acnn_jax import UsageError
from acnn_jax.data.metadata import read_metadata
from acnn_jax.data.split_directories import infer_splits


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content, "utf-8")
    return directory


def read_numbers(directory, separator, cells):
    rows = "".join(f"a.png{separator}{cell}\n" for cell in cells)
    write_files(directory, {"metadata.csv": f"file_name{separator}x\n{rows}"})
    return read_metadata(directory).get_numbers("x").tolist()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/a Test\\b val/c", "train test validation"),
        ("train2017/a val2017/b", "train validation"),
        ("train/train/a test/train/b train/bus/c", "train test train"),
        ("/home/dev/train/a /home/dev/eval/b", "train test"),
        ("images/a ./test/b", "train test"),
        ("bus/a train/b", ""),
        ("beaker/a test_tube/b", ""),
        ("test/a test/b", ""),
        ("train.png test.png", ""),
    ],
)
def test_directory_names_determine_splits(names, expected):
    assert infer_splits(names.split()) == (expected.split() or None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file_name\ntrain/a.png\ntest/b.png", ["train", "test"]),
        ("file_name,Split\ntrain/a.png,test\ntest/b.png,train", ["test", "train"]),
    ],
)
def test_split_column_defaults_to_directories(tmp_path, text, expected):
    table = read_metadata(write_files(tmp_path, {"metadata.csv": text}))
    assert table.get_strings("split").tolist() == expected


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_split_tables_are_concatenated_and_errors_name_their_file(tmp_path, prefix):
    contents = {
        "test/metadata.csv": "Tilt;File Name;note\n1,5;a.png;x\n",
        "train/metadata.jsonl": '\n{"file_name": "a.png", "tilt": 1.600}\n',
        "test/a.png": "",
        "train/a.png": "",
    }
    write_files(tmp_path / prefix, contents)
    table = read_metadata(tmp_path)
    assert table.get_strings("split").tolist() == ["test", "train"]
    assert table.get_numbers("tilt").tolist() == [1.5, 1.6]
    assert table.get_paths() == [tmp_path / prefix / name / "a.png" for name in ("test", "train")]
    with pytest.raises(UsageError, match=r"train.metadata\.jsonl, row 2, column note: .* empty"):
        table.get_strings("note")


def test_json_lines_values_keep_their_text(tmp_path):
    values = ["1", "12345678901234567890", "true", '"a\u2028b"']
    text = "".join(f'{{"file_name": "a.png", "x": {x}, "box": [{{}}]}}\n' for x in values)
    table = read_metadata(write_files(tmp_path, {"metadata.jsonl": text}))
    assert table.get_strings("x").tolist() == [value.strip('"') for value in values]


@pytest.mark.parametrize("line", ["[1]", '{"file_name": ', '{"file_name": null}'])
def test_invalid_json_line_is_reported_with_its_row(tmp_path, line):
    with pytest.raises(UsageError, match=r"metadata\.jsonl, row 2"):
        read_metadata(write_files(tmp_path, {"metadata.jsonl": '{"file_name": "a"}\n' + line}))


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("cells", ["800 1,600", "800 1.600", "2.5 1,600", "1.000.000 1.600"])
def test_possible_thousands_separator_is_refused(tmp_path, separator, cells):
    with pytest.raises(UsageError, match=r"row 3, column x: '1.600' could be thousands"):
        read_numbers(tmp_path, separator, cells.split())


@pytest.mark.parametrize("cells", ["0,125 1,600", "0.125 1.600", "0,125 1,6000"])
def test_other_cells_identify_decimal_mark(tmp_path, cells):
    assert read_numbers(tmp_path, ";", cells.split()) == [0.125, 1.6]


@pytest.mark.parametrize(
    "text",
    [
        'file_name,note\na.png,ok\nb.png,"big\nc.png,5"\nd.png,ok\n',
        'note,file_name\nok,a.png\n"big,b.png\n5",c.png\n',
        'file_name,note\na.png,ok\nb.png,"big\nc.png,ok\n',
    ],
)
def test_stray_quote_is_reported_with_its_row(tmp_path, text):
    with pytest.raises(UsageError, match="row 3 opens a quotation mark"):
        read_metadata(write_files(tmp_path, {"metadata.csv": text}))


def test_multi_line_cell_is_read(tmp_path):
    text = 'file_name,note\na.png,"one, two\nthree, four."\nb.png,5" nail\n'
    table = read_metadata(write_files(tmp_path, {"metadata.csv": text}))
    assert table.get_strings("note").tolist() == ["one, two\nthree, four.", '5" nail']
