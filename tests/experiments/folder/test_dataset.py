import shutil

import numpy as np
import pandas as pd
import pytest
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.folder.dataset import DatasetBuilder
from acnn_jax.experiments.folder.splits import TEST, TRAIN, VALIDATION

from acnn_jax import UsageError


def create_builder(source, seed=0, **data):
    overrides = {f"data.{key}": value for key, value in data.items()} | {"seed": seed}
    return DatasetBuilder(load_config("folder", overrides), None, str(source))


@pytest.fixture
def copy_survey(survey, tmp_path):
    """A function that copies `survey`, edits its table in place, and returns the new path."""

    def copy_and_edit(edit_table):
        directory = shutil.copytree(survey.parent, tmp_path / "copy", dirs_exist_ok=True)
        table = pd.read_csv(survey, dtype=str, keep_default_na=False)
        edit_table(table)
        table.to_csv(directory / "metadata.csv", index=False)
        return directory / "metadata.csv"

    return copy_and_edit


def test_splits_depend_on_seed_and_encoding_fits_training_rows(survey):
    first, repeated, other = (
        create_builder(survey, seed, side="noise, camera") for seed in (0, 0, 1)
    )
    assert np.bincount(first.splits).tolist() == [112, 16, 32]
    assert first.splits.tolist() == repeated.splits.tolist() != other.splits.tolist()
    noise = first.encoding.encode(first.side[first.is_training])[:, 0]
    np.testing.assert_allclose([noise.mean(), noise.std()], [0, 1], atol=1e-6)
    assert first.encoding.columns[1].categories == ("=b", "NA")


def test_group_and_hold_out_select_expected_rows(survey):
    builder = create_builder(survey, group="scene")
    assert (builder.splits.reshape(10, 16) == builder.splits[::16, None]).all()
    builder = create_builder(survey, side="hour", hold_out="hour=8..11")
    np.testing.assert_array_equal(
        builder.splits == TEST, (builder.side[:, 0] >= 8) & (builder.side[:, 0] <= 11)
    )


def test_split_column_is_preserved_and_missing_split_is_drawn(copy_survey):
    builder = create_builder(
        copy_survey(lambda table: table.insert(0, "Split", ["Test"] * 10 + ["train"] * 150))
    )
    assert (builder.splits[:10] == TEST).all()
    assert set(builder.splits[10:]) == {TRAIN, VALIDATION}


@pytest.mark.parametrize("seed", range(3))
def test_rare_categories_stay_in_training_and_duplicates_share_a_split(copy_survey, seed):
    def edit_table(table):
        table["camera"] = [f"rare{index}" for index in range(20)] + ["usual"] * 140
        table.loc[80:, "file_name"] = table["file_name"][:80].to_numpy()

    builder = create_builder(copy_survey(edit_table), seed, side="camera")
    assert builder.is_training[:20].all()
    np.testing.assert_array_equal(builder.splits[:80], builder.splits[80:])


def keep_table(table):
    pass


def create_cell_edit(column, value):
    def edit_table(table):
        table.loc[7, column] = value

    return edit_table


@pytest.mark.parametrize(
    ("variant", "edit_table", "data", "message"),
    [
        (
            "classify",
            create_cell_edit("hour", "l2"),
            {"side": "hour"},
            "row 9, column hour.*hour:category",
        ),
        ("classify", create_cell_edit("label", ""), {}, "row 9, column label: the cell is empty"),
        (
            "classify",
            create_cell_edit("file_name", "dots.csv"),
            {},
            "row 9, column file_name: Cannot read",
        ),
        ("classify", create_cell_edit("split", "train"), {}, "row 2, column split"),
        (
            "classify",
            create_cell_edit("camera", "c"),
            {"side": "camera", "hold_out": "scene=0..0"},
            "row 9, column camera: Training had no camera 'c'",
        ),
        ("classify", keep_table, {"side": "camera", "group": "camera"}, "0 test rows"),
        ("classify", keep_table, {"side": "Label"}, "must not include the target"),
        ("classify", keep_table, {"side": "hour:daily"}, "a period such as 360"),
        ("classify", keep_table, {"hold_out": "hour=30..40"}, "matches no row"),
        ("regress", keep_table, {"target": "label"}, "row 2, column label"),
        (
            "restore",
            create_cell_edit("clean", "clean/8.png"),
            {"target": "clean"},
            "row 9.*differs in size",
        ),
        (
            "count",
            create_cell_edit("file_name", "clean/7.png"),
            {},
            r"dots\.csv, row .*'7\.png' is not in",
        ),
    ],
)
def test_invalid_data_raises_usage_error_before_training(
    copy_survey, variant, edit_table, data, message
):
    config = load_config(f"folder:{variant}", {f"data.{key}": value for key, value in data.items()})
    with pytest.raises(UsageError, match=message):
        load_task(config).load_data(str(copy_survey(edit_table)))
