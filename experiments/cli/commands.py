"""What each command calls, and what it prints."""

import json
import os
import sys
from argparse import Namespace

import jax

from acnn_jax.runtime import distributed
from acnn_jax.runtime.process import configure_process
from acnn_jax.terminal import escape_control_characters

from ..commands import runs
from ..studies.markdown import format_scores


def run_command(arguments: Namespace) -> None:
    commands = {
        "demo": _run_demo,
        "metadata": _run_metadata,
        "train": _run_train,
        "evaluate": _run_evaluate,
        "predict": _run_predict,
        "compare": _run_compare,
        "sweep": _run_sweep,
        "export": _run_export,
        "report": _run_report,
        "reproduce": _run_reproduce,
        "benchmark": _run_benchmark,
    }
    configure_process(
        distributed=arguments.command in ("train", "evaluate"),
        compilation_cache=arguments.command != "benchmark",  # It times compilation too.
    )
    text = commands[arguments.command](arguments)
    if distributed.is_primary_process():
        print(escape_control_characters(text))


def exit_if_distributed(status: int) -> int:
    """Returns `status`. In a cluster it exits at once, as a normal exit waits for all hosts."""
    if jax.distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)
    return status


def _run_demo(arguments: Namespace) -> str:
    from ..deconvolution.demo import run_demo

    return run_demo(arguments.workdir)


def _run_metadata(arguments: Namespace) -> str:
    from ..commands.metadata import write_metadata

    return f"Wrote {write_metadata(arguments.directory, arguments.out, arguments.all)}."


def _run_train(arguments: Namespace) -> str:
    model = runs.train(arguments.config, arguments.workdir, arguments.overrides)
    return f"The trained model is in {model.run.path}."


def _run_evaluate(arguments: Namespace) -> str:
    result = runs.evaluate(arguments.model, arguments.data, arguments.config, arguments.split)
    return json.dumps(result) if arguments.json else format_scores(result)


def _run_predict(arguments: Namespace) -> str:
    path = runs.predict(
        arguments.model,
        arguments.inputs,
        arguments.out,
        side=dict(arguments.side),
        config=arguments.config,
        region=arguments.region,
    )
    return f"Wrote {path}."


def _run_compare(arguments: Namespace) -> str:
    from ..studies.comparison import compare
    from ..studies.verdict import to_markdown

    options = {
        name: getattr(arguments, name) for name in ("seeds", "match", "sweep_layers", "wrong_side")
    }
    result = compare(arguments.config, arguments.workdir, arguments.overrides, **options)
    return json.dumps(result) if arguments.json else to_markdown(result)


def _run_sweep(arguments: Namespace) -> str:
    from ..studies.sweep import sweep, to_markdown

    grid: dict[str, list[str]] = {}
    for key, values in arguments.grid:
        grid.setdefault(key, []).extend(values)
    options = {name: getattr(arguments, name) for name in ("seeds", "index", "count")}
    result = sweep(arguments.config, arguments.workdir, grid, arguments.overrides, **options)
    return json.dumps(result) if arguments.json else to_markdown(result)


def _run_export(arguments: Namespace) -> str:
    from ..commands.export import export

    path = export(
        arguments.model,
        arguments.out,
        side=dict(arguments.side),
        config=arguments.config,
        size=arguments.size,
        format=arguments.format,
    )
    return f"Wrote {path}."


def _run_report(arguments: Namespace) -> str:
    from ..reports import report

    return f"Wrote {report(arguments.model, arguments.out, arguments.data, arguments.config)}."


def _run_reproduce(arguments: Namespace) -> str:
    from ..studies.reproduction import reproduce
    from ..studies.results import to_markdown

    result = reproduce(
        arguments.table,
        data=arguments.data,
        workdir=arguments.workdir,
        seeds=arguments.seeds,
        overrides=arguments.overrides,
    )
    return to_markdown(result)


def _run_benchmark(arguments: Namespace) -> str:
    from ..benchmarks import run_benchmark, to_markdown

    result = run_benchmark(arguments.suite, data=arguments.data)
    return json.dumps(result) if arguments.json else to_markdown(result)
