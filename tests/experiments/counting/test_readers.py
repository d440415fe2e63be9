import logging
import re
import shutil

import numpy as np
import pytest
import scipy.io
from acnn_jax.experiments.commands.configs import load_config
from acnn_jax.experiments.counting import readers
from acnn_jax.experiments.counting.frames import Camera, Frame

from acnn_jax import UsageError


def read_dataset(directory, **data_overrides):
    overrides = {f"data.{key}": value for key, value in data_overrides.items()}
    return readers.read_dataset(str(directory), load_config("counting", overrides).data)


def parse_ucsd_frame_numbers(frames):
    """Returns the frame numbers, from 1 to 2000, given by the file names."""
    matches = (re.search(r"(\d{3})_f(\d{3})\.png$", frame.name) for frame in frames)
    return [200 * int(match[1]) + int(match[2]) for match in matches]


def test_points_outside_image_are_excluded_and_logged(load_data, layouts, tmp_path, caplog):
    points = np.array([[0, 0], [31.99, 23.99], [32, 5], [5, 24], [-0.01, 5]])
    assert len(Frame("", None, points, Camera.from_shape((24, 32), {})).points_in_region) == 2
    directory = shutil.copytree(layouts["mall"], tmp_path / "mall")
    annotations = scipy.io.loadmat(directory / "mall_gt.mat")["frame"]
    annotations[0, 0] = {"loc": points + 0.5}
    scipy.io.savemat(directory / "mall_gt.mat", {"frame": annotations})
    logger = logging.getLogger("acnn_jax.experiments.counting.data")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        load_data("cnn", directory)
    logger.removeHandler(caplog.handler)
    assert "3 points are outside" in caplog.text


@pytest.mark.parametrize(
    ("layout", "split_sizes", "side_names"),
    [
        ("mall", [9, 1, 15], {"perspective"}),
        ("ucsd", [1, 1, 12], {"perspective"}),
        ("ucsd rereleased", [1, 1, 12], {"perspective"}),
        ("cityuhk", [4, 2, 2], {"angle", "height", "perspective"}),
        ("bev", [4, 2, 2], {"angle", "height", "perspective"}),
        ("shanghaitech", [10, 1, 3], set()),
    ],
)
def test_reader_aligns_points_with_pixels(layouts, layout, split_sizes, side_names):
    dataset = read_dataset(layouts[layout], ucsd_holdout="last")
    assert list(map(len, dataset.splits)) == split_sizes
    for frame in dataset.frames:
        columns, rows = frame.points_in_region.astype(int).T
        assert len(rows) == len(frame.points) > 0
        assert (frame.read_pixels()[[rows - 2, rows + 1], [columns - 2, columns + 1]] > 150).all()
        assert set(frame.camera.side) == side_names


@pytest.mark.parametrize(
    ("split", "holdout", "expected_train", "expected_validation", "train_count"),
    [
        ("max", "none", range(601, 1401, 5), [], 160),
        ("standard", "none", range(601, 1401), [], 800),
        ("max", "ends", range(761, 1321, 5), [*range(601, 761), *range(1321, 1401)][::3], 112),
        ("standard", "ends", range(761, 1321), [*range(601, 761), *range(1321, 1401)][::3], 560),
        ("max", "last", range(601, 1321, 5), range(1321, 1401, 5), 144),
    ],
)
def test_ucsd_holdout_selects_expected_frames(
    full_length_ucsd, split, holdout, expected_train, expected_validation, train_count
):
    dataset = read_dataset(full_length_ucsd, ucsd_split=split, ucsd_holdout=holdout)
    train, validation, test = map(parse_ucsd_frame_numbers, dataset.splits)
    assert (train, len(train)) == (list(expected_train), train_count)
    assert validation == list(expected_validation)
    assert test == [*range(1, 601), *range(1401, 2001)]


def test_cityuhk_and_bev_have_equal_side_values(layouts):
    original, bev = (read_dataset(layouts[name]).test[0].camera for name in ("cityuhk", "bev"))
    for name, values in original.side.items():
        np.testing.assert_allclose(bev.side[name], values)
    assert original.side["angle"] < 0


def test_invalid_data_raises_usage_error(load_data, layouts, tmp_path):
    with pytest.raises(UsageError, match="contains none of Mall"):
        read_dataset(tmp_path)
    with pytest.raises(UsageError, match=r"data\.side .* \['row'\], got 'perspective'"):
        load_data("acnn_v3", layouts["shanghaitech"])
    with pytest.raises(UsageError, match=r"dots_key .* of \['heads'\], got 'feet'"):
        read_dataset(layouts["cityuhk"], dots_key="feet")
    with pytest.raises(UsageError, match=r"ucsd_holdout .* got 'first'"):
        read_dataset(layouts["ucsd"], ucsd_holdout="first")
    directory = shutil.copytree(layouts["mall"], tmp_path / "mall")
    (directory / "frames/seq_000017.jpg").unlink()
    with pytest.raises(UsageError, match=r"missing 1 of its 25 frames.*seq_000017"):
        read_dataset(directory)
    (directory / "mall_gt.mat").write_bytes(b"")
    with pytest.raises(UsageError, match=r"Cannot read .*mall_gt"):
        read_dataset(directory)


@pytest.mark.slow
def test_ucsd_counts_match_official_ground_truth(real_data):
    frames = readers.read_ucsd_frames(real_data / "ucsd")
    files = sorted((real_data / "ucsd/vidf-cvpr").glob("*_count_roi_mainwalkway.mat"))
    expected = np.concatenate([sum(scipy.io.loadmat(f)["count"].ravel()).ravel() for f in files])
    assert [len(frame.points_in_region) for frame in frames] == expected.tolist()
    assert (len(frames), sum(expected.tolist())) == (2000, 49_496)
    camera = frames[0].camera
    edge_values = camera.side["perspective"][[0, *camera.compute_band_edges()[1:] - 1], 0]
    assert edge_values.round(1).tolist() == [6.7, 13.2, 17.7, 22.1]  # The paper's Figure 5.


@pytest.mark.slow
def test_mall_uses_standard_split(real_data):
    dataset = read_dataset(real_data / "mall_dataset")
    assert [len(dataset.train) + len(dataset.validation), len(dataset.test)] == [800, 1200]
    assert dataset.test[0].name.endswith("seq_000801.jpg")
    assert sum(len(frame.points) for frame in dataset.frames) == 62_315
