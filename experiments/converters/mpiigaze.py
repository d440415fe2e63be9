"""MPIIGaze (Zhang, Sugano, Fritz and Bulling, 2015): 36x60 eye images with the head's pose.

The source directory contains `Data/Normalized` and `Evaluation Subset`. The columns are `gaze_yaw`,
`gaze_pitch`, `head_yaw` and `head_pitch` in degrees, `person` and `split`. Right eyes are mirrored
and their yaws negated. Of every five people, two are for training, one for validation and two for
testing: a confidence interval over people needs several test people.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.io import loadmat
from scipy.spatial.transform import Rotation

from acnn_jax.errors import UsageError

from .image_dataset import Record, find_files

_SPLIT_CYCLE = ("train", "train", "test", "validation", "test")


def read_mpiigaze(source_directory: Path, eyes_per_person: int, seed: int) -> Iterator[Record]:
    """Yields up to `eyes_per_person` random eyes of each person in the evaluation subset."""
    if eyes_per_person < 1:
        raise UsageError(f"eyes_per_person must be positive, got {eyes_per_person}.")
    rng = np.random.default_rng(seed)
    list_files = find_files(source_directory, "Evaluation Subset/sample list for eye image/p*.txt")
    for list_file, split in zip(list_files, itertools.cycle(_SPLIT_CYCLE)):
        person = list_file.stem
        # Lines such as "day08/0069.jpg left". The list repeats eyes of people with few images.
        lines = sorted(set(list_file.read_text().strip().splitlines()))
        eyes = sorted(
            line.replace("/", " ").split() for line in rng.permutation(lines)[:eyes_per_person]
        )
        for day, day_eyes in itertools.groupby(eyes, key=lambda eye: eye[0]):
            (day_file,) = find_files(source_directory, f"Data/Normalized/{person}/{day}.mat")
            content = loadmat(day_file)
            frame_names = [cell.item() for cell in content["filenames"].ravel()]
            for _, frame_name, eye in day_eyes:
                arrays, index = content["data"][0, 0][eye][0, 0], frame_names.index(frame_name)
                pixels, is_mirrored = arrays["image"][index], eye == "right"
                angles = _compute_angles(arrays["gaze"][index], arrays["pose"][index], is_mirrored)
                yield Record(
                    f"{person}/{day}_{Path(frame_name).stem}_{eye}.png",
                    Image.fromarray(np.fliplr(pixels) if is_mirrored else pixels),
                    {**angles, "person": person, "split": split},
                )


def _compute_angles(
    gaze_vector: NDArray[np.float64], head_rotation_vector: NDArray[np.float64], is_mirrored: bool
) -> dict[str, float]:
    directions = {
        "gaze": -gaze_vector,
        "head": Rotation.from_rotvec(head_rotation_vector).as_matrix()[:, 2],
    }
    angles = {}
    for name, (x, y, z) in directions.items():
        angles[f"{name}_yaw"] = np.degrees(np.arctan2(-x if is_mirrored else x, z))
        angles[f"{name}_pitch"] = np.degrees(np.arcsin(y))
    return angles
