"""Encodes output images as PNG, with the bit depth, alpha and metadata of their inputs."""

import contextlib
import io
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from ..data.decoding import Pixels, decode_image, open_image
from ..data.images import resize_pixels
from ..errors import UsageError

_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By channel count.
_SUB_FILTER = 1
# The other tags in a TIFF file's first directory describe how its pixels are stored.
_DESCRIPTIVE_TIFF_TAGS = {
    ExifTags.Base[name]
    for name in ("Artist", "Copyright", "DateTime", "ImageDescription", "Make", "Model")
} | {ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo}


def encode_output(image: NDArray[Any], input_path: Path, text: Mapping[str, str]) -> bytes:
    """Encodes `FormattedOutput.image`, with `text` as its text chunks."""
    chunks = [(b"tEXt", f"{key}\0{value}".encode()) for key, value in text.items()]
    if image.dtype.kind == "f":
        image = _quantize_like_input(image, input_path)
        if exif := _read_exif(input_path):
            chunks.append((b"eXIf", exif.removeprefix(b"Exif\0\0")))
    pixels = np.atleast_3d(image)
    # The pixels are still in the input's color space, if that has the same channels.
    profile = read_image_info(input_path).get("icc_profile") or b""
    if profile[16:20] == (b"RGB " if pixels.shape[-1] >= 3 else b"GRAY"):
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(profile)))
    return _encode_png(pixels, chunks)


def read_image_info(path: Path) -> dict[Any, Any]:
    """Returns Pillow's `info`, which is empty if `path` is not an image."""
    with contextlib.suppress(UsageError), open_image(path) as file:
        return file.info
    return {}


def _quantize_like_input(image: NDArray[np.floating], input_path: Path) -> Pixels:
    color, alpha = decode_image(input_path)
    white = np.iinfo(color.dtype).max
    pixels: Pixels = np.clip(np.atleast_3d(image) * white + 0.5, 0, white).astype(color.dtype)
    if color.shape[-1] == 1 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if alpha is None or pixels.shape[-1] not in (1, 3):
        return pixels
    alpha = resize_pixels(alpha, pixels.shape, Image.Resampling.BILINEAR)
    return np.asarray(np.dstack([pixels, alpha]), color.dtype)


def _read_exif(path: Path) -> bytes:
    """Returns the EXIF block without its orientation, which the reader has applied."""
    with open_image(path) as file:
        if file.format != "TIFF":
            ImageOps.exif_transpose(file, in_place=True)
            return bytes(file.info.get("exif", b""))
        exif = file.getexif()
        for tag in set(exif) - _DESCRIPTIVE_TIFF_TAGS:
            del exif[tag]
        return exif.tobytes() if exif else b""


def _encode_png(pixels: Pixels, chunks: list[tuple[bytes, bytes]]) -> bytes:
    """Pillow's encoder takes 16 bits only for a single channel."""
    (height, width, channel_count), buffer = pixels.shape, io.BytesIO()
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, _COLOR_TYPES[channel_count])
    big_endian = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).view(np.uint8)
    differences = np.diff(big_endian, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    data = zlib.compress(np.insert(differences, 0, _SUB_FILTER, axis=1).tobytes(), level=1)
    buffer.write(b"\x89PNG\r\n\x1a\n")
    for name, content in [(b"IHDR", header), *chunks, (b"IDAT", data), (b"IEND", b"")]:
        PngImagePlugin.putchunk(buffer, name, content)
    return buffer.getvalue()
