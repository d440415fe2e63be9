"""Fused ReLU and max pooling, with a gradient that is fast on a CPU."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

_WINDOW_SIZE = 4  # Pixels in a 2x2 window. As an index, it selects none of them.


@jax.custom_jvp
def relu_max_pool(x: Float[Array, "B H W C"]) -> Float[Array, "B H//2 W//2 C"]:
    """Computes `nn.max_pool(nn.relu(x), (2, 2), (2, 2))`. The first maximum gets the gradient."""
    top_left, top_right, bottom_left, bottom_right = _get_window_corners(x)
    top, bottom = jnp.maximum(top_left, top_right), jnp.maximum(bottom_left, bottom_right)
    return jnp.maximum(jnp.maximum(top, bottom), 0)


@relu_max_pool.defjvp
def _compute_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    y = relu_max_pool(x)
    squared_argmax = jnp.full_like(y, _WINDOW_SIZE**2)
    for index, corner in reversed(list(enumerate(_get_window_corners(x)))):
        squared_argmax = jnp.where(corner == y, index**2, squared_argmax)
    # XLA materializes the result of a square root. It would recompute a cheaper expression in every
    # consumer, along with any convolution that is fused into it.
    argmax = jnp.sqrt(jax.lax.stop_gradient(jnp.where(y > 0, squared_argmax, _WINDOW_SIZE**2)))
    indices = jnp.arange(_WINDOW_SIZE, dtype=y.dtype).reshape(1, 1, 2, 1, 2, 1)
    is_argmax = abs(argmax[:, :, None, :, None] - indices) < 0.5
    return y, jnp.where(is_argmax, _split_into_windows(dx), 0).sum((2, 4))


def _split_into_windows(x: Array) -> Array:
    batch_size, height, width, channels = x.shape
    cropped = x[:, : height // 2 * 2, : width // 2 * 2]
    # On an explicit mesh, JAX infers the sharding of a reshape only if it splits one axis.
    row_pairs = cropped.reshape(batch_size, height // 2, 2, *cropped.shape[2:])
    return row_pairs.reshape(batch_size, height // 2, 2, width // 2, 2, channels)


def _get_window_corners(x: Array) -> list[Array]:
    return [_split_into_windows(x)[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]
