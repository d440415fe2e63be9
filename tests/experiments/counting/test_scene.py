"""A run on one camera's frames refuses other scenes, unless the user describes the camera."""

import shutil

import numpy as np
import pytest
import skimage.data
from acnn_jax.experiments.commands.configs import load_config, load_task
from PIL import Image

from acnn_jax import UsageError, experiments


@pytest.fixture
def source(layouts, tmp_path):
    return shutil.copytree(layouts["mall"], tmp_path / "mall")


@pytest.fixture
def frame_path(layouts):
    return layouts["mall"] / "frames/seq_000024.jpg"  # In the test split.


@pytest.fixture
def photo_path(tmp_path):
    Image.fromarray(skimage.data.coffee()).resize((32, 24)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def create_predictor(variant, source, stores_signature=True):
    task = load_task(load_config(f"counting:{variant}", {"data.source": source, "data.scale": 1}))
    info = task.load_data(str(source)).info
    if not stores_signature:
        del info.facts["scene"]
    return task.specialize_to(info).predictor


def load_sample(predictor, path, side=None, **options):
    return predictor.create_loader(side or {}, None, **options)(path)


def test_bundled_model_refuses_photo_and_wall(photo_path, tmp_path):
    Image.new("RGB", (640, 480), "gray").save(tmp_path / "wall.png")
    for path in (photo_path, tmp_path / "wall.png"):
        with pytest.raises(
            UsageError, match=r"not show the scene of Mall.*perspective with --side"
        ):
            experiments.predict("crowd", [path], tmp_path / "out")


def test_scene_is_recognized_after_exposure_change_resizing_and_jpeg(source, frame_path, tmp_path):
    predictor, image = create_predictor("acnn_v3", source), Image.open(frame_path)
    for gain in (0.5, 1, 2):
        changed = image.point([min(round(value * gain), 255) for value in range(256)] * 3)
        changed.resize((128, 96)).save(tmp_path / "changed.jpg", quality=40)
        assert load_sample(predictor, tmp_path / "changed.jpg")["region"].sum() == 18 * 32


def test_side_values_state_camera(source, photo_path):
    predictor = create_predictor("acnn_v3", source)
    with pytest.raises(UsageError, match="does not show the scene"):
        load_sample(predictor, photo_path, region=np.ones((24, 32)))
    assert load_sample(predictor, photo_path, {"perspective": 0.5})["region"].sum() == 24 * 32
    assert load_sample(predictor, photo_path, {"camera": "training"})["region"].sum() == 18 * 32
    for side in ({"camera": "other"}, {"camera": "training", "perspective": 0.5}):
        with pytest.raises(UsageError, match="camera must be 'training'"):
            load_sample(predictor, photo_path, side)


@pytest.mark.parametrize("size", [(32, 24), (24, 24)])
def test_static_model_requires_region_for_another_scene(source, frame_path, photo_path, size):
    predictor = create_predictor("cnn", source)
    assert load_sample(predictor, frame_path)["region"].sum() == 18 * 32
    Image.open(photo_path).resize(size).save(photo_path)
    with pytest.raises(UsageError, match="another camera, pass its region of interest"):
        load_sample(predictor, photo_path)
    assert load_sample(predictor, photo_path, region=np.ones(size[::-1]))["region"].all()


def test_missing_signature_is_recomputed_from_data(source, frame_path, photo_path):
    predictor = create_predictor("acnn_v3", source, stores_signature=False)
    assert load_sample(predictor, frame_path)["region"].sum() == 18 * 32
    with pytest.raises(UsageError, match="does not show the scene"):
        load_sample(predictor, photo_path)


def test_missing_signature_and_data_require_stated_camera(source, frame_path):
    predictor = create_predictor("acnn_v3", source, stores_signature=False)
    shutil.rmtree(source)
    with pytest.raises(UsageError, match=r"no scene signature.*--side=camera=training"):
        load_sample(predictor, frame_path)
    assert load_sample(predictor, frame_path, {"camera": "training"})["region"].sum() == 18 * 32
