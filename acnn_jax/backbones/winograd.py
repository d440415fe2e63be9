"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Polynomials are multiplied by evaluation, pointwise multiplication and interpolation. Correlation is
the transpose: y = A [(G kernel) * (B tile)] along each axis, for 6-pixel tiles that overlap by 2.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import NDArray

from ..convolution.chunks import find_largest_divisor

# The sixth point is infinity. This choice keeps rounding errors near 1e-6.
_INTERPOLATION_POINTS = np.array([0, 1, -1, 0.5, -2])
_OUTPUT_TILE_SIZE, _INPUT_TILE_SIZE = 4, 6
_TILES_PER_CHUNK = 256


def _create_vandermonde_matrix(term_count: int) -> NDArray[np.float64]:
    finite_rows = np.vander(_INTERPOLATION_POINTS, term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


_A, _G, _B = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (
        _create_vandermonde_matrix(_OUTPUT_TILE_SIZE).T,
        _create_vandermonde_matrix(3),
        np.linalg.inv(_create_vandermonde_matrix(_INPUT_TILE_SIZE)).T,
    )
)


def winograd_conv(
    x: Float[Array, "B H W C"], kernel: Float[Array | np.ndarray, "3 3 C O"]
) -> Float[Array, "B H W O"]:
    """Convolves `x` with `kernel`, with stride 1 and SAME padding."""
    batch_size, height, width, channel_count = x.shape
    tile_size = _OUTPUT_TILE_SIZE
    row_count, column_count = -(-height // tile_size), -(-width // tile_size)
    padded_height, padded_width = tile_size * row_count, tile_size * column_count
    transformed_kernel = (_G @ kernel.reshape(9, -1)).reshape(len(_G), channel_count, -1)

    def convolve_chunk(x: Array) -> Array:
        padding = (1, padded_height + 1 - height), (1, padded_width + 1 - width)
        x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
        tiles = jnp.stack(
            [
                x[:, i::tile_size, j::tile_size][:, :row_count, :column_count].ravel()
                for i, j in np.ndindex(_INPUT_TILE_SIZE, _INPUT_TILE_SIZE)
            ]
        )
        products = jnp.matmul(_B, tiles).reshape(len(_B), -1, channel_count) @ transformed_kernel
        y = _A @ lax.collapse(products, 1)
        y = y.reshape(tile_size, tile_size, len(x), row_count, column_count, -1)
        y = y.transpose(2, 3, 0, 4, 1, 5).reshape(len(x), padded_height, padded_width, -1)
        return jnp.asarray(y[:, :height, :width])

    chunk_size = find_largest_divisor(
        batch_size, max(_TILES_PER_CHUNK // (row_count * column_count), 1)
    )
    return lax.collapse(lax.map(convolve_chunk, x.reshape(-1, chunk_size, *x.shape[1:])), 0, 2)
