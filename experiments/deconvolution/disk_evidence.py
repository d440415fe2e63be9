"""Tests whether an image's spectrum supports an estimated disk radius.

The radius estimator returns a radius in its training range for any image. Here the image's log
power spectrum is fitted with disks of about that radius, and with alternatives: disks of other
radii, and Gaussians, of which the narrowest is no blur. Linear motion has no zeros across its
direction, so the mean over directions fits no disk.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy  # Submodules are imported lazily, which shortens the startup of inference.
from numpy.typing import NDArray

from .radius_estimator import (
    CANDIDATE_RADII,
    FFT_SIZE,
    compute_disk_transfer,
    compute_tapered_luma,
    select_textured_patches,
)

# These values were selected on validation images. `acceptance_rates.py` measures their effect.
_MIN_RESIDUAL_RATIO = 1.35
_MIN_IMAGE_SIZE, _PATCH_SIZE = 48, 184
_FITTED_BINS = slice(4, 80)  # JPEG compression dominates the higher frequencies.
_MATCH_TOLERANCE, _ALTERNATIVE_DISTANCE = 0.1, 0.3  # Differences of log radius.

_SECTOR_COUNT = 4
_GAUSSIAN_SIGMAS = np.geomspace(0.2, 8, 50)
_NOISE_FLOORS = np.geomspace(1e-2, 1e2, 14)


def has_disk_blur(image: NDArray[Any], estimate: Mapping[str, float]) -> bool:
    """Returns whether a disk of `estimate["radius"]` clearly fits `image` [H, W, 3] best."""
    if min(image.shape[:2]) < _MIN_IMAGE_SIZE:
        return False
    projection, templates = _compute_templates()
    errors = _compute_log_spectrum(image) @ projection - templates
    disk_residuals, gaussian_residuals = np.split(
        (errors**2).sum(-1).min(-1), [len(CANDIDATE_RADII)]
    )
    distances = abs(np.log(CANDIDATE_RADII / estimate["radius"]))
    residual = disk_residuals[distances < _MATCH_TOLERANCE].min(initial=np.inf)
    alternative = min(*disk_residuals[distances > _ALTERNATIVE_DISTANCE], *gaussian_residuals)
    return bool(alternative > _MIN_RESIDUAL_RATIO * residual)


def _compute_log_spectrum(image: NDArray[Any]) -> NDArray[np.float64]:
    """Returns the log power in each fitted radial bin, averaged over angular sectors."""
    luma = compute_tapered_luma(select_textured_patches(image, _PATCH_SIZE))
    power = (abs(scipy.fft.rfft2(luma, (FFT_SIZE,) * 2)) ** 2).mean(0)
    bin_indices, counts = _compute_polar_bins()
    sums = np.bincount(bin_indices, power.ravel(), counts.size).reshape(counts.shape)
    log_power: NDArray[np.float64] = np.log((sums[_FITTED_BINS] + 1e-7) / counts[_FITTED_BINS])
    return log_power.mean(1)


@functools.cache
def _compute_polar_bins() -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns each frequency's flat bin index, and the bin sizes [radial bins, sectors]."""
    y, x = np.fft.fftfreq(FFT_SIZE)[:, None], np.fft.rfftfreq(FFT_SIZE)
    sectors = np.rint(np.arctan2(y, x) / np.pi * _SECTOR_COUNT) % _SECTOR_COUNT
    indices = (np.rint(np.hypot(y, x) * FFT_SIZE) * _SECTOR_COUNT + sectors).astype(np.intp).ravel()
    counts = np.bincount(indices, minlength=FFT_SIZE * _SECTOR_COUNT)
    return indices, counts.reshape(FFT_SIZE, _SECTOR_COUNT)


@functools.cache
def _compute_templates() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns a projection, and the projected log spectra [disks + Gaussians, floors, bins].

    The projection weights each bin by its precision, and removes the scene's own spectrum, which
    is modeled as a power law with an exponential decay.
    """
    frequencies = np.maximum(np.arange(FFT_SIZE // 2), 0.5) / FFT_SIZE
    gaussians = np.exp(-2 * (np.pi * _GAUSSIAN_SIGMAS[:, None] * frequencies) ** 2)
    transfer = np.concatenate([compute_disk_transfer(frequencies), gaussians])
    power = scipy.ndimage.gaussian_filter1d((transfer / frequencies) ** 2, 1)
    log_power = np.log(power[:, None, _FITTED_BINS] + _NOISE_FLOORS[:, None])
    fitted = frequencies[_FITTED_BINS]
    weights = np.diag(np.sqrt(fitted))
    trends = weights @ np.column_stack([np.ones_like(fitted), np.log(fitted), fitted])
    projection = weights - weights @ trends @ np.linalg.pinv(trends)
    return projection, log_power @ projection
