"""Loads a source with the splits that a run directory stores."""

from ml_collections import ConfigDict

from ..data.assignment import EMPTY_HISTORY, SplitHistory, use_split_history
from ..data.sources import Dataset, SplitAssignment
from ..errors import UsageError
from ..paths import parse_path
from ..runtime.distributed import find_differing_processes
from ..task import Task
from .mirror import localize_source
from .replicas import replicate_run
from .run_directory import RunDirectory


def load_with_history(task: Task, source: str, history: SplitHistory) -> Dataset:
    with use_split_history(history):
        return task.load_data(localize_source(source))


def load_training_data(task: Task, config: ConfigDict, run: RunDirectory) -> Dataset:
    """Loads `config.data.source` with the splits of `run`, or else those of `config.init_from`.

    Every process must call this, and only the primary one reads the two run directories.
    """
    source, parent_path = config.data.source, parse_path(config.init_from, "config.init_from")
    if (run := replicate_run(run, include_model=False)).exists():
        data = load_with_history(task, source, SplitHistory(run.read_assignment()))
    elif config.init_from:
        parent = replicate_run(RunDirectory(parent_path), include_model=False)
        data = _load_with_parent_splits(task, source, parent)
    else:
        data = load_with_history(task, source, EMPTY_HISTORY)
    check_same_on_all_hosts(data)
    return data


def check_same_on_all_hosts(data: Dataset) -> None:
    """Raises `UsageError` if the hosts' copies of `data` differ. Every process must call this."""
    if processes := find_differing_processes(data.fingerprint):
        raise UsageError(
            f"Every host needs the same data, but {data.name} on the processes {processes} differs "
            "from that on process 0."
        )


def _load_with_parent_splits(task: Task, source: str, parent: RunDirectory) -> Dataset:
    if not parent.exists():
        return load_with_history(task, source, EMPTY_HISTORY)
    if (assignment := parent.read_assignment()) is None:
        data = load_with_history(task, source, EMPTY_HISTORY)
        if data.assignment is None or not (parent_source := parent.read_config().data.source):
            return data
        assignment = recover_assignment(task, parent, source, parent_source)
    return load_with_history(task, source, SplitHistory(assignment))


def recover_assignment(task: Task, run: RunDirectory, *sources: str) -> SplitAssignment:
    """Redraws the splits of a run that stored none, if one of `sources` is its data."""
    for source in sources:
        try:
            data = load_with_history(task, source, SplitHistory(None))
        except UsageError:
            continue
        if data.assignment and data.fingerprint == run.read_manifest()["data"]["fingerprint"]:
            return data.assignment
    raise UsageError(
        f"{run.path} stores no split assignment, so its training images are known only from its "
        f"unchanged data at {run.read_config().data.source}, with its seed and config.data. "
        "Restore those, or train a new run."
    )
