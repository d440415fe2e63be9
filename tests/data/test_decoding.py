"""Bit depths, formats and pages. tifffile and a minimal PNG encoder write the inputs."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from acnn_jax import UsageError
from acnn_jax.data.decoding import decode_image
from acnn_jax.data.images import find_images, read_image, read_image_size, read_pixels

RGBA = np.random.default_rng(0).integers(1, 2**16, size=(6, 9, 4), dtype=np.uint16)
RGB, GRAY = RGBA[..., :3], RGBA[..., 0]


def write_16_bit_png(path, pixels, color_type):
    header = struct.pack(">IIBB3x", pixels.shape[1], len(pixels), 16, color_type)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    ]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize(("channel_count", "color_type"), [(1, 0), (2, 4), (3, 2), (4, 6)])
def test_16_bit_png_is_exact(tmp_path, channel_count, color_type):
    expected = RGBA[..., :channel_count]
    write_16_bit_png(tmp_path / "a.png", expected, color_type)
    channels = [array for array in decode_image(tmp_path / "a.png") if array is not None]
    np.testing.assert_array_equal(np.dstack(channels), expected, strict=True)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
def test_16_bit_tiff_is_exact(tmp_path, compression, byteorder):
    path, options = tmp_path / "a.tif", {"compression": compression, "byteorder": byteorder}
    tifffile.imwrite(path, np.rot90(RGB), extratags=[(274, "H", 1, 6)], rowsperstrip=2, **options)
    np.testing.assert_array_equal(read_pixels(path), RGB, strict=True)
    tifffile.imwrite(path, ~GRAY, photometric="miniswhite", **options)
    np.testing.assert_array_equal(read_pixels(path)[..., 0], GRAY, strict=True)


def test_16_bit_ppm_is_exact(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 9 6 65535\n" + RGB.astype(">u2").tobytes())
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.ppm"), RGB, strict=True)


def test_planar_16_bit_tiff_raises_usage_error(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(RGB, -1, 0), photometric="rgb")
    with pytest.raises(UsageError, match="interleaved"):
        read_pixels(tmp_path / "a.tif")


def test_values_above_bit_depth_raise_usage_error(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GRAY)
    with pytest.raises(UsageError, match=r"a\.tif has values up to .* 12-bit"):
        read_pixels(tmp_path / "a.tif", bit_depth=12)


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
@pytest.mark.parametrize("read", [read_pixels, read_image_size])
def test_multiple_pages_raise_usage_error(tmp_path, name, read):
    pages = [Image.new("L", (4, 4), value) for value in (0, 100, 200)]
    pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
    with pytest.raises(UsageError, match="3 pages"):
        read(tmp_path / name)


def test_thumbnail_is_not_a_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB)
        writer.write(np.zeros((2, 3), np.uint8), subfiletype=1)
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), RGB)
    image = Image.new("RGB", (8, 6))
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    assert read_image(tmp_path / "a.jpg", "L").shape == (6, 8)


def test_lab_tiff_is_read_as_gray(tmp_path):
    Image.new("RGB", (4, 4), (120,) * 3).convert("LAB").save(tmp_path / "a.tif")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif", "L"), 120, atol=1)


def test_find_images_skips_no_image(tmp_path):
    directory, linked_directory = tmp_path / "in", tmp_path / "other"
    directory.mkdir()
    linked_directory.mkdir()
    (directory / "link").symlink_to(linked_directory)
    (linked_directory / "cycle").symlink_to(directory)
    formats = {"a.avif": "AVIF", "b.jfif": "JPEG", "c": "PNG", "link/d.tga": "TGA"}
    for name, image_format in formats.items():
        Image.new("RGB", (8, 8), (90,) * 3).save(directory / name, image_format)
    for name in ("b.cr2", "x.heic", "notes.txt", "labels.h5"):
        (directory / name).write_text("file_name,label\n")
    Image.new("RGB", (8, 8)).save(directory / "y.nef", "TIFF")
    files = find_images([directory])
    assert list(files) == [*formats, "x.heic", "y.nef"]
    for name in formats:
        np.testing.assert_allclose(read_image(files[name], "RGB"), 90, atol=2)
    for name in ("x.heic", "y.nef"):
        with pytest.raises(UsageError, match=name):
            read_image(files[name], "RGB")
