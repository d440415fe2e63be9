import jax
import numpy as np
import pytest

from acnn_jax import ConditionedConv, FiLM, UsageError, append_side
from acnn_jax.conditioning import CONDITIONING_MODES, expand_conditioning

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((3, 5, 4, 2), np.float32)
SIDE = np.random.default_rng(1).standard_normal((3, 2), np.float32)


def perturb_variables(variables):
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda leaf: leaf + rng.normal(size=leaf.shape).astype("f"), variables)


@pytest.mark.parametrize("side", [SIDE, SIDE[0]])
def test_append_side_adds_constant_channels(side):
    y = np.asarray(append_side(X, side))
    np.testing.assert_array_equal(y[..., :2], X)
    assert y.shape == (3, 5, 4, 4)
    assert (y[..., 2:] == side.reshape(-1, 1, 1, 2)).all()


def test_film_initializes_to_identity_and_is_affine_per_channel():
    y, variables = FiLM().init_with_output(KEY, X, SIDE)
    np.testing.assert_array_equal(y, X)
    variables = perturb_variables(variables)
    shift, scale_plus_shift = (
        FiLM().apply(variables, np.full((3, 1, 1, 2), value, "f"), SIDE) for value in (0, 1)
    )
    np.testing.assert_allclose(
        FiLM().apply(variables, X, SIDE), X * (scale_plus_shift - shift) + shift, atol=1e-5
    )


@pytest.mark.parametrize("conditioning", CONDITIONING_MODES)
def test_output_depends_on_side_unless_mode_is_none(conditioning):
    layer = ConditionedConv(4, (3, 3), conditioning)
    variables = perturb_variables(layer.init(KEY, X, SIDE))
    ignores_side = np.allclose(layer.apply(variables, X, SIDE), layer.apply(variables, X, -SIDE))
    assert ignores_side == (conditioning == "none")


def test_invalid_conditioning_raises_usage_error():
    with pytest.raises(UsageError, match=r"conditioning must be one of .* got 'flim'"):
        ConditionedConv(4, (3, 3), "flim").init(KEY, X, SIDE)


def test_invalid_mode_count_raises_usage_error():
    with pytest.raises(UsageError, match=r"sequence of 3 modes, got \['film', 'none'\]"):
        expand_conditioning(["film", "none"], layer_count=3)
