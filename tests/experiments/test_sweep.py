import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from acnn_jax.experiments.cli.commands import _run_sweep
from acnn_jax.experiments.cli.parser import parse_arguments
from acnn_jax.experiments.commands.configs import load_task
from acnn_jax.experiments.studies import sweep as sweep_module
from acnn_jax.experiments.studies.tasks import load_study_task

from acnn_jax import UsageError, experiments

# The output is `model.offset`. Validation prefers 1 and the test split, if it is read, raises.
CONFIG_SOURCE = """
import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict
from acnn_jax import ArraySource, Dataset, SideEncoding, Task

class Offset(nn.Module):
    @nn.compact
    def __call__(self, image, side, train):
        return image[:, 0] + self.param("offset", nn.initializers.zeros, ())

class UnreadableSource(ArraySource):
    def batch(self, indices, rng):
        raise AssertionError("The test split was read.")

def load_data(source):
    arrays = {"image": np.zeros((2, 1), "f"), "side": np.array([[0.0], [1.0]])}
    splits = ArraySource(arrays), ArraySource(arrays), UnreadableSource(arrays)
    return Dataset("constant", "v1", SideEncoding.fit({"z": [0, 1]}), *splits)

def get_config():
    model = {"offset": 0.0, "maximise": False, "fit": True, "label": ""}
    return ConfigDict({"steps": 2, "batch_size": 1, "model": model})

def get_task(config):
    offset = np.float32(config.model.offset + config.seed / 4)
    fit = (lambda config, data: {"params": {"offset": offset}}) if config.model.fit else None
    return Task(
        Offset(), load_data, lambda y, batch: (y - 1) ** 2, maximise=config.model.maximise, fit=fit
    )
"""
GRID = {"model.offset": [0, 1, 3]}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "offset.py"
    path.write_text(CONFIG_SOURCE)
    return str(path)


def get_column(result, name):
    return [trial[name] for trial in result["trials"]]


@pytest.mark.parametrize(("maximise", "expected_offset"), [(False, 1), (True, 3)])
def test_sweep_selects_best_mean_validation_score(config, tmp_path, maximise, expected_offset):
    result = experiments.sweep(config, tmp_path, GRID, {"model.maximise": maximise}, seeds=2)
    expected = [((x - 1) ** 2 + (x - 0.75) ** 2) / 2 for x in GRID["model.offset"]]
    assert get_column(result, "score") == expected
    assert result["best"]["overrides"] == {"model.offset": expected_offset}
    assert json.loads((tmp_path / "sweep.json").read_bytes()) == result
    model = experiments.load_model(tmp_path / result["best"]["runs"][0], config)
    assert model.variables["params"]["offset"] == expected_offset


def test_sweep_resumes_with_more_values_and_refuses_other_config(config, tmp_path):
    experiments.sweep(config, tmp_path, {"model.offset": ["3.0"]})
    files = [*tmp_path.glob("*/*/weights.safetensors"), *tmp_path.glob("*/*/validation_score.json")]
    modification_times = [path.stat().st_mtime_ns for path in files]
    result = experiments.sweep(config, tmp_path, GRID, index=0)
    assert get_column(result, "status") == ["finished", "unfinished", "finished"]
    assert result["best"] is None
    with pytest.raises(UsageError, match="different sweep: steps was 2 and is now 3"):
        experiments.sweep(config, tmp_path, GRID, {"steps": 3}, index=1)
    assert experiments.sweep(config, tmp_path, GRID)["best"]["score"] == 0
    assert len(files) == 2
    assert [path.stat().st_mtime_ns for path in files] == modification_times


def test_concurrent_array_tasks_keep_each_others_results(config, tmp_path, monkeypatch):
    """Task 0 stalls before writing its final summary, while task 1 runs."""
    write_result, is_stalled, call_count = sweep_module.write_result, threading.Event(), 0

    def write_late(*args):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            is_stalled.set()
            is_other_task_done.wait(timeout=120)
        write_result(*args)

    is_other_task_done = threading.Event()
    monkeypatch.setattr(sweep_module, "write_result", write_late)
    with ThreadPoolExecutor() as executor:
        first_task = executor.submit(experiments.sweep, config, tmp_path, GRID, index=0, count=2)
        assert is_stalled.wait(timeout=120)
        experiments.sweep(config, tmp_path, GRID, index=1, count=2)
        is_other_task_done.set()
    assert get_column(first_task.result(), "score") == [1, 0, 4]
    assert get_column(json.loads((tmp_path / "sweep.json").read_bytes()), "score") == [1, 0, 4]


@pytest.mark.slow
def test_command_survives_divergence_and_report_keeps_text(config, tmp_path):
    flags = ["--grid=optimizer.learning_rate=1e30,0.1", '--grid=model.label="<b>$\\x$,../y"']
    flags += [f"--config={config}", f"--workdir={tmp_path}", "--config.model.fit=false", "--json"]
    result = json.loads(_run_sweep(parse_arguments(["sweep", *flags])))
    assert get_column(result, "status") == ["diverged", "finished"]
    assert result["best"]["overrides"]["model.label"] == "<b>$\\x$,../y"
    assert len(list(tmp_path.glob("*/seed0/run.json"))) == 2
    html = experiments.report(tmp_path, tmp_path / "sweep.html").read_text("utf-8")
    assert all(text in html for text in ("diverged", "selected", "&lt;b&gt;", "<img"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {}}, "at least one key"),
        ({"grid": {"stepz": [1]}}, "no key 'stepz'"),
        ({"grid": {"steps": "12"}}, "must be a list"),
        ({"grid": {"steps": [1, "1"]}}, "distinct"),
        ({"grid": {"steps": [1, 0]}}, "steps must be at least 1"),
        ({"grid": {"seed": [0, 1]}}, "Set seeds"),
        ({"overrides": {"model.offset": 1}}, "in both"),
        ({"seeds": 0}, "seeds must"),
        ({"index": 3}, "number of runs, 3, got 3"),
        ({"index": 2, "count": 2}, "count, 2, got 2"),
        ({"count": 2}, "needs an index"),
    ],
)
def test_invalid_sweep_is_refused_before_writing(config, tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        experiments.sweep(config, tmp_path / "sweep", **{"grid": GRID} | arguments)
    assert not (tmp_path / "sweep").exists()


def test_study_task_has_no_estimator_after_specialization():
    config = experiments.load_config("digits:acnn_2conv")
    info = experiments.load_model("digits").info
    assert load_task(config).specialize_to(info).estimator is not None
    assert load_study_task(config, None).specialize_to(info).estimator is None
