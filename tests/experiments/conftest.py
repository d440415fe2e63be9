import csv

import numpy as np
import pytest
from PIL import Image


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.fixture(scope="session")
def survey(tmp_path_factory):
    """The metadata.csv of synthetic images of mixed sizes, with targets for each `folder` task.

    `label` is an image's brightness before the camera "=b" inverted it, so classification needs
    the side value `camera`. The column `noise` is independent of everything else.
    """
    directory = tmp_path_factory.mktemp("data") / "survey"
    (directory / "clean").mkdir(parents=True)
    rng, rows, points = np.random.default_rng(0), [], []
    for index in range(160):
        name, (height, width) = f"{index}.png", rng.integers(24, 33, 2)
        level, camera = rng.choice([60, 190]) + rng.integers(-20, 20), rng.choice(["NA", "=b"])
        clean = (level + rng.integers(-9, 9, (height, width, 3))).astype(np.uint8)
        pixels = clean.copy() if camera == "NA" else 255 - clean
        for y, x in rng.integers(2, 22, (index % 4, 2)):
            pixels[y - 1 : y + 2, x - 1 : x + 2] = clean[y - 1 : y + 2, x - 1 : x + 2] = 255, 0, 0
            points.append([name, x + 0.5, y + 0.5])
        Image.fromarray(pixels).save(directory / name)
        Image.fromarray(clean).save(directory / "clean" / name)
        targets = ["bright" if level > 128 else "dark", 1e6 + level, f"clean\\{name}"]
        rows.append([name, camera, index % 24, rng.normal(), index // 16, *targets])
    header = ["file_name", "camera", "hour", "noise", "scene", "label", "level", "clean"]
    write_csv(directory / "metadata.csv", header, rows)
    write_csv(directory / "dots.csv", ["file_name", "x", "y"], points)
    return directory / "metadata.csv"


@pytest.fixture(scope="session")
def survey_overrides(survey):
    """Config overrides for a short run of a small network on `survey`."""
    data = {"data.source": survey, "data.side": "camera,hour:24", "data.size": 16}
    return data | {"steps": 80, "batch_size": 16, "model.width": 4, "optimizer.learning_rate": 0.01}
