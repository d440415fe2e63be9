"""The dependency rules between modules, and the absence of process-wide side effects."""

import ast
import graphlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from acnn_jax.experiments.commands.configs import EXPERIMENTS

ROOT = Path(__file__).parents[1]
EXPERIMENTS_PACKAGE = "acnn_jax.experiments"

PROCESS_STATE_SCRIPT = """
import ctypes, os, signal
import jax, numpy as np

def get_state():
    return dict(jax.config.values), dict(os.environ), signal.getsignal(signal.SIGTERM)

def load_library(name, *args, load=ctypes.CDLL, **kwargs):
    assert name is not None, "opened libc, as for mallopt"
    return load(name, *args, **kwargs)

before, ctypes.CDLL = get_state(), load_library
from acnn_jax import experiments
experiments.load_model("digits")(np.zeros((1, 28, 28, 1), np.float32), {"noise": 0})
assert get_state() == before
print(jax.device_count())
"""


@pytest.fixture(scope="module")
def import_graph():
    """Each module's imports from this package, including those within functions."""
    paths = {
        ".".join([package, *path.relative_to(directory).with_suffix("").parts]): path
        for package, directory in (
            ("acnn_jax", ROOT / "acnn_jax"),
            (EXPERIMENTS_PACKAGE, ROOT / "experiments"),
        )
        for path in directory.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                relative_name = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative_name, name.rpartition(".")[0])
                submodules = [f"{module}.{alias.name}" for alias in node.names]
                imported = {submodule if submodule in graph else module for submodule in submodules}
                graph[name.removesuffix(".__init__")] |= imported & graph.keys()
    return graph


def find_imports(graph, importer, imported):
    return [
        (module, target)
        for module, targets in graph.items()
        for target in targets
        if module.startswith(importer) and target.startswith(imported)
    ]


def run_python(script):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=environment | {"JAX_PLATFORMS": "cpu"}, text=True)


def test_modules_have_no_import_cycle(import_graph):
    assert "acnn_jax.storage.checkpoints" in import_graph["acnn_jax.storage.run_directory"]
    graphlib.TopologicalSorter(import_graph).prepare()  # Raises CycleError.


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("runtime", "storage"),
        ("runtime", "training"),
        ("storage", "training"),
        ("storage", "inference"),
        ("training", "inference"),
    ],
)
def test_lower_layers_do_not_import_higher_layers(import_graph, importer, imported):
    assert not find_imports(import_graph, f"acnn_jax.{importer}", f"acnn_jax.{imported}")


def test_library_does_not_import_experiments(import_graph):
    imports = find_imports(import_graph, "acnn_jax", EXPERIMENTS_PACKAGE)
    assert imports
    assert not [pair for pair in imports if not pair[0].startswith(EXPERIMENTS_PACKAGE)]


@pytest.mark.parametrize("name", [*EXPERIMENTS, "common"])
def test_experiment_imports_no_other_experiment(import_graph, name):
    others = tuple(f"{EXPERIMENTS_PACKAGE}.{other}" for other in EXPERIMENTS if other != name)
    assert not find_imports(import_graph, f"{EXPERIMENTS_PACKAGE}.{name}", others)


def test_loading_and_calling_model_leaves_process_unchanged():
    assert int(run_python(PROCESS_STATE_SCRIPT)) == 1


def test_configure_process_creates_one_device_per_core():
    script = "import acnn_jax, jax; acnn_jax.configure_process(); print(jax.device_count())"
    assert int(run_python(script)) == min(os.process_cpu_count(), 8)
