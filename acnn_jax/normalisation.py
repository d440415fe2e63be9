"""Normalization layers that Flax does not provide."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax
from jaxtyping import Float


def local_response_norm(
    x: Float[Array, "*batch channels"], alpha: float, size: int = 5
) -> Float[Array, "*batch channels"]:
    """Applies local response normalization across channels (Krizhevsky et al., 2012).

    >>> local_response_norm(jnp.ones((1, 1)), alpha=15.0, size=1).round(3).tolist()
    [[0.125]]

    Args:
      x: the channels-last input.
      alpha: the weight of the mean square in the denominator.
      size: the odd number of adjacent channels in the mean. As in Caffe, the channel axis is
        zero-padded.

    Returns:
      `x / (1 + alpha * mean(x ** 2)) ** 0.75`, with the mean over `size` channels.
    """
    channels = np.arange(x.shape[-1])
    band_matrix = (abs(channels[:, None] - channels) <= size // 2) * (alpha / size)
    squares = (x * x).reshape(-1, len(channels))
    energy = jnp.matmul(squares, band_matrix.astype(x.dtype), precision="highest")
    inverse_root = lax.rsqrt(1 + energy.reshape(x.shape))
    return x * inverse_root * jnp.sqrt(inverse_root)


class BatchRenorm(nn.Module):
    """Batch renormalization (Ioffe, 2017), with `nn.BatchNorm`'s variables and without clipping.

    Outputs always use the running statistics, so they are the same in training and in inference.
    In training, gradients also flow through the batch statistics, as in batch normalization, and
    the batch statistics update the running statistics.

    >>> import jax
    >>> y, variables = BatchRenorm().init_with_output(jax.random.key(0), jnp.ones((2, 3)), True)
    >>> y.shape, sorted(variables["batch_stats"])
    ((2, 3), ['mean', 'var'])

    Attributes:
      momentum: the decay rate of the running statistics.
      epsilon: a constant that is added to the variance, to avoid division by zero.
      axis_name: if set, the batch statistics are averaged over the devices on this axis.
    """

    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: str | None = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch channels"], use_running_average: bool
    ) -> Float[Array, "*batch channels"]:
        """Normalizes each channel of `x`.

        Args:
          x: the channels-last input.
          use_running_average: True for inference. False for training, which requires the
            `batch_stats` collection to be mutable.

        Returns:
          The normalized input, after the learned scale and bias.
        """
        shape = x.shape[-1:]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, var = running_mean.value, running_var.value
        gain, shift = lax.rsqrt(var + self.epsilon), jnp.zeros(shape)
        center = mean
        if not use_running_average:
            center, batch_var = self._compute_moments(x)
            batch_std = jnp.sqrt(batch_var + self.epsilon)
            shift = lax.stop_gradient((center - mean) * gain)
            gain = lax.stop_gradient(batch_std * gain) / batch_std
            # The variance about the running mean includes the between-batch variance.
            running_var.value += (1 - self.momentum) * (batch_var + (center - mean) ** 2 - var)
            running_mean.value += (1 - self.momentum) * (center - mean)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        slope, offset = scale * gain, scale * (shift - center * gain) + bias
        y: Array = x * lax.broadcast_to_rank(slope, x.ndim) + lax.broadcast_to_rank(offset, x.ndim)
        return y

    def _compute_moments(self, x: Array) -> tuple[Array, Array]:
        axes = tuple(range(x.ndim - 1))
        mean, mean_square = x.mean(axes), (x * x).mean(axes)
        if self.axis_name is not None:
            mean, mean_square = lax.pmean((mean, mean_square), self.axis_name)
        return mean, jnp.maximum(mean_square - mean**2, 0)
