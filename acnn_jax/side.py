"""Encodes named side values as the standardized vectors that a manifold takes, and decodes them."""

import dataclasses
import itertools
import logging
import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import UsageError
from .side_parsing import TIMESTAMP_PERIODS, Transform
from .side_parsing import parse_float as parse_float

if TYPE_CHECKING:
    from jax import Array

type _FloatArray = NDArray[np.floating] | Array

MAX_CATEGORIES = 1000

_MAX_LISTED_CATEGORIES = 20
_SQRT_2 = math.sqrt(2)  # Scales sinusoids, and the one-hot code of two categories, to variance 1.
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SideFeature:
    """One named side value, and its statistics in the training data.

    Attributes:
      name: the name by which users pass the value.
      mean: the training mean of a numeric feature; on a log scale, the geometric mean.
      scale: its training standard deviation, or that of its logarithm, or 1 if it is constant.
      low: the minimum of the training range.
      high: the maximum of the training range.
      categories: the labels of a categorical feature. Arrays hold indices into this tuple.
      period: the period of a cyclic feature, or 0.
      transform: "log" to standardize the logarithm; "hour" or "day" to read a timestamp as its
        hour or its day of the year. Raw rows hold the value, the hour or the day.
    """

    name: str
    mean: float
    scale: float
    low: float
    high: float
    categories: tuple[str, ...] = ()
    period: float = 0.0
    transform: Transform = ""

    @classmethod
    def fit(
        cls, name: str, values: ArrayLike, period: float = 0.0, transform: Transform = ""
    ) -> SideFeature:
        """Computes the statistics of the training `values`, as in `SideEncoding.fit`."""
        array = np.asarray(values)
        if array.size == 0:
            raise UsageError(f"Side value {name!r} must have training values, got none.")
        if transform:
            if transform not in ("log", *TIMESTAMP_PERIODS) or period:
                raise UsageError(
                    f"The transform of {name!r} must be log, hour or day, without a period, got "
                    f"{transform!r} and the period {period:g}."
                )
            array = np.array([parse_float(name, x, transform) for x in array.ravel().tolist()])
            period = TIMESTAMP_PERIODS.get(transform, 0.0)
        if array.dtype.kind in "OUT" and any(isinstance(value, str) for value in array.flat):
            if period:
                raise UsageError(f"Side value {name!r} has a period, so it must not be strings.")
            if others := [value for value in array.flat if not isinstance(value, str)]:
                raise UsageError(f"Side value {name!r} mixes strings with {others[0]!r}.")
            categories = tuple(sorted(set(map(_normalize_label, array.flat))))
            if len(categories) > MAX_CATEGORIES:
                raise UsageError(
                    f"Side value {name!r} must have at most {MAX_CATEGORIES:,} categories, "
                    f"got {len(categories):,}."
                )
            high = len(categories) - 1.0
            return cls(name, mean=0.0, scale=1.0, low=0.0, high=high, categories=categories)
        array = array.astype(np.float64)
        if (non_finite := array[~np.isfinite(array)]).size:
            raise UsageError(
                f"Side value {name!r} must have finite training values, got {non_finite[0]}."
            )
        if period:
            return cls(
                name, mean=0.0, scale=1.0, low=0.0, high=period, period=period, transform=transform
            )
        low, high = float(array.min()), float(array.max())
        if transform == "log":
            logarithm = cls.fit(name, np.log(array))
            mean = min(max(math.exp(logarithm.mean), low), high)
            return cls(name, mean, logarithm.scale, low, high, transform=transform)
        scale = float(array.std()) if high > low else 1.0
        return cls(name, mean=float(array.mean()), scale=scale, low=low, high=high)

    @property
    def width(self) -> int:
        """The number of elements in the encoded feature."""
        return len(self.categories) or (2 if self.period else 1)

    def encode(self, values: _FloatArray) -> _FloatArray:
        """Encodes a NumPy or JAX array [..., 1] as [..., width]."""
        namespace = values.__array_namespace__()
        if self.categories:
            indicators = [values == index for index in range(self.width)]
            one_hot: _FloatArray = namespace.concat(indicators, axis=-1)
            return _SQRT_2 * (one_hot - 1 / self.width)
        if self.period:
            angle = values * (math.tau / self.period)
            phasor: _FloatArray = namespace.concat(
                [namespace.cos(angle), namespace.sin(angle)], axis=-1
            )
            return _SQRT_2 * phasor
        if self.transform == "log":
            logarithm: _FloatArray = namespace.log(values / self.mean)
            return logarithm / self.scale
        return (values - self.mean) / self.scale

    def decode(self, side: NDArray[np.float64]) -> NDArray[np.number]:
        """Decodes [..., width] to raw values [...]."""
        if self.categories:
            return np.asarray(side.argmax(-1))
        if self.period:
            cycles = np.arctan2(side[..., 1], side[..., 0]) / math.tau
            return np.asarray(np.where(cycles < -1e-6, cycles + 1, cycles.clip(0)) * self.period)
        if self.transform == "log":
            return np.asarray(np.exp(side[..., 0] * self.scale) * self.mean)
        return side[..., 0] * self.scale + self.mean

    def parse(self, value: float | str) -> float:
        """Converts user input to a number or a category index."""
        if not self.categories:
            parsed = parse_float(self.name, value, self.transform)
            return parsed % self.period if self.period else parsed
        label = _normalize_label(value)
        if label not in self.categories:
            listed = format_categories(self.categories)
            raise UsageError(f"Training had no {self.name} {label!r}, only {listed}.")
        return self.categories.index(label)

    def parse_raw(self, value: Any) -> float:
        """Converts an element of a raw row: a string as in `parse`, and a number unchanged."""
        if isinstance(value, str):
            return self.parse(value)
        is_label = isinstance(value, int | np.integer) and str(value) in self.categories
        if is_label and self.parse(str(value)) != value:
            raise UsageError(
                f"{self.name}={value} could be a category's label or its index. Pass the label as "
                f"the string '{value}'."
            )
        return float(value)

    def check_domain(self, values: NDArray[np.float64]) -> None:
        """Raises `UsageError` for an invalid category index, or a value without a logarithm."""
        if self.transform == "log" and (invalid := values[values <= 0]).size:
            raise UsageError(f"{self.name} must be positive on a log scale, got {invalid[0]:g}.")
        if self.categories and (invalid := values[~np.isin(values, range(self.width))]).size:
            raise UsageError(
                f"{self.name} must be a label, as a string, or an index below {self.width}, got "
                f"{invalid[0]:g}. Its labels are {format_categories(self.categories)}."
            )

    def format_value(self, value: float) -> float | str:
        """Inverts `parse`: returns the category label, or the number."""
        return self.categories[int(value)] if self.categories else float(value)


