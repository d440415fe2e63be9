"""Writes predictions: a table, and for each input any image and array that the predictor makes."""

import collections
import io
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError
from ..files import lock_output_directory, write_atomically
from ..predictor import Predictor
from ..terminal import escape_control_characters
from .model import Prediction
from .png import encode_output, read_image_info
from .table import PredictionTable, format_cell, format_path, hash_path

_SOFTWARE_TAG = "acnn-jax"
_MAX_NAME_BYTES = 255
_log = logging.getLogger(__name__)


def write_predictions(
    predictor: Predictor[Any],
    predictions: Iterator[Prediction],
    files: Mapping[str, Path],
    output_directory: Path,
) -> Path:
    """Consumes the predictions for `files`, and returns the path of the table.

    Only earlier outputs of the same files are replaced. Concurrent calls run one at a time.
    """
    image_names = assign_image_names(list(files)) if predictor.output_suffixes else {}
    image_paths = {name: output_directory / image_name for name, image_name in image_names.items()}
    writes_arrays = ".npy" in predictor.output_suffixes

    def write_outputs(prediction: Prediction) -> dict[str, object]:
        name, output, side = prediction
        columns, image, array = predictor.format_output(output)
        row = {"file_name": format_path(name), **columns}
        if image is not None:
            row["picture"], image_path = format_path(image_names[name]), image_paths[name]
            _write_image(image, files[name], image_path)
            if array is not None:
                row["array"] = format_path(image_names[name].removesuffix(".png") + ".npy")
                _write_array(array, image_path.with_suffix(".npy"))
            side_text = "".join(f", {key}={format_cell(value, 3)}" for key, value in side.items())
            _log.info("%s", escape_control_characters(f"{name} -> {image_path}{side_text}"))
        return row | {f"side_{key}" if key in row else key: value for key, value in side.items()}

    # Invalid arguments raise here, before the directory or its lock file is created.
    _check_overwrites(image_paths, files, writes_arrays)
    first_prediction = next(predictions)
    with lock_output_directory(output_directory):
        table = PredictionTable(output_directory, files)
        _check_overwrites(image_paths, files, writes_arrays)
        try:
            for prediction in itertools.chain([first_prediction], predictions):
                table.append_row(write_outputs(prediction))
        finally:
            table.write_files()
    return table.path


def assign_image_names(names: Sequence[str]) -> dict[str, str]:
    """Maps each input's name to a distinct relative path, with the suffix `.png`.

    Beside `a.png`, `a.jpg` becomes `a.jpg.png`. Names that differ only in letter case count as
    equal, as they do on some file systems.
    """
    paths = [
        PurePath(*(part for part in path.parts if part not in (path.anchor, "..")))
        for path in (PurePath(name.replace("\\", "/")) for name in names)
    ]
    stem_counts = collections.Counter(str(path.with_suffix("")).casefold() for path in paths)
    image_names: dict[str, str] = {}
    used_names = set()
    for name, path in zip(names, paths, strict=True):
        is_unique = stem_counts[str(path.with_suffix("")).casefold()] == 1
        drop_suffix = is_unique or path.suffix.lower() == ".png"
        stem = path.with_suffix("") if drop_suffix else path
        endings = itertools.chain([".png"], (f"-{number}.png" for number in itertools.count(2)))
        candidates = (_append_within_limit(stem, ending) for ending in endings)
        image_names[name] = next(c for c in candidates if c.casefold() not in used_names)
        used_names.add(image_names[name].casefold())
    return image_names


def _append_within_limit(stem: PurePath, ending: str) -> str:
    name = stem.name
    while len(os.fsencode(name + ending)) > _MAX_NAME_BYTES:
        name = name[:-1]
    return stem.with_name(name + ending).as_posix()


def _check_overwrites(
    image_paths: Mapping[str, Path], files: Mapping[str, Path], writes_arrays: bool
) -> None:
    inputs = {path.resolve() for path in files.values()}
    for name, path in image_paths.items():
        if not path.exists():
            # An array is a previous output only if its tagged image is beside it.
            if writes_arrays and path.with_suffix(".npy").exists():
                raise _create_overwrite_error(path.with_suffix(".npy"))
        elif path.resolve() in inputs:
            raise UsageError(f"{path} is an input, so is not replaced. Choose another --out.")
        elif (info := read_image_info(path)).get("Software") != _SOFTWARE_TAG:
            raise _create_overwrite_error(path)
        elif info.get("Source") != hash_path(files[name]):
            raise UsageError(
                f"{path} is from another input than {files[name]}, so is not replaced. "
                "Choose another --out."
            )


def _create_overwrite_error(path: Path) -> UsageError:
    return UsageError(f"{path} is not from acnn, so is not replaced. Choose another --out.")


def _write_array(array: NDArray[np.float32], path: Path) -> None:
    buffer = io.BytesIO()
    np.save(buffer, array)
    write_atomically(path, buffer.getvalue())


def _write_image(image: NDArray[Any], input_path: Path, output_path: Path) -> None:
    text = {"Software": _SOFTWARE_TAG, "Source": hash_path(input_path)}
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output_path, encode_output(image, input_path, text))
