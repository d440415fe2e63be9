"""Frequency-domain deconvolution with unknown boundary conditions.

An image y [..., H, W] is a crop of a blurred scene. The scene x is defined on a periodic grid that
is one PSF larger, with the crop at its origin. With K the blur operator, M the crop operator and
P a regularization weight for each frequency, the Wiener estimate minimizes

    |M K x - y|^2 + sum over frequencies of P |x|^2

Every PSF here is symmetric about its center, so its optical transfer function (OTF) is real.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array, lax
from numpy.typing import NDArray

from .blur import PSF_RADIUS

# The rows are an orthonormal basis of the opponent color space: luma and two chroma channels.
OPPONENT_BASIS = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(
    np.float32
)

_CG_EPSILON = 1e-12  # Prevents division by zero. Steps vanish once the squared residual is smaller.


@dataclasses.dataclass(frozen=True)
class FourierGrid:
    """The periodic grid of the scene, for an image of `height` x `width` pixels."""

    height: int
    width: int

    @property
    def fft_shape(self) -> tuple[int, ...]:
        sizes = (self.height + 2 * PSF_RADIUS, self.width + 2 * PSF_RADIUS)
        return tuple(scipy.fft.next_fast_len(size) for size in sizes)

    def compute_otf(self, psfs: Array) -> Array:
        """Returns the OTFs [B, 1, *frequencies] of `psfs` [B, 41, 41]."""
        padded = self._pad_with_zeros(psfs[:, None])
        return jnp.fft.rfft2(jnp.roll(padded, (-PSF_RADIUS, -PSF_RADIUS), (-2, -1))).real

    def compute_gradient_penalty(self) -> NDArray[np.float32]:
        """Returns the P [1, 1, *frequencies] that penalizes the squared image gradient."""
        frequencies = np.fft.fftfreq(self.fft_shape[0]), np.fft.rfftfreq(self.fft_shape[1])
        vertical, horizontal = (np.sin(np.pi * frequency) ** 2 for frequency in frequencies)
        return np.asarray(4 * np.add.outer(vertical, horizontal)[None, None], np.float32)

    def apply_filter(self, x: Array, response: Array) -> Array:
        """Filters a scene, or an image padded with zeros, and returns a scene."""
        return jnp.fft.irfft2(jnp.fft.rfft2(x, self.fft_shape) * response, self.fft_shape)

    def crop_image(self, scene: Array) -> Array:
        return scene[..., : self.height, : self.width]

    def insert_image(self, scene: Array, image: Array) -> Array:
        return lax.dynamic_update_slice(scene, image, (0,) * scene.ndim)

    def pad_with_ramps(self, image: Array) -> Array:
        """Pads `image` to the grid by linear interpolation between its opposite edges."""
        for axis, size in zip((-2, -1), self.fft_shape, strict=True):
            lines = jnp.moveaxis(image, axis, -1)
            fraction = np.linspace(0, 1, size - lines.shape[-1], dtype=np.float32)
            ramp = lines[..., -1:] + (lines[..., :1] - lines[..., -1:]) * fraction[None, None, None]
            image = jnp.concatenate([image, jnp.moveaxis(ramp, -1, axis)], axis)
        return image

    def extrapolate_image(self, image: Array, otf: Array, penalty: Array, iterations: int) -> Array:
        """Solves for the blurred scene that the Wiener estimate implies, by conjugate gradients.

        Applying `compute_wiener_filter` to the result gives that estimate, without boundary
        ringing.
        """

        def extrapolate_sample(initial_scene: Array, residual_filter: Array) -> Array:
            def compute_exterior_residual(x: Array) -> Array:
                residual = self.apply_filter(x, residual_filter)
                return self.insert_image(residual, jnp.zeros_like(self.crop_image(x)))

            return initial_scene - _solve_conjugate_gradient(
                compute_exterior_residual, compute_exterior_residual(initial_scene), iterations
            )

        padded = self.pad_with_ramps(image)
        return jax.vmap(extrapolate_sample)(padded, penalty / (otf**2 + penalty))

    def _pad_with_zeros(self, x: Array) -> Array:
        sizes = zip(self.fft_shape, x.shape[-2:], strict=True)
        return jnp.pad(x, [(0, 0), (0, 0), *((0, fft_size - size) for fft_size, size in sizes)])


def _solve_conjugate_gradient(matvec: Callable[[Array], Array], b: Array, iterations: int) -> Array:
    """Solves `matvec(x) = b`. JAX 0.12's `cg` does not compile within `shard_map`."""

    def update_state(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, squared_norm = state
        product = matvec(direction)
        step_size = squared_norm / (jnp.vdot(direction, product) + _CG_EPSILON)
        x, residual = x + step_size * direction, residual - step_size * product
        next_squared_norm = jnp.vdot(residual, residual)
        direction = residual + next_squared_norm / (squared_norm + _CG_EPSILON) * direction
        return x, residual, direction, next_squared_norm

    initial_state = jnp.zeros_like(b), b, b, jnp.vdot(b, b)
    solution: Array = lax.fori_loop(0, iterations, update_state, initial_state)[0]
    return solution


def compute_wiener_filter(otf: Array, penalty: Array) -> Array:
    return otf / (otf**2 + penalty)


def rgb_to_opponent(image: Array) -> Array:
    """Converts RGB [B, H, W, 3] to luma and chroma planes [B, 3, H, W], with mid-gray at zero."""
    planes = [sum(w * (image[..., c] - 0.5) for c, w in enumerate(row)) for row in OPPONENT_BASIS]
    return jnp.stack(planes, 1)


def opponent_to_rgb(planes: Array) -> Array:
    channels = [sum(w * planes[:, c] for c, w in enumerate(row)) for row in OPPONENT_BASIS.T]
    return jnp.stack(channels, -1) + 0.5
