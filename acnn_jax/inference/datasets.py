"""Loads the data on which a trained model is evaluated."""

from ..data.assignment import SplitHistory
from ..data.shuffled import shuffle_side_values
from ..data.sources import Dataset
from ..errors import UsageError
from ..storage.run_data import load_with_history, recover_assignment
from ..storage.run_directory import RunDirectory
from ..task import Task


def load_evaluation_data(task: Task, run: RunDirectory, source: str | None) -> Dataset:
    """Loads `source` or, if it is None, the run's training data."""
    config, assignment = run.read_config(), run.read_assignment()
    history = SplitHistory(assignment, is_evaluation=assignment is not None)
    if source is None:
        data = _load_unchanged_data(task, run, config.data.source, history)
    else:
        data = load_with_history(task, source, history)
        # An empty config.data.source means built-in training data, as for a bundled model.
        if not assignment and data.assignment and config.data.source and _is_other_data(data, run):
            assignment = recover_assignment(task, run, config.data.source)
            data = load_with_history(task, source, SplitHistory(assignment, is_evaluation=True))
    return shuffle_side_values(data) if config.shuffle_side else data


def _is_other_data(data: Dataset, run: RunDirectory) -> bool:
    return bool(data.fingerprint != run.read_manifest()["data"]["fingerprint"])


def _load_unchanged_data(
    task: Task, run: RunDirectory, source: str, history: SplitHistory
) -> Dataset:
    try:
        data = load_with_history(task, source, history)
    except UsageError as error:
        raise UsageError(f"{error}\nIf the run's data has moved, name it with --data.") from None
    if _is_other_data(data, run):
        raise UsageError(
            f"{source or data.name} is no longer the data that this model was trained on. "
            "To score it anyway, name it with --data."
        )
    return data
