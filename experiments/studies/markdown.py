"""Markdown tables, padded so that they are also readable in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from acnn_jax.terminal import escape_control_characters


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a table whose first column is left-aligned, and the others right-aligned."""
    rows = [list(map(_escape_cell, row)) for row in rows]
    label_width, *widths = (max(3, *map(len, column)) for column in zip(header, *rows, strict=True))
    delimiter_row = ["-" * label_width, *("-" * (width - 1) + ":" for width in widths)]
    padded_rows = (
        [label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)]
        for label, *cells in (header, delimiter_row, *rows)
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded_rows)


def _escape_cell(cell: str) -> str:
    return escape_control_characters(cell).replace("\n", "\\n").replace("|", "\\|")


def get_scores_by_side(result: Mapping[str, Any]) -> dict[str, dict[str, dict[str, float]]]:
    """Returns each side value's scores by range if `result` has those, and otherwise by level."""
    return {**result["by_side"], **result.get("by_side_range", {})}


def format_scores(result: Mapping[str, Any]) -> str:
    """Formats the result of `evaluate`, with a row for each subset and each side value."""
    metrics = [name for name, value in result.items() if isinstance(value, float)]
    scores_by_label = {"all": result}
    for name, scores in result.items():
        if isinstance(scores, dict) and name not in ("by_side", "by_side_range"):
            scores_by_label["all, blind" if name == "blind" else name] = scores
    for name, levels in get_scores_by_side(result).items():
        scores_by_label |= {f"{name} = {level}": scores for level, scores in levels.items()}
    rows = [
        [label, *(f"{scores[metric]:.4g}" if metric in scores else "" for metric in metrics)]
        for label, scores in scores_by_label.items()
    ]
    title = f"{result['data']}, {result['samples']:,} {result['split']} samples"
    return f"{title}\n\n{format_table(['samples', *metrics], rows)}"
