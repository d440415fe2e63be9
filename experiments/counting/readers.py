"""Reads the public counting datasets, each in its published layout."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # Its submodules load lazily, which keeps inference start-up fast.
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from acnn_jax.data.images import read_image, read_image_size
from acnn_jax.errors import UsageError

from ..common.density.maps import Floats
from .cityuhk import read_cityuhk
from .frames import Camera, CountingDataset, Frame, split_validation
from .rendered import create_rendered_dataset

_MALL_TRAINING_FRACTION = 800 / 2000
_UCSD_CLIP_COUNT = 10
_UCSD_TRAINING_STEPS = {"max": 5, "standard": 1}
_UCSD_VALIDATION_STEP = 3
_UCSD_PERSPECTIVE = 19.43  # Divided by `pmapy`, this gives the paper's values, 6.7 to 22.1.


def read_dataset(source: str, config: ConfigDict) -> CountingDataset:
    """Detects and reads the dataset in the directory `source`; if that is "", rendered scenes."""
    if not source:
        return create_rendered_dataset(config.rendered_frames)
    directory = Path(source).expanduser()
    if not directory.is_dir():
        raise UsageError(f"The data source must be a directory, got {source}.")
    try:
        if marker := _find_path(directory, "mall_gt.mat"):
            return read_mall(marker.parent)
        if _find_path(directory, "vidf1_33_000_frame_full.mat"):
            # The default is for run directories that were stored without this key.
            return read_ucsd(directory, config.ucsd_split, config.get("ucsd_holdout", "last"))
        if marker := _find_path(directory, "scene_*.h5"):
            return read_cityuhk(marker.parent, config.dots_key)
        if _find_path(directory, "GT_IMG_*.mat"):
            return read_shanghaitech(directory)
    except (KeyError, IndexError) as error:
        raise UsageError(f"{directory} does not match its dataset's layout: {error!r}.") from None
    raise UsageError(
        f"{directory} contains none of Mall (mall_gt.mat), UCSD (vidf1_33_000_frame_full.mat), "
        "CityUHK-X (scene_001.h5) or ShanghaiTech (GT_IMG_1.mat)."
    )


def read_mall(directory: Path) -> CountingDataset:
    """Reads Mall. The first 40% of its frames, the standard 800, are training and validation."""
    scene = _read_mat(directory / "perspective_roi.mat")
    # pMapN is a weight for areas, and is constant along each row.
    camera = Camera(scene["roi"]["mask"] > 0, {"perspective": scene["pMapN"][:, :1] ** -0.5})
    frames = [
        _create_frame(
            directory / "frames" / f"seq_{number:06d}.jpg", _convert_points(entry["loc"]), camera
        )
        for number, entry in enumerate(_read_mat(directory / "mall_gt.mat")["frame"], 1)
    ]
    test_start = round(len(frames) * _MALL_TRAINING_FRACTION)
    train, validation = split_validation(frames[:test_start])
    dataset = CountingDataset("Mall", train, validation, frames[test_start:], scale=0.5)
    _check_images_exist(dataset)
    return dataset


def read_ucsd(directory: Path, split: str, holdout: str) -> CountingDataset:
    """Reads UCSD. Training uses frames 601 to 1400: every fifth for "max", and all for "standard".

    `holdout` selects the validation frames from that range: "none", both "ends" or the "last"
    tenth.
    """
    if split not in _UCSD_TRAINING_STEPS:
        raise UsageError(f"config.data.ucsd_split must be max or standard, got {split!r}.")
    frames = read_ucsd_frames(directory)
    start, stop = len(frames) * 3 // 10, len(frames) * 7 // 10
    train, validation = _split_ucsd_holdout(
        frames[start:stop], _UCSD_TRAINING_STEPS[split], holdout
    )
    test = frames[:start] + frames[stop:]
    dataset = CountingDataset(f"UCSD, {split} split", train, validation, test)
    _check_images_exist(dataset)
    return dataset


def _split_ucsd_holdout(
    frames: list[Frame], step: int, holdout: str
) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """Returns the training and validation frames, given the 800 frames from 601 to 1400."""
    match holdout:
        case "none":
            return frames[::step], []
        case "last":
            return split_validation(frames[::step])
        case "ends":
            # The crowd grows over time. Frames 601 to 760 and 1321 to 1400 together have the mean
            # count of the whole range, and share few people with the frames between them.
            start, stop = len(frames) // 5, len(frames) * 9 // 10
            held_out = frames[:start] + frames[stop:]
            return frames[start:stop:step], held_out[::_UCSD_VALIDATION_STEP]
    raise UsageError(f"config.data.ucsd_holdout must be none, ends or last, got {holdout!r}.")


def read_ucsd_frames(directory: Path) -> list[Frame]:
    """Reads all the annotated frames, in either release's layout."""
    region = _read_mat(_require_path(directory, "vidf1_33_roi_mainwalkway.mat"))["roi"]["mask"] > 0
    weights = _read_mat(_require_path(directory, "vidf1_33_dmap3.mat"))["dmap"]["pmapy"]
    camera = Camera(region, {"perspective": _UCSD_PERSPECTIVE / weights[:, :1]})
    video_directory, frames = _require_path(directory, "vidf1_33_00?.y").parent, []
    for clip in (f"vidf1_33_{index:03d}" for index in range(_UCSD_CLIP_COUNT)):
        content = _read_mat(_require_path(directory, f"{clip}_frame_full.mat"))
        for number, entry in enumerate(content.get("fgt", content)["frame"], 1):
            path = video_directory / f"{clip}.y/{clip}_f{number:03d}.png"
            points = _convert_points(entry["loc"], column_count=3)
            frames.append(_create_frame(path, points, camera))
    return frames


