"""The training loop of every experiment.

Batches, random keys and the schedule are functions of the step, so a checkpoint of the train state
is enough to resume exactly. Every process runs the loop, and the primary one writes the files.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ..data.batching import create_training_batch_fn, iterate_training_batches, stack_batches
from ..data.shuffled import shuffle_side_values
from ..data.sources import Dataset
from ..errors import DivergenceError, Preempted, UsageError
from ..paths import AnyPath, parse_path
from ..runtime import sharding
from ..runtime.distributed import broadcast_from_primary, is_primary_process, watch_preemption
from ..storage.metric_writer import MetricWriter
from ..storage.run_config import add_defaults, validate_config
from ..storage.run_data import load_training_data
from ..storage.run_directory import RunDirectory
from ..task import FitFn, Task
from .evaluator import Evaluator, compute_means
from .executables import jit_shared
from .monitoring import Monitor, open_monitor
from .recorder import NullRecorder, Recorder, TrainingRecorder
from .step import TrainState, create_key_data, create_train_state, create_train_step

_ACCELERATOR_STEPS_PER_DISPATCH = 10
_log = logging.getLogger(__name__)


def train_task(task: Task, config: ConfigDict, workdir: str | AnyPath) -> RunDirectory:
    """Trains `task`, and its estimator if it has one, resuming any run in `workdir`."""
    config = add_defaults(config)
    validate_config(config)
    run = RunDirectory(parse_path(workdir, "workdir"))
    data = load_training_data(task, config, run)
    task = task.specialize_to(data.info)
    _train_model(task, config, shuffle_side_values(data) if config.shuffle_side else data, run)
    if task.estimator is not None:
        inherited = {"seed": config.seed, "micro_batch_size": config.micro_batch_size}
        estimator_config = add_defaults(ConfigDict(inherited | dict(config.get("estimator", {}))))
        _train_model(task.estimator, estimator_config, data, run.estimator)
    return run


def _train_model(task: Task, config: ConfigDict, data: Dataset, run: RunDirectory) -> None:
    if task.fit is not None:
        _fit_directly(task.fit, config, data, run)
        return
    # Build the model before the directory, so that an invalid config leaves no files.
    mesh = sharding.create_global_mesh(config.batch_size)
    state = _initialize_state(task, config, data, run)
    with _lock_run(run, config, data, mesh, bool(task.training.create_optimizer)) as finished:
        if finished:
            return
        recorder: Recorder = (
            TrainingRecorder(run, task, config, state)
            if is_primary_process()
            else NullRecorder(state)
        )
        with contextlib.closing(recorder), open_monitor(task, config, run) as monitor:
            state = _run_steps(task, config, data, mesh, recorder, monitor)
            recorder.save_weights(state, use_best=len(data.validation) > 0)


def _fit_directly(fit: FitFn, config: ConfigDict, data: Dataset, run: RunDirectory) -> None:
    with _lock_run(run, config, data, sharding.create_local_mesh(config.batch_size)) as finished:
        if not finished and is_primary_process():
            start_time = time.perf_counter()
            variables = fit(config, data)
            seconds = round(time.perf_counter() - start_time, 2)
            with contextlib.closing(MetricWriter(run, 0)) as writer:
                writer.write({"step": config.steps, "seconds": seconds})
            run.save_weights(variables)


@contextlib.contextmanager
def _lock_run(
    run: RunDirectory,
    config: ConfigDict,
    data: Dataset,
    mesh: Mesh,
    has_custom_optimizer: bool = False,
) -> Iterator[bool]:
    """Locks the run directory, and yields whether its training has already finished."""
    with contextlib.ExitStack() as stack:
        if is_primary_process():
            hardware = sharding.describe_hardware(mesh)
            stack.enter_context(
                run.lock_and_initialize(config, data, hardware, has_custom_optimizer)
            )
        has_weights = is_primary_process() and run.weights_file.exists()
        if finished := bool(broadcast_from_primary(has_weights)):
            _log.info("%s has finished training.", run.path)
        yield finished
    broadcast_from_primary(True)  # A barrier: the other processes wait for the weights file.


def _initialize_state(
    task: Task, config: ConfigDict, data: Dataset, run: RunDirectory
) -> TrainState:
    example_batch = create_training_batch_fn(data.train, data.side, 1, config.seed)(0)
    state = create_train_state(task, config, example_batch)
    if not is_primary_process() or run.weights_file.exists():
        return state
    parent = RunDirectory(parse_path(config.init_from, "config.init_from"))
    if config.init_from and (parent.path.exists() or not run.has_progress()):
        return _load_weights(state, parent)
    # Also when resuming, because a run whose checkpoints are all damaged restarts from this state.
    initialize = task.training.initialize_variables
    return (
        state.replace_initial_variables(initialize(state.variables, data)) if initialize else state
    )


def _run_steps(
    task: Task, config: ConfigDict, data: Dataset, mesh: Mesh, recorder: Recorder, monitor: Monitor
) -> TrainState:
    """Runs the remaining steps. Between two logged steps, the host never blocks an accelerator."""
    state: TrainState = broadcast_from_primary(recorder.initial_state)
    saved_step = step = int(state.step)
    intervals = config.log_every, config.evaluate_every, config.checkpoint_every
    on_cpu = jax.default_backend() == "cpu"
    requested_steps = config.steps_per_dispatch or (
        1 if on_cpu else _ACCELERATOR_STEPS_PER_DISPATCH
    )
    steps_per_dispatch = math.gcd(requested_steps, *intervals, step, config.steps)
    shards = sharding.get_shard_assignment(mesh, config.input_shards)
    batches = iterate_training_batches(
        data.train, data.side, config.batch_size, config.seed, range(step, config.steps), shards
    )
    train_step = jit_shared(
        create_train_step(task, config, mesh, steps_per_dispatch), donate_argnums=0
    )
    key_data = sharding.put_on_mesh(create_key_data(config.seed), mesh, sharding.REPLICATED)
    evaluator = Evaluator(task, config, data.side, mesh)
    state, losses = sharding.put_on_mesh(state, mesh, sharding.REPLICATED), list[jax.Array]()
    with watch_preemption() as is_preempted:
        for batch in stack_batches(batches, steps_per_dispatch):
            batch = sharding.put_on_mesh(batch, mesh, sharding.SHARDED)
            if losses and on_cpu:
                # CPU devices share a thread pool, so queued steps can deadlock the all-reduce.
                losses[-1].block_until_ready()
            monitor.start_dispatch(step, steps_per_dispatch, state)
            state, loss = train_step(state, batch, key_data)
            losses.append(loss)
            step += steps_per_dispatch
            recorder.advance_progress(steps_per_dispatch)
            log, validate, save = (step % n == 0 or step == config.steps for n in intervals)
            stop = is_preempted()
            if not (log or validate or save or stop):
                continue
            loss_values = np.ravel(jax.device_get(losses))
            _check_finite(
                loss_values, state if validate or save or stop else None, step, saved_step
            )
            row = {"step": step, "train/loss": float(loss_values.mean())}
            losses, saved_step = [], step if save else saved_step
            if validate and len(data.validation):
                means = compute_means(evaluator(state.variables, data.validation)[0])
                row |= {f"validation/{name}": value for name, value in means.items()}
            monitor.write_metrics(row)
            recorder.record_step(row, state, save or stop)
            if stop:
                raise Preempted(step)
        if is_preempted():  # The signal arrived during the last validation or checkpoint.
            raise Preempted(step)
    return state


def _check_finite(losses: np.ndarray, state: TrainState | None, step: int, saved_step: int) -> None:
    """Raises `DivergenceError` unless the losses up to `step`, and any state, are finite."""
    finite = np.isfinite(losses)
    finite[-1] &= state is None or state.is_finite()
    if not finite.all():
        checkpoint_status = (
            f"The checkpoint of step {saved_step} is kept."
            if saved_step
            else "No checkpoint was saved."
        )
        raise DivergenceError(
            "The loss or the weights became NaN or infinite at step "
            f"{step - len(losses) + 1 + finite.argmin()}. {checkpoint_status} "
            "Try a lower learning rate."
        )


def _load_weights(state: TrainState, run: RunDirectory) -> TrainState:
    run.read_manifest()  # Raises for a path that is not a run directory.
    weights = run.read_weights()
    variables = {name: weights.get(name, {}) for name in state.variables}
    if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, state.variables):
        raise UsageError(f"config.init_from: {run.path} holds the weights of a different network.")
    return state.replace_initial_variables(variables)
