"""The pinhole camera and the rendered scenes."""

import numpy as np
import pytest
from acnn_jax.experiments.counting import rendered
from acnn_jax.experiments.counting.pinhole import Pinhole
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image


def test_perspective_matches_hand_computed_geometry():
    # A 90-degree field of view over 200 rows has a focal length of 100 pixels.
    overhead = Pinhole((200, 300), angle=-90, height=4, fov=90)
    np.testing.assert_allclose(overhead.compute_perspective(np.array([0.0, 200])), 25)
    # At 30 degrees from 5 m up, the optical axis meets the ground 10 m away. The bottom row looks
    # 75 degrees down, to ground 5.176 m away, which is 3.660 m deep along that axis.
    tilted = Pinhole((200, 300), angle=-30, height=5, fov=90)
    actual = tilted.compute_perspective(np.array([100.0, 200]))
    np.testing.assert_allclose(actual, [10, 27.32], 1e-3)
    # The horizon is 100 tan(30) rows above the center.
    assert tilted.compute_perspective(np.array(100 - 57.8)) == 0
    position = tilted.backproject_to_ground(np.array(160.0), np.array(100.0))
    assert position == pytest.approx((1, 8.660), 1e-3)


@given(st.floats(-89, -25), st.floats(2, 20), st.floats(0, 512), st.floats(0, 384))
def test_projection_inverts_backprojection(angle, height, x, y):
    camera = Pinhole((384, 512), angle, height)
    position = camera.backproject_to_ground(np.array(x), np.array(y))
    pixel, scale = camera.project_points(np.array([*position, 0]))
    expected = [x, y, camera.compute_perspective(np.array(y))]
    assert [*pixel, scale] == pytest.approx(expected, abs=1e-6)


def render_silhouettes(angle, offsets):
    """Returns a mask with one channel for each person, at `offsets` meters beyond the center."""
    camera = Pinhole((200, 200), angle, 1 + 10 * np.sin(np.radians(-angle)))
    positions = np.array([[0, 10 * np.cos(np.radians(angle)) + offset] for offset in offsets])
    people = rendered.create_people(positions, np.random.default_rng(0))
    people.colors[:] = np.eye(3)[: len(positions), None] * 255
    image = Image.new("RGB", (200, 200))
    rendered.draw_capsules(image, camera, people)
    return np.asarray(image) > 0


def test_people_are_foreshortened_and_occluded():
    level, steep = (render_silhouettes(angle, [0]).any((1, 2)).sum() for angle in (-10, -65))
    assert 36 < level < 48  # About 1.7 m, at 24 pixels per meter.
    assert steep < 0.65 * level
    for near_index, offsets in ((0, (0, 0.7)), (1, (0.7, 0))):
        areas = render_silhouettes(-10, offsets).sum((0, 1))
        assert areas[1 - near_index] < 0.6 * areas[near_index]


def test_rendered_splits_have_disjoint_cameras_and_deterministic_frames():
    first, second = rendered.create_rendered_dataset(2), rendered.create_rendered_dataset(2)
    cameras = [
        {(frame.camera.side["angle"], frame.camera.side["height"]) for frame in split}
        for split in first.splits
    ]
    all_cameras = set.union(*cameras)
    assert [*map(len, cameras), len(all_cameras)] == [39, 4, 12, 55]
    assert all(-65 <= angle <= -10 and 2.2 <= height <= 16 for angle, height in all_cameras)
    assert "Rendered" in first.name
    np.testing.assert_array_equal(first.test[3].read_pixels(), second.test[3].read_pixels())
