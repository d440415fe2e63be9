"""`acnn reproduce`: trains each row of a table over its seeds, and collects the scores."""

import importlib
import io
from typing import Any

from flax.traverse_util import flatten_dict

from acnn_jax.errors import UsageError
from acnn_jax.files import write_atomically
from acnn_jax.paths import AnyPath, parse_path
from acnn_jax.runtime.distributed import is_primary_process

from ..commands.configs import PUBLISHED_EXPERIMENTS, Overrides, load_config
from ..commands.runs import train
from .records import Json, create_run_record, write_result
from .results import summarize_table, to_markdown
from .table import Row, Table


def reproduce(
    table: str,
    data: str | AnyPath,
    workdir: str | AnyPath,
    seeds: int | None = None,
    overrides: Overrides | None = None,
) -> Json:
    """Trains and scores the models of a published table. Calling it again resumes.

    Args:
      table: the table's name, such as "table5".
      data: the data source; "" selects the experiment's default.
      workdir: the output directory, for the runs, TABLE.json, TABLE.md and any plot in TABLE.png.
        The JSON and Markdown files are updated after each run.
      seeds: the number of runs of each row; by default, the row's `seeds`.
      overrides: values by dotted config key. Each applies to every row whose config has that key.

    Returns:
      The content of TABLE.json. "rows" has each model's runs, the mean and standard deviation of
      its scores, and the published scores.

    Example:
      >>> result = reproduce("table5", "data/mnist", "runs/table5", seeds=1)  # doctest: +SKIP
      >>> [row["label"] for row in result["rows"]]  # doctest: +SKIP
    """
    definitions = load_tables()
    if table not in definitions:
        raise UsageError(f"table must be one of {', '.join(definitions)}, got {table!r}.")
    if seeds is not None and seeds < 1:
        raise UsageError(f"seeds must be at least 1, got {seeds}.")
    workdir = parse_path(workdir, "workdir")
    definition, overrides = definitions[table], dict(overrides or {})
    if "seed" in overrides:
        raise UsageError(
            f"config.seed cannot be overridden, got {overrides['seed']!r}: reproduce numbers its "
            "seeds from 0. Set their count with --seeds."
        )
    source = overrides.pop("data.source", str(data))
    overrides_by_row = _select_row_overrides(definition, overrides)
    runs: dict[str, list[Json]] = {}
    for row, row_overrides in zip(definition.rows, overrides_by_row, strict=True):
        for seed in range(seeds or row.seeds):
            run_overrides = row_overrides | {"seed": seed, "data.source": source}
            model = train(row.config, get_run_directory(workdir, row, seed), run_overrides)
            record = create_run_record(model)
            if definition.measure_costs and seed == 0:
                record["scores"] |= definition.measure_costs(model)
            runs.setdefault(row.label, []).append(record)
            result = summarize_table(definition, runs) | {"overrides": overrides}
            write_result(workdir, table, result, to_markdown(result))
    if definition.plot and is_primary_process():
        image = io.BytesIO()
        definition.plot(result).savefig(image, format="png", dpi=120)
        write_atomically(workdir / f"{table}.png", image.getvalue())
    return result


def load_tables() -> dict[str, Table]:
    """Returns the table definitions of all published experiments, by name."""
    modules = [
        importlib.import_module(f"..{name}.tables", __package__) for name in PUBLISHED_EXPERIMENTS
    ]
    return {name: table for module in modules for name, table in module.TABLES.items()}


def get_run_directory(workdir: AnyPath, row: Row, seed: int) -> AnyPath:
    return workdir / row.config.partition(":")[2] / f"seed{seed}"


def _select_row_overrides(table: Table, overrides: Overrides) -> list[dict[str, Any]]:
    """Returns each row's overrides, validated so that an error precedes any training."""
    keys_by_row = [flatten_dict(load_config(row.config).to_dict(), sep=".") for row in table.rows]
    # A key that no config has goes to every row, so that `load_config` validates it.
    unknown_keys = overrides.keys() - set().union(*keys_by_row)
    overrides_by_row = [
        {key: value for key, value in overrides.items() if key in row_keys or key in unknown_keys}
        for row_keys in keys_by_row
    ]
    for row, row_overrides in zip(table.rows, overrides_by_row, strict=True):
        load_config(row.config, row_overrides)
    return overrides_by_row
