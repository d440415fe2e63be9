"""Parametric point spread functions (PSFs), in NumPy for the data and in JAX for the networks."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from acnn_jax.errors import UsageError
from acnn_jax.side import SideEncoding

PSF_RADIUS = 20  # PSFs are 41x41.

_SUBPIXEL_COUNT = 4
_PIXEL_OFFSETS = np.arange(-PSF_RADIUS, PSF_RADIUS + 1, dtype=np.float32)

type ParameterValues = Mapping[str, Any]
"""A Python, NumPy or JAX scalar for each degradation parameter."""


def _render_disk(xp: ModuleType, radius: Any) -> Any:
    """Returns each pixel's coverage. Antialiased subpixels keep it continuous in `radius`."""
    subpixel_offsets = (np.arange(_SUBPIXEL_COUNT, dtype=np.float32) + 0.5) / _SUBPIXEL_COUNT - 0.5
    offsets = np.add.outer(_PIXEL_OFFSETS, subpixel_offsets)
    distance = np.hypot(offsets[:, None, :, None], offsets[None, :, None, :])
    return xp.clip((radius - distance) * _SUBPIXEL_COUNT + 0.5, 0, 1).sum((2, 3))


def _render_gaussian(xp: ModuleType, sigma_along: Any, sigma_across: Any, angle: Any) -> Any:
    along, across = _rotate_coordinates(xp, angle)
    squared_distance = (along / sigma_along) ** 2 + (across / sigma_across) ** 2
    return xp.where(squared_distance < 16, xp.exp(-squared_distance / 2), 0)


def _render_motion(xp: ModuleType, length: Any, angle: Any) -> Any:
    along, across = _rotate_coordinates(xp, angle)
    return xp.clip((length + 1) / 2 - abs(along), 0, 1) * xp.clip(1 - abs(across), 0, 1)


def _rotate_coordinates(xp: ModuleType, degrees: Any) -> tuple[Any, Any]:
    """Returns coordinates along and across an axis `degrees` counterclockwise from horizontal."""
    cos, sin = xp.cos(degrees * np.pi / 180), xp.sin(degrees * np.pi / 180)
    x, y = _PIXEL_OFFSETS[None], -_PIXEL_OFFSETS[:, None]
    return x * cos + y * sin, y * cos - x * sin


class BlurFamily(NamedTuple):
    """A parametric PSF.

    Attributes:
      render: returns the unnormalized PSF, given the array module and the parameters.
      limits: the range of each parameter within which the PSF fits in 41x41 pixels.
    """

    render: Callable[..., Any]
    limits: Mapping[str, tuple[float, float]]

    def compute_psf(self, values: ParameterValues, xp: ModuleType = np) -> Any:
        """Returns the centered PSF [41, 41], which sums to 1. `xp` is `numpy` or `jax.numpy`."""
        weights = self.render(xp, **{name: values[name] for name in self.limits})
        return weights / weights.sum()

    def validate_parameters(self, values: ParameterValues) -> None:
        for name, (low, high) in self.limits.items():
            if not low <= values[name] <= high:
                raise UsageError(f"{name} must be from {low:g} to {high:g}, got {values[name]:g}.")


_SIGMA_LIMITS, _ANGLE_LIMITS = (0.1, PSF_RADIUS / 4), (-360, 360)
BLUR_FAMILIES = {
    "disk": BlurFamily(_render_disk, {"radius": (0.1, PSF_RADIUS)}),
    "gaussian": BlurFamily(
        _render_gaussian,
        {"sigma_along": _SIGMA_LIMITS, "sigma_across": _SIGMA_LIMITS, "angle": _ANGLE_LIMITS},
    ),
    "motion": BlurFamily(
        _render_motion, {"length": (0, 2 * PSF_RADIUS - 1), "angle": _ANGLE_LIMITS}
    ),
}


class PSFGenerator(NamedTuple):
    """Maps standardized side values [B, Z] to PSFs [B, 41, 41], in JAX."""

    family_name: str
    encoding: SideEncoding

    def __call__(self, side: ArrayLike) -> Array:
        def decode_psf(vector: Array) -> Any:
            values, offset = {}, 0
            for column in self.encoding.columns:
                if column.period:
                    cycles = jnp.arctan2(vector[offset + 1], vector[offset]) / (2 * np.pi)
                    values[column.name] = cycles * column.period
                else:
                    values[column.name] = vector[offset] * column.scale + column.mean
                offset += column.width
            return BLUR_FAMILIES[self.family_name].compute_psf(values, jnp)

        psfs: Array = jax.vmap(decode_psf)(jnp.asarray(side))
        return psfs
