"""Everything that a run writes while it trains: metrics, progress, checkpoints and weights."""

import logging
import time
from typing import Any, Protocol

import jax
import numpy as np
from ml_collections import ConfigDict

from ..errors import DivergenceError, UsageError
from ..storage.checkpoints import CheckpointStore
from ..storage.metric_writer import MetricWriter
from ..storage.run_directory import RunDirectory
from ..task import Task
from .migrations import convert_train_state
from .progress import ProgressReporter
from .step import TrainState

_log = logging.getLogger(__name__)


class Recorder(Protocol):
    """`initial_state` is the state from which this process continues."""

    initial_state: TrainState

    def advance_progress(self, step_count: int) -> None: ...
    def record_step(self, row: dict[str, Any], state: TrainState, save: bool) -> None: ...
    def save_weights(self, state: TrainState, use_best: bool) -> None: ...
    def close(self) -> None: ...


class NullRecorder:
    """The recorder of every process but the primary one. It writes nothing."""

    def __init__(self, state: TrainState) -> None:
        self.initial_state = jax.device_get(state)

    def advance_progress(self, step_count: int) -> None:
        pass

    def record_step(self, row: dict[str, Any], state: TrainState, save: bool) -> None:
        pass

    def save_weights(self, state: TrainState, use_best: bool) -> None:
        pass

    def close(self) -> None:
        pass


class TrainingRecorder:
    """The primary process' recorder. It restores the latest checkpoint, if there is one."""

    def __init__(
        self, run: RunDirectory, task: Task, config: ConfigDict, state: TrainState
    ) -> None:
        self._run, self._task = run, task
        self._latest_store = CheckpointStore(run.checkpoints_directory / "latest")
        self._best_store = CheckpointStore(run.checkpoints_directory / "best")
        self.initial_state = self._latest_store.restore(state, convert_train_state)
        self._best: dict[str, Any] = self._best_store.restore(
            {"variables": state.variables, "cost": np.array(np.inf)}
        )
        if start_step := self._latest_store.latest_step:
            _log.info("Resuming %s from step %d.", run.path, start_step)
        self._writer = MetricWriter(run, start_step)
        label = "/".join(run.path.parts[-2:])
        self._progress = ProgressReporter(label, config.steps, start_step, config.batch_size)
        rows = self._writer.rows
        self._start_time = time.perf_counter() - (rows[-1]["seconds"] if rows else 0)

    def advance_progress(self, step_count: int) -> None:
        self._progress.advance(step_count)

    def record_step(self, row: dict[str, Any], state: TrainState, save: bool) -> None:
        """Writes a row of metrics, updates the best weights, and with `save` checkpoints."""
        score = row.get(f"validation/{self._task.objective}")
        # Skip steps <= the best checkpoint's step: a resumed run validates them a second time.
        if score is not None and row["step"] > self._best_store.latest_step:
            cost = np.array(-score if self._task.maximise else score)
            if np.isfinite(cost) and cost <= self._best["cost"]:
                self._best = {"variables": jax.tree.map(np.array, state.variables), "cost": cost}
                self._run.lock.verify()
                self._best_store.save(row["step"], self._best)
        self._writer.write(row | {"seconds": round(time.perf_counter() - self._start_time, 2)})
        self._progress.report(row, self._task.objective)
        if save:  # Last, so that all the writes of the steps that resuming skips are complete.
            self._writer.commit()
            self._run.lock.verify()
            self._latest_store.save(row["step"], state)

    def save_weights(self, state: TrainState, use_best: bool) -> None:
        """Finishes the run with the best variables on validation, or with those of `state`."""
        if not use_best:
            self._run.save_weights(state.variables)
            return
        if not (best_step := self._best_store.latest_step):
            raise DivergenceError(f"No weights had a finite validation {self._task.objective}.")
        variables = dict(self._best["variables"])
        if calibrate := self._task.training.calibrate_variables:
            rows = [row for row in self._writer.rows if row["step"] == best_step]
            if not rows:
                raise UsageError(
                    f"{self._run.metrics_file} has no row for step {best_step}, which calibrates "
                    "the best weights. Restore it, or train again in another workdir."
                )
            means = {key.removeprefix("validation/"): x for row in rows for key, x in row.items()}
            variables = calibrate(variables, means)
        self._run.save_weights(variables)

    def close(self) -> None:
        self._progress.close()
        self._writer.close()
