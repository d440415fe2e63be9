"""Reads a photo's capture settings from its EXIF tags."""

import contextlib
import datetime
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags

from ..errors import UsageError
from .decoding import open_image

_Tag = ExifTags.Base
_SATURATED_ISO = 65535  # The maximum of the 16-bit tag. A higher value is in another tag.
_MAX_APEX = 32  # Cameras mark an unknown APEX value with a larger magnitude.


class CaptureSettings(NamedTuple):
    """The settings of one photo. Each is None if its tag is absent or invalid.

    Attributes:
      iso: the ISO sensitivity.
      exposure_time: in seconds.
      aperture: the f-number.
      focal_length: in millimeters.
      camera: the make and the model.
      hour: the hour of `timestamp`, with the minutes and seconds as its fraction.
      timestamp: the time of capture on the camera's clock, in ISO 8601 format.
    """

    iso: float | None
    exposure_time: float | None
    aperture: float | None
    focal_length: float | None
    camera: str | None
    hour: float | None
    timestamp: str | None


def read_capture_settings(path: Path) -> CaptureSettings:
    """Reads the settings of an image file. A damaged EXIF block gives missing values."""
    tags: dict[int, object] = {}
    with contextlib.suppress(UsageError), open_image(path) as file:
        exif = file.getexif()
        tags |= exif
        tags |= exif.get_ifd(ExifTags.IFD.Exif)

    iso = _get_positive(tags, _Tag.ISOSpeedRatings)
    if iso in (None, _SATURATED_ISO):
        iso = _get_positive(tags, _Tag.RecommendedExposureIndex, _Tag.ISOSpeed)
    exposure_time = _get_positive(tags, _Tag.ExposureTime)
    # The tag DateTime is not a substitute: it is the time of the last edit.
    time = _get_time(tags, _Tag.DateTimeOriginal) or _get_time(tags, _Tag.DateTimeDigitized)
    return CaptureSettings(
        iso=iso,
        exposure_time=exposure_time or _decode_apex(tags, _Tag.ShutterSpeedValue, base=0.5),
        aperture=_get_positive(tags, _Tag.FNumber)
        or _decode_apex(tags, _Tag.ApertureValue, base=math.sqrt(2)),
        focal_length=_get_positive(tags, _Tag.FocalLength),
        camera=_get_camera(tags),
        hour=time.hour + time.minute / 60 + time.second / 3600 if time else None,
        timestamp=time.isoformat() if time else None,
    )


def _get_number(tags: Mapping[int, object], tag: int) -> float:
    """Returns the first number of `tag`, or NaN."""
    value = tags.get(tag)
    try:
        return float(str(value[0] if isinstance(value, tuple) and value else value))
    except ValueError:
        return math.nan


def _get_positive(tags: Mapping[int, object], *candidates: int) -> float | None:
    """Returns the first positive value of `candidates`. Cameras write 0 or 0/0 for unknown."""
    numbers = (_get_number(tags, tag) for tag in candidates)
    return next((number for number in numbers if 0 < number < math.inf), None)


def _decode_apex(tags: Mapping[int, object], tag: int, base: float) -> float | None:
    """Decodes a logarithmic (APEX) value. Zero is missing, as manual lenses report it."""
    exponent = _get_number(tags, tag)
    return math.pow(base, exponent) if 0 < abs(exponent) < _MAX_APEX else None


def _get_text(tags: Mapping[int, object], tag: int) -> str:
    """Returns the printable text of `tag` before its first NUL, with single spaces."""
    value = tags.get(tag)
    if not isinstance(value, str | bytes):
        return ""
    # Pillow decodes text as Latin-1, and EXIF text is ASCII or UTF-8.
    content = value.encode("latin-1", "replace") if isinstance(value, str) else value
    text = content.partition(b"\0")[0].decode(errors="replace")
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _get_camera(tags: Mapping[int, object]) -> str | None:
    """Joins the make and the model, unless the model already starts with the brand."""
    make, model = _get_text(tags, _Tag.Make), _get_text(tags, _Tag.Model)
    has_brand = model.casefold().startswith(make.partition(" ")[0].casefold())
    return (model if has_brand else f"{make} {model}".strip()) or None


def _get_time(tags: Mapping[int, object], tag: int) -> datetime.datetime | None:
    fields = re.findall(r"\d+", _get_text(tags, tag))[:6]
    try:
        year, month, day, hour, minute, *second = map(int, fields)
        return datetime.datetime(year, month, day, hour, minute, sum(second))
    except ValueError, OverflowError:  # An unset clock writes zeros or blanks.
        return None
