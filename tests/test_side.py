import json

import numpy as np
import pytest

from acnn_jax import SideEncoding, UsageError

ENCODING = SideEncoding.fit({"angle": [-60, -30, -10], "height": [0.1, 0.1, 0.1]})


def test_encoding_standardizes_and_round_trips_through_json():
    values = np.array([[-60, 0.1], [-30, 0.1], [-10, 0.1]])
    side = ENCODING.encode(values)
    np.testing.assert_allclose([side.mean(0), side.std(0)], [[0, 0], [1, 0]], atol=1e-6)
    restored = SideEncoding.from_json(json.loads(json.dumps(ENCODING.to_json())))
    np.testing.assert_allclose(restored.decode(side), values, rtol=1e-6)


def test_row_follows_column_order_and_warns_out_of_range(caplog):
    assert ENCODING.row({"height": "0.1", "angle": -10}).tolist() == [-10, 0.1]
    assert not caplog.text
    ENCODING.row({"height": 0.1, "angle": 5})
    assert "angle=5 is outside the training range, -60 to -10" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"angle": -20}, "height"),
        ({"angle": -20, "height": 0.1, "tilt": 1}, "tilt"),
        ({"angle": "steep", "height": 0.1}, "angle must be a number"),
        ({"angle": "nan", "height": 0.1}, "angle must be a number"),
    ],
)
def test_invalid_row_values_raise_usage_error(values, message):
    with pytest.raises(UsageError, match=message):
        ENCODING.row(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "'angle' must have training values, got none"),
        ([1, np.inf], "'angle' must have finite training values, got inf"),
        (np.arange(1001).astype(str), "'angle' must have at most 1,000 categories, got 1,001"),
    ],
)
def test_invalid_training_values_raise_usage_error(values, message):
    with pytest.raises(UsageError, match=message):
        SideEncoding.fit({"angle": values})


def test_categorical_and_cyclic_features_round_trip_and_wrap_around():
    fitted = SideEncoding.fit({"camera": ["NA", "b", "é"], "hour": [1, 9, 23]}, {"hour": 24})
    encoding = SideEncoding.from_json(json.loads(json.dumps(fitted.to_json())))
    assert encoding == fitted
    inputs = [("e\u0301", 23), ("NA", 24), ("b", -12)]
    rows = np.array([encoding.row({"camera": camera, "hour": hour}) for camera, hour in inputs])
    side = encoding.encode(rows)
    np.testing.assert_allclose(encoding.decode(side), [[2, 23], [0, 0], [1, 12]], atol=1e-5)
    assert encoding.row_to_dict(rows[0]) == {"camera": "é", "hour": 23}
    assert np.linalg.norm(side[0, 3:] - side[1, 3:]) < np.linalg.norm(side[1, 3:] - side[2, 3:]) / 7
    with pytest.raises(UsageError, match="no camera 'c', only NA, b, é"):
        encoding.row({"camera": "c", "hour": 0})
