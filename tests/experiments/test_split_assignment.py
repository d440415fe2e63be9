"""Splits belong to the run. These tests create run directories and load data, without training."""

import json
import shutil

import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_config, load_task
from acnn_jax.experiments.deconvolution.image_sources import open_image_splits
from acnn_jax.experiments.transfer.dataset import apply_split_history
from acnn_jax.experiments.transfer.readers import read_dataset
from PIL import Image

from acnn_jax import UsageError
from acnn_jax.data.assignment import SplitHistory, use_split_history
from acnn_jax.data.identities import compute_identity, find_near_duplicates, stack_identities
from acnn_jax.inference.datasets import load_evaluation_data
from acnn_jax.storage.run_config import add_defaults
from acnn_jax.storage.run_data import load_training_data, load_with_history
from acnn_jax.storage.run_directory import RunDirectory


def create_pixels(seed):
    return np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)


def write_table(path, indices, name="{}.bmp", **columns):
    """The side value `id` is the seed of a row's pixels. `columns` are functions of the seed."""
    columns = {"file_name": name.format, "id": str, "label": lambda i: "ab"[i % 2]} | columns
    rows = [",".join(str(get_cell(i)) for get_cell in columns.values()) for i in indices]
    path.write_text("\n".join([",".join(columns), *rows]))
    return path


@pytest.fixture
def directory(tmp_path):
    for index in range(60):
        for name in (f"{index}.bmp", f"copy{index}.png"):
            Image.fromarray(create_pixels(index)).save(tmp_path / name)
    return tmp_path


def get_ids(source):
    return set(source.side[source.row_indices, 0].astype(int).tolist())


def create_run(path, table, overrides=(), stores_assignment=True):
    overrides = {"data.source": str(table), "data.side": "id"} | dict(overrides)
    config, run = add_defaults(load_config("folder", overrides)), RunDirectory(path)
    if stores_assignment:
        data = load_training_data(load_task(config), config, run)
    else:
        data = load_with_history(load_task(config), str(table), SplitHistory(None))
    with run.lock_and_initialize(config, data, "cpu"):
        pass
    if not stores_assignment:
        manifest = run.read_manifest()
        del manifest["data"]["has_assignment"]
        run.manifest_file.write_text(json.dumps(manifest))
        run.assignment_file.unlink()
    return run, data


def load_test_ids(run, table=None):
    task = load_task(run.read_config()).specialize_to(run.read_dataset_info())
    return get_ids(load_evaluation_data(task, run, table and str(table)).test)


@pytest.mark.parametrize("stores_assignment", [True, False])
def test_edited_table_keeps_splits_and_unseen_rows_are_test_rows(directory, stores_assignment):
    table = write_table(directory / "a.csv", range(40))
    run, data = create_run(directory / "run", table, stores_assignment=stores_assignment)
    assert load_test_ids(run) == load_test_ids(run, table) == get_ids(data.test)
    edited = write_table(directory / "b.csv", range(44, 4, -1), "copy{}.png")
    assert load_test_ids(run, edited) == (get_ids(data.test) - set(range(5))) | set(range(40, 45))
    unseen = write_table(directory / "c.csv", range(40, 60))
    assert load_test_ids(run, unseen) == set(range(40, 60))
    relabeled = write_table(directory / "d.csv", range(40), split=lambda i: "test")
    assert load_test_ids(run, relabeled) == get_ids(data.test)


@pytest.mark.parametrize("stores_assignment", [True, False])
def test_samples_of_ancestors_are_never_test_samples(directory, stores_assignment):
    table = write_table(directory / "a.csv", range(40))
    parent, first = create_run(directory / "a", table, stores_assignment=stores_assignment)
    other = write_table(directory / "b.csv", range(20, 60))
    overrides = {"init_from": str(parent.path)}
    child, second = create_run(directory / "b", other, overrides)
    shutil.rmtree(parent.path)
    assert create_run(child.path, other, overrides)[1].fingerprint == second.fingerprint
    assert not get_ids(second.test) & (get_ids(first.train) | get_ids(first.validation))
    expected = get_ids(first.test) | get_ids(second.test)
    assert load_test_ids(child, write_table(directory / "c.csv", range(60))) == expected
    assert load_test_ids(child) == get_ids(second.test)


def test_run_without_assignment_refuses_other_data_once_its_data_changes(directory):
    table = write_table(directory / "a.csv", range(40))
    run, _ = create_run(directory / "run", table, stores_assignment=False)
    write_table(table, range(41))
    with pytest.raises(UsageError, match="stores no split assignment"):
        load_test_ids(run, table)
    with pytest.raises(UsageError, match="stores no split assignment"):
        create_run(directory / "child", table, {"init_from": str(run.path)})


