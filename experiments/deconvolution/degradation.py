"""The degradation model: blur, Gaussian noise, 8-bit quantization and JPEG compression."""

import io

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from PIL import Image

from acnn_jax.data.images import to_uint8, to_unit_range

from .blur import PSF_RADIUS, BlurFamily, ParameterValues

NOISE_AND_JPEG_LIMITS = {"noise": (0, 1), "quality": (1, 100), "jpeg_shift": (0, 15)}


def degrade_image(
    scene: NDArray[np.float32],
    family: BlurFamily,
    values: ParameterValues,
    rng: np.random.Generator,
) -> NDArray[np.float32]:
    """Degrades `scene` [H + 2 PSF_RADIUS, W + 2 PSF_RADIUS, 3] to an image [H, W, 3].

    The convolution has "VALID" padding, so the image's border depends on pixels outside it.
    """
    blurred = _convolve_valid(scene, family.compute_psf(values).astype(np.float32))
    return add_noise_and_compress(blurred, values, rng)


def add_noise_and_compress(
    blurred: NDArray[np.float32], values: ParameterValues, rng: np.random.Generator
) -> NDArray[np.float32]:
    noise = rng.standard_normal(blurred.shape, np.float32) * np.float32(values["noise"])
    pixels = to_uint8(blurred + noise)
    quality, shift = round(values["quality"]), round(values["jpeg_shift"])
    return to_unit_range(_apply_jpeg(pixels, quality, shift))


def _convolve_valid(scene: NDArray[np.float32], psf: NDArray[np.float32]) -> NDArray[np.float32]:
    radius = int(abs(np.argwhere(psf) - PSF_RADIUS).max())
    if margin := PSF_RADIUS - radius:  # Trimming the PSF's zero border shortens the FFT.
        scene, psf = (array[margin:-margin, margin:-margin] for array in (scene, psf))
    # A circular convolution wraps only into the discarded border, and is half the size of a
    # full one.
    height, width, _ = scene.shape
    shape = [scipy.fft.next_fast_len(size, real=True) for size in (height, width)]
    spectrum = scipy.fft.rfft2(np.moveaxis(scene, -1, 0), shape) * scipy.fft.rfft2(psf, shape)
    planes = scipy.fft.irfft2(spectrum, shape)[:, 2 * radius : height, 2 * radius : width]
    return np.stack(planes, -1)


def _apply_jpeg(pixels: NDArray[np.uint8], quality: int, shift: int) -> NDArray[np.uint8]:
    """Encodes and decodes. `shift` offsets the block grid, as cropping or rotating a JPEG does."""
    buffer = io.BytesIO()
    shifted = np.pad(pixels, [(shift, 0), (shift, 0), (0, 0)], "edge") if shift else pixels
    Image.fromarray(shifted).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))[shift:, shift:]