@dataclasses.dataclass(frozen=True)
class SideEncoding:
    """Standardizes side values by their training statistics. A run stores its encoding.

    >>> encoding = SideEncoding.fit({"radius": [3, 7, 11]})
    >>> encoding.encode(encoding.row({"radius": 7}))
    array([0.], dtype=float32)

    A raw row has one number per column: a value in its original units, or a category index.

    Attributes:
      columns: the side features, in the order of a raw row.
    """

    columns: tuple[SideFeature, ...]
    _warned_names: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    @classmethod
    def fit(
        cls,
        values: Mapping[str, ArrayLike],
        periods: Mapping[str, float] | None = None,
        transforms: Mapping[str, Transform] | None = None,
    ) -> SideEncoding:
        """Computes an encoding from training data.

        >>> values = {"camera": ["a", "b", "c"], "hour": [1, 23]}
        >>> SideEncoding.fit(values, periods={"hour": 24}).width
        5
        >>> encoding = SideEncoding.fit({"iso": [100, 1600]}, transforms={"iso": "log"})
        >>> encoding.encode([100, 1600]).round(3).tolist()
        [[-1.0], [1.0]]

        Args:
          values: the training values of each feature, by name. Strings without a transform are
            categorical, and are one-hot encoded.
          periods: the period of each cyclic feature, which is encoded as a cosine and a sine.
          transforms: by name, "log" for a positive feature whose logarithm is standardized, or
            "hour" or "day" for timestamps, which become a cyclic hour or day of the year.

        Returns:
          The encoding, with its columns in the order of `values`.
        """
        periods, transforms = periods or {}, transforms or {}
        return cls(
            tuple(
                SideFeature.fit(
                    name, values[name], periods.get(name, 0.0), transforms.get(name, "")
                )
                for name in values
            )
        )

    @classmethod
    def from_json(cls, columns: list[dict[str, Any]]) -> SideEncoding:
        """Deserializes an encoding.

        >>> encoding = SideEncoding.fit({"radius": [3, 7, 11]})
        >>> SideEncoding.from_json(encoding.to_json()) == encoding
        True

        Args:
          columns: the result of `to_json`.

        Returns:
          The encoding that was serialized.
        """
        features = (SideFeature(**fields) for fields in columns)
        return cls(
            tuple(
                dataclasses.replace(feature, categories=tuple(feature.categories))
                for feature in features
            )
        )

    def to_json(self) -> list[dict[str, Any]]:
        """Serializes the encoding.

        >>> SideEncoding.fit({"radius": [3, 7, 11]}).to_json()[0]["mean"]
        7.0

        Returns:
          The fields of each `SideFeature`, in a form that `json.dumps` accepts.
        """
        return [dataclasses.asdict(feature) for feature in self.columns]

    @property
    def names(self) -> list[str]:
        """The feature names, in column order."""
        return [feature.name for feature in self.columns]

    @property
    def width(self) -> int:
        """Z, the length of an encoded vector."""
        return sum(feature.width for feature in self.columns)

    def check_names(self, values: Mapping[str, object]) -> None:
        """Raises `UsageError` unless the keys of `values` are exactly the feature names."""
        if set(values) != set(self.names):
            raise UsageError(f"The model takes the side values {self.names}, got {list(values)}.")

    def row(self, values: Mapping[str, float | str]) -> NDArray[np.float64]:
        """Validates user input, and logs a warning for a value outside the training range.

        >>> encoding = SideEncoding.fit({"radius": [3, 11], "camera": ["a", "b"]})
        >>> encoding.row({"camera": "b", "radius": "7"})
        array([7., 1.])

        Args:
          values: a number or a category label for each feature, by name. A number may be text
            such as "1/1000" or "f/2.8", and an hour or a day may be a timestamp.

        Returns:
          The raw row [columns].

        Raises:
          UsageError: if a name is missing or unknown, or a value is invalid.
        """
        self.check_names(values)
        parsed = [feature.parse(values[feature.name]) for feature in self.columns]
        row = np.array(parsed, np.float64)
        self.warn_out_of_range(row[None])
        return row

    def row_to_dict(self, row: NDArray[np.float64]) -> dict[str, Any]:
        """Inverts `row`: returns the numbers and category labels by name."""
        pairs = zip(self.columns, row, strict=True)
        return {feature.name: feature.format_value(value) for feature, value in pairs}

    def warn_out_of_range(self, values: NDArray[np.floating]) -> None:
        """Logs, once per feature, the value in [N, columns] farthest outside the training range."""
        for feature, raw, clipped in zip(self.columns, values.T, self.clip(values).T, strict=True):
            if (raw != clipped).any() and feature.name not in self._warned_names:
                self._warned_names.add(feature.name)
                _logger.warning(
                    "%s=%g is outside the training range, %g to %g.",
                    feature.name,
                    raw[abs(raw - clipped).argmax()],
                    feature.low,
                    feature.high,
                )

    def encode(self, values: ArrayLike) -> NDArray[np.float32]:
        """Standardizes raw rows.

        >>> SideEncoding.fit({"radius": [3, 11]}).encode([3, 11]).tolist()
        [[-1.0], [1.0]]

        Args:
          values: raw rows [..., columns], in which a string is a category's label. With one
            column, N > 1 values [N] are N rows.

        Returns:
          The side vectors [..., width].
        """
        rows = np.asarray(values, None if hasattr(values, "dtype") else object)
        if len(self.columns) == 1 and rows.ndim < 2 and rows.shape != (1,):
            rows = rows[..., None]
        self._check_column_count(rows.shape)
        raw_rows = np.empty(rows.shape, np.float64)
        for index, feature in enumerate(self.columns):
            column = rows[..., index]
            if column.dtype.kind != "f":
                column = np.vectorize(feature.parse_raw, [np.float64])(column)
            feature.check_domain(column)
            raw_rows[..., index] = column
        return np.asarray(self.encode_array(raw_rows), np.float32)

    def encode_array(self, values: _FloatArray) -> _FloatArray:
        """Encodes numeric rows in the array library and dtype of `values`, so also under `jit`."""
        self._check_column_count(values.shape)
        parts = [
            feature.encode(values[..., index, None]) for index, feature in enumerate(self.columns)
        ]
        side: _FloatArray = values.__array_namespace__().concat([values[..., :0], *parts], axis=-1)
        return side

    def decode(self, side: ArrayLike) -> NDArray[np.float64]:
        """Inverts `encode`.

        >>> SideEncoding.fit({"radius": [3, 11]}).decode([[-1], [1]]).tolist()
        [[3.0], [11.0]]

        Args:
          side: side vectors [..., width].

        Returns:
          The raw rows [..., columns].
        """
        side = np.asarray(side, np.float64)
        offsets = list(itertools.accumulate(feature.width for feature in self.columns))
        pairs = zip(self.columns, np.split(side, offsets, -1), strict=False)
        values = [feature.decode(part)[..., None] for feature, part in pairs]
        return np.concatenate([side[..., :0], *values], -1)

    def clip(self, values: ArrayLike) -> NDArray[np.float64]:
        """Clips raw rows to the training range."""
        low, high = np.reshape([(feature.low, feature.high) for feature in self.columns], (-1, 2)).T
        return np.asarray(np.clip(np.asarray(values, np.float64), low, high))

    def _check_column_count(self, shape: tuple[int, ...]) -> None:
        if shape[-1:] != (len(self.columns),):
            raise UsageError(
                f"values must have one column for each of {self.names}, got shape {shape}."
            )


def format_categories(categories: Sequence[str]) -> str:
    """Lists the first `categories` for a message."""
    ellipsis = ["..."] if len(categories) > _MAX_LISTED_CATEGORIES else []
    return ", ".join([*categories[:_MAX_LISTED_CATEGORIES], *ellipsis])


def _normalize_label(value: object) -> str:
    return unicodedata.normalize("NFC", str(value).strip())
