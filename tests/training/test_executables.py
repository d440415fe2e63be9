import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from acnn_jax import experiments
from acnn_jax.training import loop
from acnn_jax.training.executables import jit_shared


@pytest.fixture
def list_compilations(caplog):
    """Lists JAX's compilations, including those that its persistent cache serves."""
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield lambda: [text for text in caplog.messages if "Finished XLA compilation" in text]


@pytest.mark.slow
def test_second_seed_compiles_nothing_and_equals_unshared_run(
    toy, tmp_path, list_compilations, monkeypatch
):
    overrides = {"steps": 3, "model.dropout": 0.37}  # No other test compiles this step.
    first = experiments.train(toy, tmp_path / "first", overrides | {"seed": 1})
    first.evaluate(split="validation")
    compilations = list_compilations()
    assert any("train_step" in text for text in compilations)

    second = experiments.train(toy, tmp_path / "second", overrides | {"seed": 2})
    second.evaluate(split="validation")
    assert list_compilations() == compilations

    # The reference step has the seed as a constant.
    monkeypatch.setattr(loop, "jit_shared", lambda step, **_: lambda *args: step(*args[:2]))
    expected = experiments.train(toy, tmp_path / "expected", overrides | {"seed": 2})
    chex.assert_trees_all_equal(second.variables, expected.variables)


@pytest.mark.parametrize("size", [1, 2000])  # JAX embeds small constants and hoists large ones.
@pytest.mark.parametrize("is_nested", [False, True])
def test_programs_with_different_constants_are_not_shared(size, is_nested):
    def create_function(constant):
        def add_constant(x):
            return x + constant

        inner = jax.jit(add_constant) if is_nested else add_constant
        return jit_shared(lambda x: inner(x).sum())

    zeros = np.zeros(size, np.float32)
    assert [create_function(zeros + value)(zeros) for value in (1, 2)] == [size, 2 * size]


def test_programs_with_different_callbacks_are_not_shared():
    def create_function(value):
        return jit_shared(lambda x: jax.pure_callback(lambda y: y + value, x, x))

    assert [create_function(value)(jnp.float32(0)) for value in (1, 2)] == [1, 2]


def test_programs_that_read_different_arguments_are_not_shared():
    functions = [jit_shared(lambda a, b: -a), jit_shared(lambda a, b: -b)]
    assert [function(np.float32(1), np.float32(2)) for function in functions] == [-1, -2]


def test_outputs_follow_input_shape_and_device():
    for device in jax.devices()[:2]:
        negate = jit_shared(lambda x: -x)
        for size in (2, 3):
            output = negate(jax.device_put(np.ones(size, np.float32), device))
            assert output.tolist() == [-1] * size
            assert output.devices() == {device}