def read_shanghaitech(directory: Path) -> CountingDataset:
    """Reads one part of ShanghaiTech, which has no side information and no region of interest."""
    parts = sorted(path.parent for path in directory.rglob("train_data"))
    if len(parts) != 1:
        raise UsageError(
            f"{directory} must contain one part of ShanghaiTech (a directory with train_data), "
            f"got {list(map(str, parts))}."
        )
    (part,) = parts
    train, validation = split_validation(_read_shanghaitech_split(part / "train_data"))
    test = _read_shanghaitech_split(part / "test_data")
    return CountingDataset(f"ShanghaiTech, {part.name}", train, validation, test)


def _read_shanghaitech_split(directory: Path) -> list[Frame]:
    frames, files = [], directory.glob("ground[-_]truth/GT_IMG_*.mat")
    for file in sorted(files, key=lambda path: (len(path.name), path.name)):
        image_path = directory / "images" / f"{file.stem.removeprefix('GT_')}.jpg"
        camera = Camera.from_shape(read_image_size(image_path), {})
        points = _convert_points(_read_mat(file)["image_info"]["location"])
        frames.append(_create_frame(image_path, points, camera))
    return frames


def _create_frame(path: Path, points: Floats, camera: Camera) -> Frame:
    return Frame(str(path), functools.partial(read_image, path, "RGB"), points, camera)


def _convert_points(locations: ArrayLike, column_count: int = 2) -> Floats:
    """Converts from MATLAB's coordinates, in which the first pixel's center is at 1."""
    return np.asarray(locations, np.float64).reshape(-1, column_count)[:, :2] - 0.5


def _check_images_exist(dataset: CountingDataset) -> None:
    frames = dataset.frames
    if missing := [frame.name for frame in frames if not Path(frame.name).is_file()]:
        raise UsageError(
            f"{dataset.name} is missing {len(missing):,} of its {len(frames):,} frames, "
            f"such as {missing[0]}."
        )


def _read_mat(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = scipy.io.loadmat(str(path), simplify_cells=True)
    except (OSError, ValueError, NotImplementedError, scipy.io.matlab.MatReadError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    return content


def _find_path(directory: Path, pattern: str) -> Path | None:
    return min(directory.rglob(pattern), default=None)


def _require_path(directory: Path, pattern: str) -> Path:
    if (path := _find_path(directory, pattern)) is None:
        raise UsageError(f"{directory} is missing {pattern}.")
    return path
