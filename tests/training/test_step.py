"""The step and the evaluation give the same result however the batch is divided."""

import chex
import jax
import numpy as np
import optax
import pytest
from acnn_jax.experiments.commands.configs import load_task
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from acnn_jax import experiments
from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.runtime import sharding
from acnn_jax.training.evaluator import Evaluator, summarize_metrics
from acnn_jax.training.optimizer import create_optimizer
from acnn_jax.training.step import create_train_state, create_train_step


def create_mesh(device_count):
    return Mesh(np.array(jax.devices()[:device_count]), (sharding.BATCH_AXIS,))


@pytest.mark.parametrize(
    ("device_count", "micro_batch_size", "norm"), [(1, 0, False), (4, 3, False), (4, 2, True)]
)
def test_step_applies_full_batch_gradient(toy, device_count, micro_batch_size, norm):
    config = experiments.load_config(
        toy, {"micro_batch_size": micro_batch_size, "model.dropout": 0.0, "model.norm": norm}
    )
    task, mesh = load_task(config, toy), create_mesh(device_count)
    data = task.load_data("")
    batch = create_training_batch_fn(data.train, data.side, 32, 0)(0)
    state = create_train_state(task, config, batch)
    state = state.replace(tx=optax.sgd(1.0), opt_state=optax.sgd(1.0).init(state.params))

    def compute_full_batch_loss(params):
        def apply_model(image, side):
            variables = state.variables | {"params": params}
            return task.model.apply(variables, image, side, train=True, mutable=["batch_stats"])

        y, updates = jax.vmap(apply_model, axis_name=sharding.BATCH_AXIS)(
            batch["image"][None], batch["side"][None]
        )
        return task.loss(y[0], batch).mean(), jax.tree.map(lambda s: s[0], updates["batch_stats"])

    (loss, stats), grads = jax.jit(jax.value_and_grad(compute_full_batch_loss, has_aux=True))(
        state.params
    )
    expected = jax.device_get((loss, jax.tree.map(np.subtract, state.params, grads), stats))
    state = sharding.put_on_mesh(state, mesh, sharding.REPLICATED)
    state, loss = create_train_step(task, config, mesh)(
        state, sharding.put_on_mesh(batch, mesh, sharding.SHARDED)
    )
    chex.assert_trees_all_close((loss, state.params, state.batch_stats), expected, atol=1e-4)


def test_bfloat16_step_approximates_float32_step_with_float32_weights(toy):
    def take_step(dtype):
        config = experiments.load_config(toy, {"compute_dtype": dtype, "model.dropout": 0.0})
        task = load_task(config, toy)
        data = task.load_data("")
        batch = create_training_batch_fn(data.train, data.side, 32, 0)(0)
        state = create_train_state(task, config, batch)
        state = state.replace(tx=optax.sgd(1.0), opt_state=optax.sgd(1.0).init(state.params))
        before = ravel_pytree(state.params)[0]
        state, loss = create_train_step(task, config, create_mesh(2))(jax.device_get(state), batch)
        assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype("float32")}
        return float(loss), ravel_pytree(jax.device_get(state.params))[0] - before

    (expected_loss, expected), (actual_loss, actual) = map(take_step, ("float32", "bfloat16"))
    assert actual_loss == pytest.approx(expected_loss, rel=0.02)
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize("device_count", [1, 2, 4])
def test_evaluator_scores_each_sample_once(toy, finished, device_count):
    config = experiments.load_config(toy, {"batch_size": 128, "micro_batch_size": 16})
    test = finished.task.load_data("").test
    scores, sides = Evaluator(finished.task, config, finished.side, create_mesh(device_count))(
        finished.variables, test
    )
    np.testing.assert_array_equal(scores["id"], np.arange(1001))
    is_low_gain = test.arrays["side"][:, 0] == 1
    errors = (
        finished(test.arrays["image"][is_low_gain], {"gain": 1})
        - test.arrays["target"][is_low_gain]
    ) ** 2
    groups = summarize_metrics(scores, sides, finished.side, finished.task.evaluation)["by_side"][
        "gain"
    ]
    assert list(groups) == ["1", "3"]
    assert groups["1"]["loss"] == pytest.approx(errors.mean(), rel=1e-4)


def test_muon_orthogonalizes_only_hidden_kernels(toy):
    config = experiments.load_config(toy, {"optimizer.name": "muon", "optimizer.warmup": 0.0})
    rng = np.random.default_rng(0)
    grads = {
        "hidden": {"kernel": rng.normal(size=(3, 3, 16, 20)).astype("f")},
        "first": {"kernel": rng.normal(size=(3, 3, 1, 20)).astype("f")},
    }
    optimizer = create_optimizer(config.optimizer, 10)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
    singular_values = np.linalg.svdvals(updates["hidden"]["kernel"].reshape(-1, 20))
    np.testing.assert_allclose(singular_values, config.optimizer.matrix_learning_rate, rtol=0.35)
    adam = -config.optimizer.learning_rate * np.sign(grads["first"]["kernel"])
    np.testing.assert_allclose(updates["first"]["kernel"], adam, rtol=1e-3)