def test_identical_pixels_share_a_split(directory):
    def get_name(row):
        return f"{row}.bmp" if row < 30 else f"copy{row - 30}.png"

    table = write_table(directory / "a.csv", range(60), file_name=get_name, id=lambda i: i % 30)
    _, data = create_run(directory / "run", table)
    assert [len(get_ids(split)) for split in (data.train, data.validation, data.test)] == [21, 3, 6]
    write_table(table, range(31), file_name=get_name, split=lambda i: ("train", "test")[i // 30])
    with pytest.raises(UsageError, match=r"row 2 \(train\) and .*row 32 \(test\) are the same"):
        create_run(directory / "overlap", table)


def test_hold_out_must_select_whole_groups(directory):
    table = write_table(directory / "a.csv", range(60), scene=lambda i: i // 5)
    _, data = create_run(
        directory / "a", table, {"data.group": "scene", "data.hold_out": "id=5..9"}
    )
    assert get_ids(data.test) == set(range(5, 10))
    with pytest.raises(UsageError, match=r"same group.*hold_out='id=5..7'"):
        create_run(directory / "b", table, {"data.group": "scene", "data.hold_out": "id=5..7"})


def test_video_frames_share_a_split_unless_group_decides(tmp_path):
    for index in range(60):
        pixels = create_pixels(index // 6)
        pixels[5:8, index % 6 * 2 :][:, :3] = 0  # An object moves through the scene.
        Image.fromarray(pixels).save(tmp_path / f"{index}.bmp")
    _, data = create_run(tmp_path / "a", write_table(tmp_path / "a.csv", range(60)))
    splits = data.train, data.validation, data.test
    assert [len({i // 6 for i in get_ids(split)}) for split in splits] == [7, 1, 2]
    table = write_table(tmp_path / "b.csv", range(6), clip=lambda i: i // 2)
    with pytest.raises(UsageError, match=r"6 of 6 images are near-duplicates.*config\.data\.group"):
        create_run(tmp_path / "b", table)
    assert len(create_run(tmp_path / "b", table, {"data.group": "clip"})[1].test) == 2


def test_mostly_flat_images_are_not_near_duplicates():
    images = np.repeat(np.arange(20, dtype=np.uint8), 16 * 16 * 3).reshape(20, 16, 16, 3)
    images[10:, 2:14, 7:9] = 255
    assert not find_near_duplicates(stack_identities(map(compute_identity, images))).size


def test_replaced_image_of_same_byte_length_is_noticed(directory):
    table = write_table(directory / "a.csv", range(40))
    run, _ = create_run(directory / "run", table)
    shutil.copyfile(directory / "50.bmp", directory / "3.bmp")
    with pytest.raises(UsageError, match="no longer the data"):
        load_test_ids(run)
    with pytest.raises(UsageError, match="the data differs"):
        create_run(run.path, table)


def test_missing_assignment_file_raises_usage_error(directory):
    run, _ = create_run(directory / "run", write_table(directory / "a.csv", range(40)))
    run.assignment_file.unlink()
    with pytest.raises(UsageError, match=r"splits\.safetensors is missing or damaged"):
        load_test_ids(run)


def test_deblurring_directory_keeps_splits(directory):
    def read_contents(split):
        return {read().tobytes() for read in split}

    original = open_image_splits(str(directory), 16)
    assert [len(read_contents(split)) for split in original.splits] == [48, 6, 6]
    Image.fromarray(create_pixels(99)).save(directory / "00.bmp")
    with use_split_history(SplitHistory(original.assignment, is_evaluation=True)):
        test = open_image_splits(str(directory), 16).splits[2]
    assert read_contents(test) == read_contents(original.splits[2]) | {create_pixels(99).tobytes()}


@pytest.mark.parametrize("protocol", ["folder", "caltech256"])
def test_transfer_keeps_splits(tmp_path, protocol):
    def write_image(index):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(create_pixels(index)).save(tmp_path / "ab"[index % 2] / f"{index}.png")

    for index in range(1, 21):
        write_image(index)
    original, assignment = apply_split_history(read_dataset(str(tmp_path), protocol, 0, 7))
    write_image(0)
    with use_split_history(SplitHistory(assignment, is_evaluation=True)):
        edited, _ = apply_split_history(read_dataset(str(tmp_path), protocol, 0, 7))
    assert set(edited.test.images) == {*original.test.images, tmp_path / "a/0.png"}


def test_damaged_metrics_rows_are_skipped(tmp_path):
    run = RunDirectory(tmp_path)
    with pytest.raises(UsageError, match=r"metrics\.jsonl is missing"):
        run.read_training_seconds()
    rows = [b'{"step": 1, "seconds": 2.5}', b"\xff\x00", b"[1]", b'{"step": 2}', b'{"step": 3, "se']
    run.metrics_file.write_bytes(b"\n".join(rows))
    assert run.read_metrics() == [{"step": 1, "seconds": 2.5}]
    assert run.read_training_seconds() == 2.5


def test_near_duplicates_are_one_group_of_test_samples(directory):
    for index in range(30):
        pixels = create_pixels(index)
        pixels[0, 0] ^= 1
        Image.fromarray(pixels).save(directory / f"{index + 30}.bmp")
    _, data = create_run(directory / "run", write_table(directory / "a.csv", range(60)))
    originals, groups = data.test.get_side_values()[:, 0] % 30, data.test.get_groups()
    np.testing.assert_array_equal(groups == groups[:, None], originals == originals[:, None])
    assert len(set(groups)) == len(groups) / 2
