"""Shows a run's progress, throughput and remaining time."""

import logging
import time
from typing import Any

from rich import progress
from rich.console import Console

_log = logging.getLogger(__name__)


class ProgressReporter:
    """Draws a progress bar on a terminal, and logs a line at each validation."""

    def __init__(self, label: str, steps: int, start_step: int, batch_size: int) -> None:
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            progress.TimeRemainingColumn(),
            console=console,
            refresh_per_second=2,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task_id = self._bar.add_task(label, total=steps, completed=start_step, status="")
        self._label, self._steps, self._start_step, self._batch_size = (
            label,
            steps,
            start_step,
            batch_size,
        )
        self._start_time = time.perf_counter()
        self._bar.start()

    def advance(self, steps: int) -> None:
        self._bar.advance(self._task_id, steps)

    def report(self, row: dict[str, Any], objective: str) -> None:
        steps_per_second = (row["step"] - self._start_step) / (
            time.perf_counter() - self._start_time
        )
        status = (
            f"loss {row['train/loss']:.4f}, {steps_per_second * self._batch_size:,.0f} samples/s"
        )
        self._bar.update(self._task_id, status=status)
        if (score := row.get(f"validation/{objective}")) is not None:
            remaining_seconds = (self._steps - row["step"]) / steps_per_second
            _log.info(
                "%s: step %d of %d, %s, %.0f s left, validation %s %.4g",
                self._label,
                row["step"],
                self._steps,
                status,
                remaining_seconds,
                objective,
                score,
            )

    def close(self) -> None:
        self._bar.stop()
