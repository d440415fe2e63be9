import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from acnn_jax import adaptive_conv
from acnn_jax.costs import count_macs

X = np.ones((2, 8, 6, 4), "f")


def test_convolution_macs_equal_output_size_times_fan_in():
    expected = (2 * 4 * 3 * 10) * (3 * 5 * 2)
    layer = nn.Conv(10, (3, 5), 2, feature_group_count=2)
    assert count_macs(layer.apply, jax.eval_shape(layer.init, jax.random.key(0), X), X) == expected
    kernels = np.ones((2, 3, 5, 2, 10), "f")
    assert count_macs(lambda x: adaptive_conv(x, kernels, 2, feature_group_count=2), X) == expected


def test_loop_macs_equal_body_macs_times_trip_count():
    def multiply_repeatedly(x):
        return jax.lax.fori_loop(0, 7, lambda _, x: jax.jit(jnp.matmul)(x, np.eye(4, dtype="f")), x)

    assert count_macs(multiply_repeatedly, X) == 7 * X.size * 4


def test_fft_macs_scale_as_n_log_n():
    x = np.ones((3, 8, 4), "f")
    assert count_macs(lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x)), x) == 2 * 3 * 1.25 * 32 * 5
    assert count_macs(jnp.fft.fft2, x) == 3 * 2.5 * 32 * 5


def test_data_dependent_mac_count_raises_value_error():
    with pytest.raises(ValueError, match="while"):
        count_macs(
            lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x), X[0, :4, 0]
        )
