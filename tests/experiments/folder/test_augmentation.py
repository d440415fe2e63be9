import jax
import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import load_task
from acnn_jax.experiments.folder.augmentation import augment_image
from acnn_jax.experiments.folder.rotation import pad_to_square, undo_rotation
from ml_collections import ConfigDict
from PIL import Image
from scipy import ndimage

from acnn_jax import SideEncoding, UsageError, experiments
from acnn_jax.data.sources import DatasetInfo

ENCODING = SideEncoding.fit({"camera": ["a", "b", "c"], "angle": [0, 90]}, {"angle": 360})


@pytest.fixture
def image():
    return np.random.default_rng(0).random((16, 16, 3), np.float32)


def create_task(conditioning):
    overrides = {"data.side": "camera,angle:rotation", "data.size": 16, "model.width": 2}
    config = experiments.load_config(
        "folder:classify", overrides | {"model.conditioning": (conditioning,)}
    )
    return load_task(config).specialize_to(DatasetInfo({"classes": ["x", "y"]}, ENCODING))


def test_half_of_images_are_shifted_within_range(image):
    rng, config = np.random.default_rng(0), ConfigDict({"shift": 0.125})
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], "edge")
    expected = {padded[y : y + 16, x : x + 16].tobytes() for y in range(5) for x in range(5)}
    actual = [augment_image(image, config, rng).tobytes() for _ in range(1000)]
    assert set(actual) == expected
    assert actual.count(image.tobytes()) / len(actual) == pytest.approx(0.52, abs=0.05)


def test_exposure_is_one_log_normal_gain(image):
    rng, config, image = np.random.default_rng(0), ConfigDict({"exposure": 0.15}), image / 4
    gains = np.log([augment_image(image, config, rng) / image for _ in range(1000)])
    assert gains.std((1, 2, 3)).max() < 1e-5
    np.testing.assert_allclose([gains.mean(), gains.std()], [0, 0.15], atol=0.015)


@pytest.mark.parametrize("variant", ["classify", "regress"])
def test_flip_is_applied_only_on_request(variant, image):
    config, rng = experiments.load_config(f"folder:{variant}").data, np.random.default_rng(0)
    config.update(shift=0.0, exposure=0.0)
    assert {augment_image(image, config, rng).tobytes() for _ in range(20)} == {image.tobytes()}
    config.flip = True
    expected = {image.tobytes(), image[:, ::-1].tobytes()}
    assert {augment_image(image, config, rng).tobytes() for _ in range(20)} == expected


def test_only_training_split_is_augmented(survey, survey_overrides):
    config = experiments.load_config("folder:classify", survey_overrides)
    data = load_task(config).load_data(str(survey))
    for split, is_augmented in ((data.train, True), (data.validation, False), (data.test, False)):
        first, second = (split.batch(np.arange(4), np.random.default_rng(seed)) for seed in (0, 1))
        assert np.array_equal(first["image"], second["image"]) != is_augmented
        np.testing.assert_array_equal(first["side"], second["side"])


def test_undo_rotation_inverts_pillow():
    rng = np.random.default_rng(0)
    upright = ndimage.gaussian_filter(rng.normal(size=(48, 48)), 4).astype(np.float32)
    angles = rng.uniform(0, 360, 6)
    rotated = np.stack([Image.fromarray(upright).rotate(a, Image.BICUBIC) for a in angles])
    phasors = ENCODING.columns[1].encode(angles[:, None])
    errors = jax.jit(undo_rotation)(rotated[..., None], phasors)[..., 0] - upright[None]
    assert abs(errors[:, 10:-10, 10:-10]).max() < 0.02 * np.ptp(upright)


def test_pad_to_square_centers_image(image):
    padded = pad_to_square(image[:10])
    assert padded.shape == image.shape
    np.testing.assert_array_equal(padded[3:13], image[:10])


@pytest.mark.parametrize("conditioning", ["adaptive", "none"])
def test_new_model_is_invariant_to_declared_rotation_unless_static(conditioning, image):
    model = create_task(conditioning).model
    images = np.stack([np.rot90(image, turns) for turns in range(4)])
    side = ENCODING.encode([["b", 90 * turns] for turns in range(4)])
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), images, side)
    assert np.allclose(logits, logits[:1], atol=1e-5) == (conditioning != "none")


def test_side_noise_is_added_only_in_training(image):
    model, side = create_task("channels").model, ENCODING.encode([["a", 0]])
    variables = jax.jit(model.init)(jax.random.key(0), image[None], side)
    for train in (False, True):
        apply = jax.jit(
            lambda key, train=train: model.apply(
                variables, image[None], side, train, rngs={"dropout": key}
            )
        )
        assert np.array_equal(apply(jax.random.key(0)), apply(jax.random.key(1))) != train


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.shift": 4}, "data.shift is a fraction .* got 4"),
        ({"data.exposure": -1}, "data.exposure must be 0 or more, got -1"),
        ({"model.side_noise": -1}, "model.side_noise must be 0 or more, got -1"),
        ({"data.flip": True, "data.side": "roll:rotation"}, "a flip negates the rotation roll"),
    ],
)
def test_invalid_augmentation_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_task(experiments.load_config("folder:classify", overrides))
