"""The train state and one data-parallel training step."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from flax.training import train_state
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from ..convolution.chunks import find_largest_divisor
from ..data.sources import Batch
from ..runtime.sharding import BATCH_AXIS, REPLICATED, SHARDED
from ..task import Task
from ..variables import Params, Variables
from .executables import jit_shared
from .optimizer import create_optimizer
from .precision import use_compute_dtype

type BatchStats = dict[str, Any]


class TrainState(train_state.TrainState):
    batch_stats: BatchStats

    @property
    def variables(self) -> Variables:
        """The variables that are validated and saved."""
        return {"params": self.params, "batch_stats": self.batch_stats}

    def replace_initial_variables(self, variables: Variables) -> Self:
        """Also reinitializes the optimizer, whose state may depend on the initial parameters."""
        state = self.replace(**variables)
        return state.replace(opt_state=jit_shared(self.tx.init)(state.params))

    def is_finite(self) -> bool:
        """Checks every array. The optimizer's scalars, such as a best loss, may be infinite."""
        others, opt_state = jax.device_get((self.replace(opt_state=None), self.opt_state))
        arrays = jax.tree.leaves(others) + [x for x in jax.tree.leaves(opt_state) if np.ndim(x)]
        return all(np.isfinite(array).all() for array in arrays)

    def advance(self, grads: Params, batch_stats: BatchStats, **extra_args: object) -> Self:
        """Takes an optimizer step. `extra_args` go to an optimizer that accepts them."""
        update = optax.with_extra_args_support(self.tx).update
        updates, opt_state = update(grads, self.opt_state, self.params, **extra_args)
        return self.replace(
            step=self.step + 1,
            params=optax.apply_updates(self.params, updates),
            opt_state=opt_state,
            batch_stats=batch_stats,
        )


class AveragedTrainState(TrainState):
    """Adds an exponential moving average of the variables, with Adam's bias correction.

    After t steps, those of step i have a weight proportional to `decay ** (t - i)`, for i >= 1.
    """

    average: Variables
    decay: float = struct.field(pytree_node=False)

    @property
    def variables(self) -> Variables:
        return self.average

    def advance(self, grads: Params, batch_stats: BatchStats, **extra_args: object) -> Self:
        state = super().advance(grads, batch_stats, **extra_args)
        rate = math.log(self.decay)
        old_weight = self.decay * jnp.expm1(rate * self.step) / jnp.expm1(rate * state.step)
        average = jax.tree.map(
            lambda new, old: (new + old_weight * (old - new)).astype(old.dtype),
            {"params": state.params, "batch_stats": state.batch_stats},
            self.average,
        )
        return state.replace(average=average)


def create_train_state(task: Task, config: ConfigDict, batch: Batch) -> TrainState:
    hooks = task.training
    optimizer = create_optimizer(
        config.optimizer, config.steps, hooks.precondition_updates, hooks.create_optimizer
    )

    # This runs once, and optimizing its random draws would take far longer than running them.
    @functools.partial(jit_shared, compiler_options={"xla_backend_optimization_level": 0})
    def initialize(key: Array, image: Array, side: Array) -> Any:
        initial = task.model.init(key, image, side, train=False)
        variables = {"params": initial["params"], "batch_stats": initial.get("batch_stats", {})}
        create: Callable[..., TrainState] = TrainState.create
        if decay := config.optimizer.ema_decay:
            create = functools.partial(AveragedTrainState.create, average=variables, decay=decay)
        state = create(apply_fn=task.model.apply, tx=optimizer, **variables)
        return state.replace(step=jnp.zeros((), jnp.int32))

    key = jax.random.key(config.seed)
    state: TrainState = initialize(key, batch["image"][:1], batch["side"][:1])
    return state


def create_key_data(seed: int) -> np.ndarray:
    """Returns the raw data of the random key of `seed`, for the train step."""
    return np.asarray(jax.random.key_data(jax.random.key(seed)))


