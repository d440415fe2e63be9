"""The package as a user installs it, and the code in its docs."""

import importlib
import inspect
import operator
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
from acnn_jax.experiments import benchmarks, bundled
from acnn_jax.experiments.studies import verdict
from acnn_jax.experiments.studies.results import to_markdown
from flax import nnx

import acnn_jax
from acnn_jax import experiments

ROOT = Path(__file__).parents[1]
PAGES = [*sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*/*.md")])]


def find_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("package", [acnn_jax, experiments])
def test_public_names_load_with_docstrings(package):
    assert all(getattr(package, name).__doc__ for name in package.__all__)


@pytest.mark.parametrize("suffix", ["", ".experiments", ".nnx", ".plots", ".backbones"])
def test_api_page_lists_public_names_with_real_parameters(suffix):
    package, page = importlib.import_module(f"acnn_jax{suffix}"), ROOT / "docs/api.md"
    text = page.read_text("utf-8")
    section = text.split(f"## `{package.__name__}`\n")[1].split("\n## ")[0]
    assert not [name for name in package.__all__ if not re.search(rf"[`.]{name}\b", text)]
    namespace = SimpleNamespace(
        model=experiments.load_model("digits"),
        **{name: getattr(package, name) for name in package.__all__},
    )
    for name, arguments in re.findall(r"`([\w.]+)\(([^)]+)\)`", section):
        target = operator.attrgetter(name)(namespace)
        if isinstance(target, type(nnx.Module)):  # This metaclass hides the signature.
            target = target.__init__
        parameters = iter(inspect.signature(target).parameters)
        assert all(argument in parameters for argument in arguments.split(", ")), name  # In order.


def test_bundled_models_are_small_and_store_no_paths():
    files = [path for path in bundled.DIRECTORY.glob("[!_]*/**/*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in files) < 12e6
    manifests = [path.read_text() for path in files if path.name == "run.json"]
    assert not any("/" in text.replace('"timm/', "") for text in manifests)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if find_examples(p)], ids=lambda page: page.name)
def test_doc_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_examples(page)), {"__name__": "example"})


def test_example_task_trains(tmp_path):
    (tmp_path / "own.py").write_text(find_examples(ROOT / "docs/training.md")[0])
    assert experiments.train(str(tmp_path / "own.py"), tmp_path / "run").evaluate()["loss"] < 0.01


@pytest.mark.parametrize(
    "table", sorted(p.stem for p in ROOT.glob("docs/results/*.json") if b'"rows"' in p.read_bytes())
)
def test_published_tables_match_json(published, table):
    assert to_markdown(published(table)) in (ROOT / "docs/results.md").read_text("utf-8")


def test_doc_links_resolve_to_files_and_tests():
    for page in PAGES:
        for text, target in re.findall(r"\[([^]]*)\]\(([^):#]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
            if text.startswith("`test_"):
                assert f"def {text.strip('`')}(" in (page.parent / target).read_text("utf-8")


@pytest.mark.parametrize("suite", ["", "-tiles", "-motion", "-methods", "-features", "-boosting"])
def test_published_timings_match_json(published, suite):
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    assert benchmarks.to_markdown(published(f"benchmark{suite}")) in page


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installed_package_trains_outside_checkout(form, bars, tmp_path):
    def run_command(*command, **options):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"),
    )
    if form == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run_command(*git, *arguments)
        requirement = f"git+{source.as_uri()}"
    run_command(sys.executable, "-m", "venv", tmp_path / "env")
    run_command(tmp_path / "env/bin/pip", "install", "--no-deps", requirement)
    shutil.rmtree(source)

    # Borrow this environment's dependencies. Its editable install does not come along.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["steps=3", "batch_size=8", "estimator.steps=2", f"data.source={bars}"]
    acnn = tmp_path / "env/bin/acnn"
    run_command(
        acnn,
        "train",
        "--config=digits",
        "--workdir=run",
        *(f"--config.{f}" for f in flags),
        cwd=tmp_path,
    )
    for model in ("run", "digits"):
        assert "blind" in run_command(acnn, "evaluate", model, f"--data={bars}", cwd=tmp_path)


@pytest.mark.parametrize("name", ["mpiigaze", "yale"])
def test_published_comparisons_match_json(published, name):
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert verdict.to_markdown(published(f"custom/{name}")) in page
