import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from acnn_jax import AdaptiveConv, ConditionedConv, adapt
from acnn_jax.storage import run_config
from acnn_jax.training.optimizer import create_optimizer, get_hidden_kernel_mask


def test_preconditioner_equals_change_of_coordinates():
    matrix, target = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
    config = run_config.add_defaults(ConfigDict({"optimizer": {"learning_rate": 0.1}})).optimizer

    def transform(tree):
        return {"weights": matrix @ tree["weights"]}

    def compute_loss(params):
        return ((params["weights"] - target) ** 2).sum()

    def run_optimizer(loss, optimizer):
        params = {"weights": np.zeros((3, 3), np.float32)}
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for _ in range(5):
            updates, state = update(jax.grad(loss)(params), state, params)
            params = optax.apply_updates(params, updates)
        return params

    expected = transform(
        run_optimizer(lambda u: compute_loss(transform(u)), create_optimizer(config, 5))
    )
    actual = run_optimizer(compute_loss, create_optimizer(config, 5, transform))
    np.testing.assert_allclose(actual["weights"], expected["weights"], atol=1e-5)


def create_layer_params(form, input_count):
    x, side, key = np.ones((1, 4, input_count), "f"), np.ones((1, 2), "f"), jax.random.key(0)
    if form == "adapt":
        model = nn.Sequential([nn.Conv(32, (3,))])
        return adapt(model, model.init(key, x), x, side, hidden=(16, 16), block_width=8)[1]
    layer = {
        "plain": AdaptiveConv(32, (3,), hidden=(16, 16)),
        "fmn_in_fmn": AdaptiveConv(32, (3,), hidden=(16, 16), blocks=4),
        "film": ConditionedConv(32, (3,), "film", (16, 16)),
    }[form]
    return layer.init(key, x, side)


@pytest.mark.parametrize("form", ["plain", "fmn_in_fmn", "adapt", "film"])
@pytest.mark.parametrize("input_count", [3, 16])
def test_hidden_mask_selects_basis_with_its_kernel(form, input_count):
    mask = flatten_dict(
        get_hidden_kernel_mask(jax.eval_shape(lambda: create_layer_params(form, input_count)))
    )
    expected = ["kernel"] if form == "film" else ["kernel", "kernel_basis"]
    actual = sorted(key[-1] for key, selected in mask.items() if selected)
    assert actual == (expected if input_count == 16 else [])


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_basis_decays_like_its_kernel(name):
    params = jax.tree.map(np.ones_like, create_layer_params("plain", 16))
    rates = {"learning_rate": 0.1, "matrix_learning_rate": 0.1, "weight_decay": 0.5, "warmup": 0.0}
    config = run_config.add_defaults(ConfigDict({"optimizer": rates | {"name": name}}))
    optimizer = create_optimizer(config.optimizer, 10)
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(zeros, optimizer.init(params), params)
    for key, update in flatten_dict(updates["params"]["manifold"], sep="/").items():
        np.testing.assert_allclose(update, -0.05 * (key in ("kernel", "kernel_basis")), rtol=1e-5)
