import datetime
import json

import jax
import numpy as np
import pytest

from acnn_jax import SideEncoding, UsageError
from acnn_jax.data.side_files import read_side_map
from acnn_jax.plots.sweeps import sample_training_range
from acnn_jax.side_parsing import parse_float


@pytest.mark.parametrize(
    ("text", "transform", "expected"),
    [
        ("1/1000", "", 0.001),
        (" \N{MINUS SIGN}2 / 8 ", "", -0.25),
        ("10/2000", "", 0.005),
        ("f/2.8", "log", 2.8),
        ("ƒ/11", "", 11),
        ("14:30", "hour", 14.5),
        ("14.25", "hour", 14.25),
        ("2024:06:01 18:45:00", "hour", 18.75),
        ("2024-06-01T23:00:00-07:00", "hour", 23),
        ("6/1/2024 12:30 AM", "hour", 0.5),
        ("2023-02-01", "day", 32),
        ("2024/3/1 10:00", "day", 61),
        ("13.02.2024", "day", 44),
        ("February 3, 2024", "day", 34),
    ],
)
def test_text_is_converted_to_number(text, transform, expected):
    assert parse_float("x", text, transform) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "transform"),
    [
        *((text, "") for text in ["06/2024", "11/2023", "1/0", "1/2/3", "f/", "14:30", "inf"]),
        *((text, "log") for text in ["0", "-1/3", "nan"]),
        *((text, "hour") for text in ["2024-06-01", "25:00", "1717236000", "", "noon?"]),
        *((text, "day") for text in ["01/02/2024", "13/06/24", "14:30", "June 2024", "20240601"]),
    ],
)
def test_invalid_or_ambiguous_text_is_refused(text, transform):
    with pytest.raises(UsageError, match="Side value x must be"):
        parse_float("x", text, transform)


def test_day_of_year_matches_calendar_in_leap_year():
    for offset in range(366):
        date = datetime.date(2024, 1, 1) + datetime.timedelta(offset)
        assert parse_float("x", f"{date:%Y:%m:%d} 08:00:00", "day") == offset + 1


def test_log_scale_standardizes_logarithm_and_round_trips():
    values = 2.0 ** np.random.default_rng(0).integers(-12, 3, (50, 1))
    fitted = SideEncoding.fit({"exposure": values}, transforms={"exposure": "log"})
    encoding = SideEncoding.from_json(json.loads(json.dumps(fitted.to_json())))
    expected = (np.log2(values) - np.log2(values).mean()) / np.log2(values).std()
    np.testing.assert_allclose(encoding.encode(values), expected, atol=1e-6)
    traced = jax.jit(encoding.encode_array)(values.astype(np.float32))
    np.testing.assert_allclose(traced, expected, atol=1e-5)
    np.testing.assert_allclose(encoding.decode(expected), values)
    steps = np.diff(np.log(sample_training_range(encoding.columns[0], 5)))
    np.testing.assert_allclose(steps, np.log(values.max() / values.min()) / 4)
    with pytest.raises(UsageError, match="exposure must be positive on a log scale, got 0"):
        encoding.encode([0.0, 1.0])


def test_timestamps_are_cyclic_in_rows_arrays_and_maps():
    encoding = SideEncoding.fit({"time": ["08:00", "20:00"]}, transforms={"time": "hour"})
    expected = SideEncoding.fit({"time": [0]}, {"time": 24}).encode([[6.5]])
    side = {"time": "2024-06-01 06:30"}
    np.testing.assert_array_equal(encoding.encode([encoding.row(side)]), expected)
    np.testing.assert_array_equal(encoding.encode([["6:30"]]), expected)
    assert read_side_map(side, encoding).tolist() == [[[6.5]]]


@pytest.mark.parametrize(("transform", "period"), [("sqrt", 0), ("log", 360)])
def test_invalid_transform_is_refused(transform, period):
    with pytest.raises(UsageError, match="transform of 'x' must be"):
        SideEncoding.fit({"x": [1]}, {"x": period}, {"x": transform})
