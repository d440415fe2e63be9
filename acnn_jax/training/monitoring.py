"""Optional observers of training: a task's metric writer, and the profiler. Process 0 runs them."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
from ml_collections import ConfigDict

from ..files import write_atomically
from ..runtime.distributed import is_primary_process
from ..storage.run_directory import RunDirectory
from ..task import ScalarWriter, Task

_log = logging.getLogger(__name__)


class Monitor:
    """Forwards metrics to `writer`, and traces the dispatches that overlap `profiled_steps`."""

    def __init__(
        self, run: RunDirectory, writer: ScalarWriter | None, profiled_steps: range
    ) -> None:
        self._run, self._writer, self._profiled_steps = run, writer, profiled_steps
        self._trace: contextlib.ExitStack | None = None

    def start_dispatch(self, step: int, step_count: int, state: object) -> None:
        """Starts or stops the trace, before `step_count` steps from the `state` of `step`."""
        window = self._profiled_steps
        is_profiled = max(step, window.start) < min(step + step_count, window.stop)
        if is_profiled == (self._trace is not None):
            return
        jax.block_until_ready(state)  # Dispatch is asynchronous.
        if is_profiled:
            self._trace = contextlib.ExitStack()
            self._trace.enter_context(_record_trace(self._run))
        else:
            self.stop_trace()

    def stop_trace(self) -> None:
        if self._trace is not None:
            self._trace.close()
            self._trace = None

    def write_metrics(self, row: Mapping[str, float]) -> None:
        if self._writer is not None:
            scalars = {name: value for name, value in row.items() if name != "step"}
            self._writer.write_scalars(int(row["step"]), scalars)


@contextlib.contextmanager
def open_monitor(task: Task, config: ConfigDict, run: RunDirectory) -> Iterator[Monitor]:
    """Yields the run's monitor. Its trace and its writer are closed however training ends."""
    if not is_primary_process():
        yield Monitor(run, None, range(0))
        return
    with contextlib.ExitStack() as stack:
        writer = None
        if create_writer := task.training.create_metric_writer:
            writer = stack.enter_context(contextlib.closing(create_writer(config, str(run.path))))
        start = config.profile_start
        monitor = Monitor(run, writer, range(start, start + config.profile_steps))
        stack.callback(monitor.stop_trace)
        yield monitor


@contextlib.contextmanager
def _record_trace(run: RunDirectory) -> Iterator[None]:
    """Traces to a local directory, and copies the result to the run's, which may be remote."""
    output_directory = run.path / "profile"
    with tempfile.TemporaryDirectory() as local_directory:
        with jax.profiler.trace(local_directory):
            yield
        for path in filter(Path.is_file, Path(local_directory).rglob("*")):
            destination = output_directory / path.relative_to(local_directory).as_posix()
            destination.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(destination, path.read_bytes())
    _log.info("Wrote a profiler trace to %s.", output_directory)
