"""Finds image files, and reads them as a model's inputs."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import scipy  # Submodules are imported lazily.
from jaxtyping import Float, Float32, UInt, UInt8
from PIL import ExifTags, Image

from ..errors import UsageError
from ..terminal import escape_control_characters
from .decoding import (
    CAMERA_RAW_SUFFIXES,
    DecodedImage,
    Pixels,
    decode_image,
    get_formats,
    open_image,
)

BIT_DEPTHS = (8, 12, 16)  # How many bits of a 16-bit file's values may be in use.

_UNSUPPORTED_SUFFIXES = (*CAMERA_RAW_SUFFIXES, ".dcm", ".exr", ".heic", ".heif", ".jxl", ".svg")
_TRANSPOSED_EXIF_ORIENTATIONS = (5, 6, 7, 8)
_FILL_SIGMAS = (1, 2, 4, 8)
_log = logging.getLogger(__name__)


def find_images(inputs: Iterable[str | Path]) -> dict[str, Path]:
    """Returns the image paths in the files and directories `inputs`, keyed by unique names.

    The name is the base name of an input file, or the path relative to an input directory. If two
    names collide, every image is keyed by its path as given. Images that are damaged or in an
    unsupported format are included, so that reading them reports them.
    """
    names: dict[Path, str] = {}
    for path in map(Path, inputs):
        if path.is_file():
            names.setdefault(path, path.name)
            continue
        if not path.is_dir():
            raise UsageError(f"{path} does not exist.")
        files = _select_images(sorted(_walk_visible_files(path)))
        if not files:
            raise UsageError(f"{path} contains no images.")
        names |= {file: file.relative_to(path).as_posix() for file in files}
    are_unique = len(set(names.values())) == len(names)
    return {name if are_unique else path.as_posix(): path for path, name in names.items()}


def read_image(path: Path, mode: str, min_size: int = 0) -> UInt8[np.ndarray, "H W *C"]:
    """Reads an image, applies its EXIF orientation, and composites any transparency over white.

    Args:
      path: the image file.
      mode: the Pillow mode, "L" or "RGB".
      min_size: if positive, a JPEG may be decoded faster at a reduced resolution, with at least
        this many pixels per side.

    Returns:
      The pixels: [H, W] for "L", and [H, W, 3] for "RGB". 8-bit or 12-bit values in a 16-bit file
      are scaled to the full range. `read_pixels` keeps more than 8 bits.
    """
    pixels = read_pixels(path, bit_depth=None, min_size=min_size)
    if pixels.dtype == np.uint16:
        pixels = to_uint8(to_unit_range(pixels))
    return np.asarray(pixels if mode == "RGB" else Image.fromarray(pixels).convert(mode), np.uint8)


def read_pixels(path: Path, bit_depth: int | None = 16, min_size: int = 0) -> Pixels:
    """As `read_image` for "RGB", but a file with more than 8 bits per channel gives uint16.

    Its values are scaled so that `2**bit_depth - 1` becomes 65535. None selects the smallest bit
    depth that holds the file's values.
    """
    image = decode_image(path, min_size)
    pixels = _expand_to_full_range(image.color, bit_depth or get_bit_depth(image.color), path)
    if image.alpha is None:
        return pixels
    white = np.iinfo(pixels.dtype).max
    return np.asarray(np.rint(white - (white - pixels) * to_unit_range(image.alpha)), pixels.dtype)


def fill_transparent_pixels(image: DecodedImage, bit_depth: int, path: Path) -> Pixels:
    """As `read_pixels`, but extrapolates the visible pixels into those whose alpha is 0.

    A constant background would add an edge, at which a restoration model rings.
    """
    if image.alpha is None or image.alpha.all() or not image.alpha.any():
        return _expand_to_full_range(image.color, bit_depth, path)
    distances, indices = scipy.ndimage.distance_transform_edt(
        image.alpha[..., 0] == 0, return_indices=True
    )
    nearest = _expand_to_full_range(image.color[*indices], bit_depth, path)
    filled = nearest.astype(np.float32)
    for sigma in _FILL_SIGMAS:  # The smoothing grows with the distance from a visible pixel.
        weights = np.clip(distances / sigma - 1, 0, 1).astype(np.float32)[..., None]
        filled += weights * (scipy.ndimage.gaussian_filter(filled, sigma, axes=(0, 1)) - filled)
    return np.asarray(np.rint(filled), nearest.dtype)


def get_bit_depth(pixels: Pixels) -> int:
    """Returns the smallest of `BIT_DEPTHS` that holds `pixels`."""
    return next(depth for depth in BIT_DEPTHS if int(pixels.max()) < 2**depth)


def read_image_size(path: Path) -> tuple[int, int]:
    """Returns `(height, width)` after EXIF orientation, and reads only the file's header."""
    with open_image(path) as file:
        width, height = file.size
        if file.format == "TIFF":  # Pillow has already applied the orientation to its size.
            return height, width
        # Call the base class's method: the PNG override of `getexif` decodes the image.
        orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation)
        return (width, height) if orientation in _TRANSPOSED_EXIF_ORIENTATIONS else (height, width)


