"""Times several implementations under equal conditions, on a machine with background load."""

import statistics
import time
from collections.abc import Callable, Mapping

type BenchmarkFn = Callable[[], object]
"""A function to time. It must block until its device has finished."""

type Timings = dict[str, dict[str, float]]
"""Milliseconds by case, and then by implementation."""

_ROUND_COUNT = 5
_SECONDS_PER_ROUND = 0.15  # For each implementation.
_SLOW_CALL_SECONDS = 1.0


def measure_median_milliseconds(functions: Mapping[str, BenchmarkFn]) -> dict[str, float]:
    """Times `functions` in round-robin order, so that background load affects all equally.

    An untimed warm-up call compiles each one. A function that takes over a second is timed once.
    """
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for function in functions.values():
        function()
    for _ in range(_ROUND_COUNT):
        for name, function in functions.items():
            if durations[name] and min(durations[name]) > _SLOW_CALL_SECONDS:
                continue
            time.sleep(0.05)  # The previous function's worker threads busy-wait briefly.
            deadline = time.perf_counter() + _SECONDS_PER_ROUND
            while (start_time := time.perf_counter()) < deadline:
                function()
                durations[name].append(time.perf_counter() - start_time)
    return {name: 1000 * statistics.median(seconds) for name, seconds in durations.items()}
