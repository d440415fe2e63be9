"""Whole frames, strips and crops, with their targets."""

import numpy as np
import pytest
from acnn_jax.experiments.counting import data as data_module
from acnn_jax.experiments.counting.frames import Camera, CountingDataset, Frame
from scipy.stats import norm

from acnn_jax.data.shuffled import shuffle_side_values

PATCH_CENTER = 22  # In the receptive field of a two-stage network.


def read_samples(source, epoch_count=1):
    """Reads all of `source` `epoch_count` times, with a different seed each time."""
    batches = [
        source.batch(np.arange(len(source)), np.random.default_rng(seed))
        for seed in range(epoch_count)
    ]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def get_center_pixels(strips):
    """Returns the center pixel of each patch, as [strips, patches]."""
    return strips[:, PATCH_CENTER, PATCH_CENTER:-PATCH_CENTER:8, 0]


@pytest.fixture
def load_frame(load_data, monkeypatch):
    """Loads a dataset of one 24x60 frame, whose region of interest is x < 40."""

    def load(column_values, points, **data_overrides):
        pixels = np.full((24, 60, 3), np.c_[column_values], np.uint8)
        camera = Camera(np.indices((24, 60))[1] < 40, {})
        frames = [Frame("frame", lambda: pixels, np.array(points), camera)]
        dataset = CountingDataset("One frame", frames, [], frames)
        monkeypatch.setattr(data_module, "read_dataset", lambda source, config: dataset)
        return load_data("cnn", "", **data_overrides)

    return load


@pytest.mark.parametrize("layout", ["mall", "shanghaitech"])
@pytest.mark.parametrize("scale", [0.7, 1])
def test_whole_frame_density_sums_to_count_at_any_scale(load_data, layouts, layout, scale):
    batch = read_samples(load_data("cnn", layouts[layout], scale=scale).test)
    areas, counts = batch["areas"], batch["counts"]
    np.testing.assert_allclose((batch["density"] * areas[:, 0]).sum((1, 2)), counts[:, 0], 1e-5)
    np.testing.assert_allclose(areas[:, 1:].sum(1), areas[:, 0], atol=1e-4)
    np.testing.assert_array_equal(counts[:, 1:].sum(1), counts[:, 0])


def test_unrenormalized_density_sums_to_gaussian_mass_in_region(load_frame):
    # Near the top edge, inside the region, outside the region, and outside the image.
    x, y = np.array([[20, 1], [37.5, 12], [42, 12], [-1, 20]]).T
    batch = read_samples(load_frame(np.zeros(60), np.c_[x, y], sigma=3, renormalize=False).test)
    masses = (norm.cdf(40, x, 3) - norm.cdf(0, x, 3)) * (norm.cdf(24, y, 3) - norm.cdf(0, y, 3))
    assert (batch["density"] * batch["areas"][:, 0]).sum() == pytest.approx(masses.sum(), 1e-5)
    assert batch["counts"][0, 0] == 2


@pytest.mark.parametrize("variant", ["acnn_v3", "normalised"])
def test_strip_targets_align_with_patches(load_data, layouts, variant):
    source = load_data(variant, layouts["mall"], scale=2, sigma=1, strip=6).train
    batch = read_samples(source, epoch_count=30)
    is_dense = batch["density"] > 0.05
    assert is_dense.sum() > 5
    assert (get_center_pixels(batch["image"])[is_dense[:, 0]] > 0.6).all()
    assert (batch["people"][is_dense] > 0).all()


def test_mirrored_strip_targets_align_with_pixels(load_frame):
    # A pixel's value encodes its column, and the side value "row" encodes the strip's row.
    overrides = {"sigma": 4, "strip": 3, "jitter": 1e-6, "renormalize": False}
    batch = read_samples(load_frame(4 * np.arange(60), [[20.3, 5.2]], **overrides).train, 60)
    x, y = np.rint(get_center_pixels(batch["image"]) * 255 / 4) + 0.5, batch["side"] * 24
    assert set(np.diff(x).ravel()) == {-8, 8}
    x_mass = norm.cdf(x + 0.5, 20.3, 4) - norm.cdf(x - 0.5, 20.3, 4)
    y_mass = norm.cdf(y + 0.5, 5.2, 4) - norm.cdf(y - 0.5, 5.2, 4)
    np.testing.assert_allclose(batch["density"][:, 0], x_mass * y_mass, atol=1e-8)
    in_patch = (abs(x - 20.3) < 16.5) & (abs(y - 5.2) < 16.5)
    np.testing.assert_array_equal(batch["people"][:, 0], in_patch)
    coverage = ((x + 4).clip(0, 40) - (x - 4).clip(0, 40)) / 8
    np.testing.assert_allclose(batch["weight"][:, 0], coverage, atol=1e-6)


def test_jittered_strips_have_log_normal_exposure(load_frame):
    source = load_frame(np.full(60, 51), [[20, 5]], strip=3, jitter=0.2).train
    log_gains = np.log(get_center_pixels(read_samples(source, 400)["image"]) / 0.2)
    assert not np.ptp(log_gains, axis=1).any()
    assert log_gains.mean() == pytest.approx(0, abs=0.04)
    assert log_gains.std() == pytest.approx(0.2 * np.hypot(1, 1 / 3), rel=0.12)


def test_zoomed_strips_equal_rescaled_strips_with_scaled_perspective(load_data, layouts):
    zoomed = read_samples(load_data("acnn_v3", layouts["mall"], scale=1, zooms=(2.0,)).train)
    expected = read_samples(load_data("acnn_v3", layouts["mall"], scale=2).train)
    for name in ("image", "density", "weight", "people"):
        np.testing.assert_array_equal(zoomed[name], expected[name])
    np.testing.assert_allclose(zoomed["side"], 2 * expected["side"])


def test_band_training_excludes_side_values_of_other_band(load_data, layouts):
    sides = read_samples(load_data("acnn_v3_bands", layouts["mall"], scale=1).train, 40)["side"]
    rows = np.rint((sides - 0.3) / 0.7 * 23)
    assert set(rows.ravel()) == {*range(3, 9), *range(15, 21)}


def test_crop_targets_and_perspective_align_with_pixels(load_data, layouts):
    overrides = {"scale": 2, "crop": (80, 104), "zooms": (1.5,), "sigma": 1, "jitter": 0.01}
    batch = read_samples(load_data("best", layouts["mall"], **overrides).train)
    cell_counts = batch["density"] * batch["weight"] * 64
    np.testing.assert_allclose(cell_counts.sum((1, 2)), np.arange(9) % 4 + 1, 1e-4)
    cell_maxima = batch["image"].reshape(9, 10, 8, 13, 8, 3).max((2, 4, 5))
    assert (cell_maxima[cell_counts > 0.2] > 0.8).all()
    assert batch["side"].max() == pytest.approx(1.5)


def test_shuffled_side_map_is_uncorrelated_with_rows(load_data, layouts):
    data = load_data("acnn_v3", layouts["mall"], scale=1)
    original, shuffled = read_samples(data.test), read_samples(shuffle_side_values(data).test)
    assert shuffled["side"].shape == original["side"].shape == (15, 24, 1, 1)
    rows = np.tile(np.arange(24), 15)
    assert np.corrcoef(rows, original["side"].ravel())[0, 1] > 0.999
    assert abs(np.corrcoef(rows, shuffled["side"].ravel())[0, 1]) < 0.16  # 3 standard errors.
    assert np.isin(shuffled["side"], original["side"]).all()
    assert (shuffled["side"].std(1) > 0.5 * original["side"].std(1)).all()
    np.testing.assert_array_equal(shuffled["image"], original["image"])