def resize_pixels(pixels: Pixels, shape: tuple[int, ...], resample: Image.Resampling) -> Pixels:
    """Resizes `pixels` [H, W, C] to `shape` (height, width), and keeps their dtype."""
    channels = map(Image.fromarray, np.moveaxis(pixels, -1, 0))
    resized = [np.asarray(channel.resize((shape[1], shape[0]), resample)) for channel in channels]
    return np.dstack(resized)


def to_unit_range(pixels: UInt[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    """Scales uint8 or uint16 `pixels` from the range of their dtype to [0, 1]."""
    return np.divide(pixels, 65535 if pixels.dtype == np.uint16 else 255, dtype=np.float32)


def to_uint8(image: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Scales `image` from [0, 1] to [0, 255], with rounding and clipping."""
    return np.asarray(np.clip(image * 255 + 0.5, 0, 255), np.uint8)


def _expand_to_full_range(color: Pixels, bit_depth: int, path: Path) -> Pixels:
    if color.dtype == np.uint16 and bit_depth < 16:
        if get_bit_depth(color) > bit_depth:
            raise UsageError(
                f"{path} has values up to {color.max()}, but the model was trained on "
                f"{bit_depth}-bit values, up to {2**bit_depth - 1}."
            )
        color = np.rint(color * np.float32(65535 / (2**bit_depth - 1))).astype(np.uint16)
    return color if color.shape[-1] == 3 else color.repeat(3, -1)


def _walk_visible_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in root.walk(on_error=_raise_error, follow_symlinks=True):
        ancestors = {path.resolve() for path in (directory, *directory.parents)}
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and (directory / name).resolve() not in ancestors
        ]
        yield from (directory / name for name in names if not name.startswith("."))


def _raise_error(error: OSError) -> None:
    raise UsageError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _select_images(files: list[Path]) -> list[Path]:
    """Omits other files, and an unsupported image beside a supported one of the same stem."""
    formats = get_formats()
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in formats}
    unsupported = {file for file in files if file.suffix.lower() in _UNSUPPORTED_SUFFIXES}
    supported = {
        file
        for file in set(files) - unsupported
        if file.suffix.lower() in suffixes or _has_image_header(file)
    }
    stems = {file.with_suffix("") for file in supported}
    if copies := {file for file in unsupported if file.with_suffix("") in stems}:
        names = escape_control_characters(", ".join(map(str, sorted(copies))))
        _log.info(
            "Read from another file of the same stem, as the format is unsupported: %s", names
        )
    return sorted(supported | (unsupported - copies))


def _has_image_header(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=get_formats()).close()
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False
    return True
