import numpy as np
import pytest
import skimage.data
from PIL import Image


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A directory of twelve small images, with heights from 90 to 101."""
    directory = tmp_path_factory.mktemp("data") / "images"
    directory.mkdir()
    astronaut = skimage.data.astronaut()
    for index, (row, column) in enumerate(np.ndindex(3, 4)):
        crop = astronaut[100 * row :, 100 * column :][: 90 + index, :104]
        Image.fromarray(crop).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="session")
def small_overrides(image_directory):
    """Config overrides for `image_directory`."""
    return {
        "data.source": image_directory,
        "data.crop": 48,
        "data.test_crop": 48,
        "data.test.radius": (3, 5),
        "estimator.steps": 4,
    }
