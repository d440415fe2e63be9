"""Decodes an image file without loss of bit depth or alpha."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, TiffImagePlugin

from ..errors import UsageError

type Pixels = NDArray[np.uint8 | np.uint16]

# Pillow would open some of these as TIFF, and decode only their thumbnail.
CAMERA_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2")

_DAMAGED_FILE_ERRORS = OSError, SyntaxError, ValueError, RuntimeError, IndexError, TypeError
_NON_RASTER_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_SINGLE_IMAGE_FORMATS = ("MPO", "PSD")  # Their further frames are previews or layers.
_WHITE_IS_ZERO, _SEPARATE_PLANES, _REDUCED_RESOLUTION = 0, 2, 1  # Values of TIFF tags.


class DecodedImage(NamedTuple):
    """`color` [H, W, 1 or 3] and `alpha` [H, W, 1] or None, both uint8 or both uint16.

    `color` is 0 where `alpha` is 0.
    """

    color: Pixels
    alpha: Pixels | None


def decode_image(path: Path, min_size: int = 0) -> DecodedImage:
    """Decodes `path`, and applies its EXIF orientation. `min_size` is as in `read_image`."""
    with open_image(path) as file:
        if has_high_bit_depth(file):
            pixels: Pixels = _decode_16_bit_channels(file, path)
            if (color_key := file.info.get("transparency")) is not None:
                is_opaque = (pixels != color_key).any(-1)
                pixels = np.dstack([pixels, is_opaque * np.uint16(65535)])
        else:
            if min_size:
                file.draft(None, (min_size, min_size))
            image = ImageOps.exif_transpose(file)
            pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if pixels.shape[-1] in (2, 4):
        alpha = pixels[..., -1:]
        return DecodedImage(pixels[..., :-1] * (alpha > 0), alpha)
    return DecodedImage(pixels, None)


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Opens a file of one image. Pillow's errors in the block become `UsageError`."""
    try:
        if path.suffix.lower() in CAMERA_RAW_SUFFIXES:
            raise ValueError("it is a camera raw file. Convert it to TIFF or PNG.")
        with Image.open(path, formats=get_formats()) as file:
            if (page_count := _count_pages(file)) > 1:
                raise ValueError(f"it has {page_count} pages or frames. Save each as its own file.")
            yield file
    except (*_DAMAGED_FILE_ERRORS, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}: {error}") from error


@functools.cache
def get_formats() -> tuple[str, ...]:
    """Returns the names of the raster formats that Pillow decodes."""
    Image.init()
    return tuple(name for name in Image.ID if name not in _NON_RASTER_FORMATS)


def has_high_bit_depth(file: ImageFile.ImageFile) -> bool:
    """Returns whether `file`, which must not be loaded yet, decodes to uint16."""
    if file.mode not in ("RGB", "RGBA"):
        return file.mode.startswith(("I", "F"))
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        return bool(np.max(file.tag_v2[ExifTags.Base.BitsPerSample]) == 16)
    if file.format == "PPM":
        codec, _, _, arguments = file.tile[0]
        return codec == "ppm" and isinstance(arguments, tuple) and arguments[-1] > 255
    return file.format == "PNG" and any(str(tile.args).endswith(";16B") for tile in file.tile)


def _count_pages(file: ImageFile.ImageFile) -> int:
    frame_count: int = 1 if file.format in _SINGLE_IMAGE_FORMATS else getattr(file, "n_frames", 1)
    if frame_count > 1 and file.format == "TIFF":
        for page in ImageSequence.Iterator(file):
            if (
                page.tell()
                and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION
            ):
                frame_count -= 1
        file.seek(0)
    return frame_count


def _decode_16_bit_channels(file: ImageFile.ImageFile, path: Path) -> NDArray[np.uint16]:
    """Returns [H, W, C], with any alpha as the last channel."""
    tags: Any = getattr(file, "tag_v2", {})
    if file.mode.startswith(("I", "F")):
        pixels = np.asarray(ImageOps.exif_transpose(file))
        if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise ValueError(
                f"pixels must be integers in [0, 65535], got {pixels.dtype} in "
                f"[{pixels.min()}, {pixels.max()}]. Save the image with 8 or 16 bits per channel."
            )
        gray = pixels.astype(np.uint16)[..., None]
        is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return ~gray if is_inverted else gray

    arguments: Any = file.tile[0].args
    if file.format == "PPM":
        shape = file.height, file.width, 3
        values = np.fromfile(path, ">u2", np.prod(shape), offset=file.tile[0].offset)
        return np.asarray(np.rint(values.reshape(shape) * (65535 / arguments[-1])), np.uint16)
    if arguments == "LA;16B":
        return _decode_with_raw_mode(path, "RGBA").view(">u2").astype(np.uint16)
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    match = re.fullmatch(r"(RGB[AX]?;16)([BLN])", raw_mode)
    if not match or tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES:
        raise ValueError("16-bit color must have interleaved channels and unassociated alpha.")
    # Pillow keeps the high byte of each value. With the opposite byte order, it keeps the low one.
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    low_bytes = _decode_with_raw_mode(path, match[1] + ("L" if is_big_endian else "B"))
    return np.asarray(ImageOps.exif_transpose(file), np.uint16) << 8 | low_bytes


def _decode_with_raw_mode(path: Path, raw_mode: str) -> NDArray[np.uint8]:
    with Image.open(path) as file:
        file.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in file.tile
        ]
        return np.asarray(ImageOps.exif_transpose(file))
