import numpy as np
import pytest
from PIL import ExifTags, Image

from acnn_jax import UsageError
from acnn_jax.data.images import find_images, read_image, read_image_size

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "PNG"), ("P", "GIF"), ("RGB", "BMP"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("LA", "PNG")],
)
def test_read_image_decodes_any_mode_despite_wrong_suffix(tmp_path, mode, image_format):
    Image.fromarray(PIXELS).convert(mode).save(tmp_path / "a.jpg", image_format)
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg", "L"), PIXELS)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_image_is_rescaled(tmp_path, name):
    Image.fromarray(PIXELS.astype(np.uint16) * 257).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name, "L"), PIXELS)


def test_float_image_raises_usage_error(tmp_path):
    Image.fromarray(PIXELS / np.float32(255)).save(tmp_path / "a.tif")
    with pytest.raises(UsageError, match="8 or 16 bits"):
        read_image(tmp_path / "a.tif", "L")


def test_read_image_applies_exif_orientation_and_white_background(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "rotated.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "rotated.png", "L"), PIXELS)
    Image.new("RGBA", (2, 1)).save(tmp_path / "transparent.png")
    assert read_image(tmp_path / "transparent.png", "RGB").tolist() == [[[255] * 3] * 2]


@pytest.mark.parametrize("byte_count", [0, 60])
def test_empty_or_truncated_file_raises_usage_error(tmp_path, byte_count):
    path = tmp_path / "truncated.png"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UsageError, match=r"truncated\.png"):
        read_image(path, "L")


def test_find_images_returns_unique_names(tmp_path):
    for name in ("x/a.1.jpg", "x/a.2.JPG", "x/._a.1.jpg", "x/notes.txt", "y/a.1.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_images([tmp_path])) == ["x/a.1.jpg", "x/a.2.JPG", "y/a.1.jpg"]
    assert len(find_images([tmp_path / "x", tmp_path / "y"])) == 3
    with pytest.raises(UsageError, match="z does not exist"):
        find_images([tmp_path / "z"])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_header_size_matches_decoded_image(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"rotated.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (8, 5)).save(path, exif=exif)
    assert read_image_size(path) == read_image(path, "L").shape


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_read_image_spans_full_range_for_any_bit_depth_in_16_bit_file(tmp_path, bit_depth):
    expected = np.arange(256).reshape(16, 16)
    stored = np.rint(expected * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    Image.fromarray(stored).save(tmp_path / "ramp.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "ramp.tif", "L"), expected)
