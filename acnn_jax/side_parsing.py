"""Converts the text of a side value to a number: decimals, fractions, f-numbers and timestamps."""

import datetime
import math
import re
from typing import Literal

import dateutil.parser

from .errors import UsageError

type Transform = Literal["", "log", "hour", "day"]
"""How a numeric side value is read: as it is, on a log scale, or as a timestamp's hour or day."""

TIMESTAMP_PERIODS = {"hour": 24.0, "day": 366.0}

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_FRACTION = re.compile(rf"([-+]?{_DECIMAL}|[fFƒ]) */ *({_DECIMAL})")
# Not 1/1984 or 10/2000, which can be exposure times.
_MONTH_AND_YEAR = re.compile(r"0\d/\d+|(?:[2-9]|1[0-2])/(?!2000)(?:19|20)\d\d")
_YEAR_FIRST_DATE = re.compile(r"^(\d{4})[-:/.](\d\d?)[-:/.](\d\d?)")
# They supply the fields that a timestamp omits, and differ in the month, the day and the hour.
_DEFAULT_TIMESTAMPS = datetime.datetime(2001, 1, 1, 0), datetime.datetime(2001, 3, 2, 1)
_TIMESTAMP_REQUIREMENTS = {
    "hour": "a time such as 14:30 or 2024-06-01 14:30, or an hour from 0 to 24",
    "day": "an unambiguous date such as 2024-06-01, or a day of the year up to 366",
}


def parse_float(name: str, value: float | str, transform: Transform = "") -> float:
    """Converts user input for the side value `name` to a finite float, in its original units.

    >>> parse_float("exposure", "1/1000"), parse_float("time", "2024-06-01 14:30", "hour")
    (0.001, 14.5)
    """
    number = _parse_number(value)
    if transform in TIMESTAMP_PERIODS:
        number = _parse_timestamp(str(value), transform) if math.isnan(number) else number
        # A larger number, such as a Unix time, would wrap around to a meaningless value.
        is_valid = 0 <= number <= TIMESTAMP_PERIODS[transform]
        requirement = _TIMESTAMP_REQUIREMENTS[transform]
    elif transform == "log":
        is_valid, requirement = 0 < number < math.inf, "a positive number, for its log scale"
    else:
        is_valid, requirement = math.isfinite(number), "a number such as 0.5"
    if not is_valid:
        raise UsageError(f"Side value {name} must be {requirement}, got {value!r}.")
    return number


def parse_fraction(text: str) -> float:
    """Returns the value of a fraction (1/1000) or an f-number (f/2.8), and otherwise NaN."""
    match = _FRACTION.fullmatch(text)
    if not match or _MONTH_AND_YEAR.fullmatch(text) or not (denominator := float(match[2])):
        return math.nan
    return denominator if match[1].isalpha() else float(match[1]) / denominator


def _parse_number(value: float | str) -> float:
    if not isinstance(value, str):
        return float(value)
    text = value.strip().replace("\N{MINUS SIGN}", "-")
    try:
        return float(text)
    except ValueError:
        return parse_fraction(text)


def _parse_timestamp(text: str, transform: Transform) -> float:
    """Returns the hour or the day of the year as written, without a time zone conversion.

    The result is NaN if it depends on an omitted field, or on the order of a date's fields.
    """
    text, is_year_first = _YEAR_FIRST_DATE.subn(r"\1-\2-\3", text.strip())
    early, late = _DEFAULT_TIMESTAMPS
    try:
        timestamps = [
            dateutil.parser.parse(text, default=early, ignoretz=True, dayfirst=not is_year_first),
            dateutil.parser.parse(text, default=late, ignoretz=True, yearfirst=True),
        ]
    except ValueError, ArithmeticError:
        return math.nan
    first, second = (
        time.hour + time.minute / 60 + time.second / 3600
        if transform == "hour"
        else float(time.timetuple().tm_yday)
        for time in timestamps
    )
    return first if first == second else math.nan
