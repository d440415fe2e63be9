"""Summarizes a table's runs as JSON, and formats that JSON as Markdown."""

import statistics
from collections.abc import Mapping

from flax.traverse_util import flatten_dict

from .markdown import format_table
from .records import Json
from .table import Table


def summarize_table(table: Table, runs: Mapping[str, list[Json]]) -> Json:
    """Aggregates `runs`, the records of each row's finished seeds by label."""
    rows: list[Json] = []
    for row in (row for row in table.rows if row.label in runs):
        seed_scores = [flatten_dict(run["scores"], sep="/") for run in runs[row.label]]
        measured = {
            heading: _compute_mean_and_std([scores[key] for scores in seed_scores if key in scores])
            for heading, key in table.columns.items()
            if key in seed_scores[0]
        }
        rows.append(
            {
                "label": row.label,
                "config": row.config,
                "paper": dict(row.paper),
                "ours": measured,
                "runs": runs[row.label],
            }
        )
    return {
        "title": table.title,
        "note": table.note.format(**rows[0]["runs"][0]["scores"]),
        "columns": dict(table.columns),
        "decimals": dict(table.decimals),
        "paper_data": table.paper_data,
        "side_names": table.side_names and list(table.side_names),
        "rows": rows,
    }


def to_markdown(result: Json) -> str:
    """Formats the result of `reproduce`: a caption, the main table and a table per side value."""
    rows = result["rows"]
    scores = rows[0]["runs"][0]["scores"]
    hardware = sorted({run["hardware"] for row in rows for run in row["runs"]})
    override_notes = (f"With {key}={value}." for key, value in result["overrides"].items())
    side_names = result.get("side_names") or scores["by_side"]
    notes = " ".join([result["note"], *override_notes]).strip()
    return "\n\n".join(
        [
            f"**{result['title']}**",
            f"{scores['data']}, {scores['samples']:,} test samples. Mean ± standard deviation over "
            f"seeds. The cost is that of one run on {' or '.join(hardware)}. {notes}".strip(),
            _format_main_table(result),
            *(
                _format_side_table(result, name)
                for name in side_names
                if _is_side_in_all_rows(name, rows)
            ),
        ]
    )


def _is_side_in_all_rows(side_name: str, rows: list[Json]) -> bool:
    return all(side_name in row["runs"][0]["scores"]["by_side"] for row in rows)


def _format_main_table(result: Json) -> str:
    rows = result["rows"]
    paper_suffix = f" on {result['paper_data']}" if result.get("paper_data") else ""
    published_headings = {heading for row in rows for heading in row["paper"]}
    measured_headings = {heading for row in rows for heading in row["ours"]}
    has_training_samples = any(row["runs"][0]["training_samples"] for row in rows)
    table_rows = []
    for row in rows:
        runs = row["runs"]
        cells = {"model": row["label"], "parameters": f"{runs[0]['parameters']:,}"}
        for heading in result["columns"]:
            if heading in measured_headings:
                score, decimals = row["ours"].get(heading, {}), result["decimals"].get(heading, 2)
                cells[heading] = _format_score(score.get("mean"), score.get("spread"), decimals)
            if heading in published_headings:
                cells[f"paper's {heading}{paper_suffix}"] = _format_score(row["paper"].get(heading))
        cells["seeds"] = str(len(runs))
        if has_training_samples:
            sample_count = runs[0]["training_samples"]
            cells["samples"] = f"{sample_count:,}" if sample_count else ""
        minutes = statistics.mean(run["training_seconds"] for run in runs) / 60
        cells["minutes"] = f"{minutes:.1f}" if minutes >= 0.1 else f"{minutes:.2f}"
        table_rows.append(list(cells.values()))
    return format_table(list(cells), table_rows)


def _format_side_table(result: Json, side_name: str) -> str:
    """Formats the first column's metric at each level of one side value."""
    heading, key = next(iter(result["columns"].items()))
    table_rows = []
    for row in result["rows"]:
        scores_by_label = {row["label"]: [run["scores"] for run in row["runs"]]}
        if "blind" in row["ours"]:
            blind_scores = [run["scores"]["blind"] for run in row["runs"]]
            scores_by_label[f"{row['label']}, blind"] = blind_scores
        for label, seed_scores in scores_by_label.items():
            level_scores = [scores["by_side"][side_name] for scores in seed_scores]
            levels = list(level_scores[0])
            means = [
                statistics.mean(scores[level][key] for scores in level_scores) for level in levels
            ]
            table_rows.append([label, *map(_format_score, means)])
    return format_table([f"{heading} by {side_name}", *levels], table_rows)


def _compute_mean_and_std(values: list[float]) -> Json:
    std = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.mean(values), "spread": std}


def _format_score(mean: float | None, std: float | None = None, decimals: int = 2) -> str:
    return " ± ".join(f"{value:.{decimals}f}" for value in (mean, std) if value is not None)
