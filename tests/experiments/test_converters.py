import numpy as np
import pandas as pd
import pytest
from acnn_jax.experiments.converters.__main__ import main
from PIL import Image
from scipy.io import savemat


def convert(dataset, source_directory, output_directory, *flags):
    main([dataset, str(source_directory), str(output_directory), *flags])
    return pd.read_csv(output_directory / "metadata.csv", index_col="file_name")


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(256, size=(128, 128), dtype=np.uint8)


def test_mpiigaze_has_angles_mirrored_right_eyes_and_splits_by_person(tmp_path, pixels):
    yaw, pitch, eye = np.radians(20), np.radians(-10), pixels[:36, :60]
    gaze = [-np.cos(pitch) * np.sin(yaw), -np.sin(pitch), -np.cos(pitch) * np.cos(yaw)]
    lists = tmp_path / "Evaluation Subset/sample list for eye image"
    lists.mkdir(parents=True)
    for person in (f"p{index:02}" for index in range(5)):
        (directory := tmp_path / "Data/Normalized" / person).mkdir(parents=True)
        # Day 1 has one frame, and its head is rotated about the y axis. Day 2's, about the x axis.
        for day, poses in {"day01": [[0, 30, 0]], "day02": [[0, 0, 0], [15, 0, 0]]}.items():
            count = len(poses)
            arrays = {
                "image": np.stack([eye] * count),
                "gaze": [gaze] * count,
                "pose": np.radians(poses),
            }
            names = np.array([[f"000{index + 1}.jpg"] for index in range(count)], object)
            content = {"filenames": names, "data": {"left": arrays, "right": arrays}}
            savemat(directory / f"{day}.mat", content)
        lines = ["day01/0001.jpg left", "day01/0001.jpg right", *["day02/0002.jpg left"] * 2]
        (lists / f"{person}.txt").write_text("\r\n".join(lines) + "\r\n")

    table = convert("mpiigaze", tmp_path, tmp_path / "all")
    angles = table[table.person == "p00"][["gaze_yaw", "gaze_pitch", "head_yaw", "head_pitch"]]
    np.testing.assert_allclose(angles, [[20, -10, 30, 0], [-20, -10, -30, 0], [20, -10, 0, -15]])
    assert table.split.tolist() == ["train"] * 6 + ["test"] * 3 + ["validation"] * 3 + ["test"] * 3
    for name, expected in {"left": eye, "right": eye[:, ::-1]}.items():
        with Image.open(tmp_path / f"all/p00/day01_0001_{name}.png") as image:
            np.testing.assert_array_equal(image, expected)
    first, repeated, other = (
        convert("mpiigaze", tmp_path, tmp_path / name, "--eyes-per-person=2", f"--seed={seed}")
        for name, seed in (("first", 0), ("repeated", 0), ("other", 1))
    )
    assert first.person.value_counts().tolist() == [2] * 5
    assert first.equals(repeated)
    assert not first.equals(other)


def test_sample_is_cropped_and_split_by_elevation(tmp_path, pixels):
    for vehicle in ("2s1", "t72"):
        for index, elevation in enumerate([15] * 4 + [16] * 4 + [17] * 2):
            name = f"{vehicle}_real_A_elevDeg_0{elevation}_azCenter_01{index}_05_serial_b01.png"
            write_image(tmp_path / "png_images/qpm/real" / vehicle / name, pixels)
    table = convert("sample", tmp_path, tmp_path / "out")
    assert table.azimuth.tolist() == pytest.approx([10.05 + index for index in range(10)] * 2)
    assert (table.split == "test").equals(table.elevation == 17)
    assert table[table.split == "validation"].vehicle.tolist() == ["2s1", "t72"]
    with Image.open(tmp_path / "out" / table.index[0]) as image:
        np.testing.assert_array_equal(image, pixels[32:96, 32:96])


def test_yale_is_split_by_light(tmp_path, pixels):
    for person in ("yaleB01", "yaleB02"):
        for suffix in [*(f"A{azimuth:+04}E-20" for azimuth in range(-40, 40, 10)), "_Ambient"]:
            write_image(tmp_path / person / f"{person}_P00{suffix}.pgm", pixels)
        (tmp_path / person / f"{person}_P00A+050E-40.pgm.bad").touch()
    table = convert("yale", tmp_path, tmp_path / "out")
    assert table.split.value_counts().to_dict() == {"train": 10, "test": 4, "validation": 2}
    assert table.groupby("azimuth").split.nunique().to_dict() == dict.fromkeys(
        range(-40, 40, 10), 1
    )
    assert set(table.elevation) == {-20}
    assert table.person.value_counts().to_dict() == {"yaleB01": 8, "yaleB02": 8}


@pytest.mark.parametrize("dataset", ["mpiigaze", "sample", "yale"])
def test_wrong_directories_are_usage_errors(tmp_path, capsys, dataset):
    (tmp_path / "metadata.csv").write_text("kept")
    for output_directory, message in ((tmp_path / "out", "has no file"), (tmp_path, "already has")):
        with pytest.raises(SystemExit, match="2"):
            convert(dataset, tmp_path, output_directory)
        assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_office_caltech_is_rotated_by_its_angle_only_on_request(tmp_path, pixels):
    for index, name in enumerate(["Caltech/mug", "Caltech/laptop_computer", "amazon/bike"]):
        write_image(tmp_path / name / "1.jpg", pixels[index:])
    upright = convert("office-caltech", tmp_path, tmp_path / "upright")
    rotated = convert("office-caltech", tmp_path, tmp_path / "rotated", "--rotate")
    assert upright.equals(rotated)
    assert dict(upright.label) == {"Caltech/mug/1.png": "mug", "amazon/bike/1.png": "bike"}
    for name, angle in upright.angle.items():
        expected = Image.open(tmp_path / "upright" / name).rotate(angle, Image.BICUBIC)
        actual = Image.open(tmp_path / "rotated" / name)
        assert abs(np.asarray(actual, int) - expected).mean() < 0.1