def create_train_step(
    task: Task, config: ConfigDict, mesh: Mesh, steps_per_dispatch: int = 1
) -> Callable[..., tuple[TrainState, Array]]:
    """Returns a compiled function from a state, which is donated, and a batch to a state and loss.

    With `steps_per_dispatch` above 1, it takes that many steps on batches [B, steps, ...]. An
    optional third argument, from `create_key_data`, seeds dropout. Without it, `config.seed` is a
    constant of the compiled program.
    """
    default_key_data = create_key_data(config.seed)

    def compute_loss(
        params: Params, stats: BatchStats, batch: Batch, key: Array
    ) -> tuple[Array, BatchStats]:
        with use_compute_dtype(config.compute_dtype):
            outputs, updates = task.model.apply(
                {"params": params, "batch_stats": stats},
                batch["image"],
                batch["side"],
                train=True,
                rngs={"dropout": key},
                mutable=["batch_stats"],
            )
        return task.loss(outputs, batch).mean(), updates["batch_stats"]

    def take_step(key: Array, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        # `micro_batch_size` is only for speed, so it must not change batch norm's statistics.
        micro_batches = split_micro_batches(
            batch, config.accumulation_steps, 0 if state.batch_stats else config.micro_batch_size
        )
        micro_batch_count = len(micro_batches["image"])
        step_key = jax.random.fold_in(key, state.step)
        device_key = jax.random.fold_in(step_key, lax.axis_index(BATCH_AXIS))
        keys = jax.random.split(device_key, micro_batch_count)
        # With weights marked as varying, gradients are all-reduced once, not per micro-batch.
        params, stats = lax.pcast((state.params, state.batch_stats), BATCH_AXIS, to="varying")
        compute_gradients = functools.partial(
            jax.value_and_grad(compute_loss, has_aux=True), params, stats
        )

        def accumulate(
            total: Params, inputs: tuple[Batch, Array]
        ) -> tuple[Params, tuple[Array, BatchStats]]:
            loss_and_stats, grads = compute_gradients(*inputs)
            return optax.tree.add_scale(total, 1 / micro_batch_count, grads), loss_and_stats

        def compute_value(trial_params: Params) -> Array:
            """Returns the loss of the whole batch, for an optimizer with a line search."""
            varying_params = lax.pcast(trial_params, BATCH_AXIS, to="varying")
            losses, _ = lax.map(
                lambda inputs: compute_loss(varying_params, stats, *inputs), (micro_batches, keys)
            )
            value: Array = lax.pmean(losses.mean(), BATCH_AXIS)
            return value

        grads, results = lax.scan(accumulate, optax.tree.zeros_like(params), (micro_batches, keys))
        means = jax.tree.map(lambda x: x.mean(0), results)
        grads, (loss, new_stats) = lax.pmean((grads, means), BATCH_AXIS)
        return state.advance(grads, new_stats, value=loss, grad=grads, value_fn=compute_value), loss

    def take_steps(key: Array, state: TrainState, batches: Batch) -> tuple[TrainState, Array]:
        batches = {name: x.swapaxes(0, 1) for name, x in batches.items()}
        return lax.scan(functools.partial(take_step, key), state, batches)

    sharded_step: Callable[..., tuple[TrainState, Array]] = jax.shard_map(
        take_steps if steps_per_dispatch > 1 else take_step,
        mesh=mesh,
        in_specs=(REPLICATED, REPLICATED, SHARDED),
        out_specs=REPLICATED,
    )

    def train_step(
        state: TrainState, batch: Batch, key_data: ArrayLike = default_key_data
    ) -> tuple[TrainState, Array]:
        return sharded_step(jax.random.wrap_key_data(jnp.asarray(key_data)), state, batch)

    return jax.jit(train_step, donate_argnums=0)


def split_micro_batches(batch: Batch, min_count: int, max_cpu_size: int) -> Batch:
    """Reshapes to [count, size, ...], with at least `min_count` parts, or one for each sample.

    On a CPU, parts of at most `max_cpu_size` samples stay in the cache; 0 sets no limit.
    """
    batch_size = len(batch["image"])
    max_size = max(batch_size // min_count, 1)
    if max_cpu_size and jax.default_backend() == "cpu":
        max_size = min(max_size, max_cpu_size)
    size = find_largest_divisor(batch_size, max_size)
    return {name: x.reshape(batch_size // size, size, *x.shape[1:]) for name, x in batch.items()}
