import jax
import numpy as np
import pytest
from flax import linen as nn
from ml_collections import ConfigDict

from acnn_jax import (
    AdaptiveConv,
    AdaptiveConvTranspose,
    ConditionedConv,
    SideEncoding,
    UsageError,
    adapt,
    append_side,
)
from acnn_jax.storage import run_config

KEY, X = jax.random.key(0), np.ones((3, 4, 4, 2), np.float32)
CAMERAS = SideEncoding.fit({"camera": ["1", "2", "3"]})
LAYERS = [
    AdaptiveConvTranspose(2, (3, 3)),
    *(ConditionedConv(2, (3, 3), mode) for mode in ("adaptive", "film", "channels")),
]


@pytest.mark.parametrize("convert", [list, np.array])
def test_numeric_looking_labels_are_encoded_as_labels(convert):
    assert CAMERAS.encode(convert([["1"], ["2"], ["3"]])).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("value", "message"),
    [("7", "no camera '7'"), (7, "index below 3"), (0.5, "index below 3"), (1, "label or its")],
)
def test_invalid_or_ambiguous_category_is_refused(value, message):
    with pytest.raises(UsageError, match=message):
        CAMERAS.encode([[value]])


def test_rows_mix_labels_and_numbers():
    encoding = SideEncoding.fit({"camera": ["a", "b"], "height": np.array([1, 3], object)})
    np.testing.assert_allclose(encoding.encode([["b", 3]]), [[-(0.5**0.5), 0.5**0.5, 1]])


def test_one_column_values_are_encoded_as_rows():
    encoding = SideEncoding.fit({"height": [10, 30]})
    assert encoding.encode([10, 20, 30]).tolist() == [[-1], [0], [1]]
    assert encoding.encode(encoding.row({"height": 30})).tolist() == [1]


@pytest.mark.parametrize(("values", "periods"), [(["a", None], {}), (["1", "2"], {"x": 24})])
def test_inconsistent_training_values_are_refused(values, periods):
    with pytest.raises(UsageError, match="'x'"):
        SideEncoding.fit({"x": values}, periods)


@pytest.mark.parametrize("layer", LAYERS)
def test_side_of_batch_length_is_refused_only_at_initialization(layer):
    with pytest.raises(UsageError, match=r"\[B, 1\].*\[1, Z\]"):
        jax.eval_shape(layer.init, KEY, X, np.zeros(3))
    variables = jax.eval_shape(layer.init, KEY, X, np.zeros((1, 3)))
    assert jax.eval_shape(layer.apply, variables, X, np.zeros(3)).shape == X.shape


def test_functions_refuse_side_of_batch_length():
    variables = {"params": {"kernel": np.ones((1, 1, 2, 2), "f"), "bias": np.ones(2, "f")}}
    with pytest.raises(UsageError, match="ambiguous"):
        adapt(nn.Conv(2, (1, 1)), variables, X, np.zeros(3))
    with pytest.raises(UsageError, match="ambiguous"):
        append_side(X, np.zeros(3))


@pytest.mark.parametrize("layer_class", [AdaptiveConv, AdaptiveConvTranspose])
def test_arguments_after_kernel_size_are_keyword_only(layer_class):
    with pytest.raises(TypeError, match="positional arguments"):
        layer_class(4, (3, 3), (2, 2))


@pytest.mark.parametrize(
    "stored",
    [{"optimizer": {"learning_rte": 1}}, {"estimator": {"optimizer": {"learning_rte": 1}}}],
)
def test_unknown_optimizer_key_is_refused_except_in_stored_run(stored):
    config = run_config.add_defaults(ConfigDict(stored))
    with pytest.raises(UsageError, match=r"optimizer\.learning_rte is not a key.*learning_rate"):
        run_config.validate_config(config)
    restored = run_config.deserialize_config(stored)
    run_config.validate_config(restored)
    assert not run_config.describe_differences(config.to_dict(), restored.to_dict())
