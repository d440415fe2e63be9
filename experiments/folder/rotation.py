"""Weight sharing across the angles of a side column that is the image's rotation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Float

from acnn_jax.data.decoding import Pixels


def undo_rotation(
    images: Float[Array, "B H W C"], phasors: Float[Array, "B 2"]
) -> Float[Array, "B H W C"]:
    """Resamples images upright, bilinearly, about their centers.

    A convolution of the result equals one whose kernel and sampling grid rotate with the image.

    Args:
      images: each rotated counterclockwise by an angle a.
      phasors: a positive multiple of (cos a, sin a), as `SideEncoding` encodes a cyclic value.
    """
    center = (np.array(images.shape[1:3], np.float32) - 1) / 2
    y, x = np.indices(images.shape[1:3], np.float32) - center[:, None, None]

    def resample(plane: Array, angle: Array) -> Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        coordinates = [center[0] + cos * y - sin * x, center[1] + sin * y + cos * x]
        resampled: Array = map_coordinates(plane, coordinates, order=1, mode="nearest")
        return resampled

    angles = jnp.arctan2(phasors[:, 1], phasors[:, 0])
    return jax.vmap(jax.vmap(resample, (-1, None), -1))(images, angles)


def pad_to_square(pixels: Pixels) -> Pixels:
    """Pads the shorter axis with its edges. Resizing it instead would distort angles."""
    deficits = [max(pixels.shape[:2]) - size for size in pixels.shape[:2]]
    return np.pad(pixels, [*((n // 2, n - n // 2) for n in deficits), (0, 0)], "edge")
