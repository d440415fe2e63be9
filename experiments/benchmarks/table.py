"""Formats a benchmark's result as Markdown."""

from collections.abc import Mapping
from typing import Any

from ..studies.markdown import format_table


def to_markdown(result: Mapping[str, Any]) -> str:
    """Formats the result of `run_benchmark`, with a table for each suite."""
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    paragraphs = [f"Median milliseconds on {result['hardware']}, with {versions}."]
    for suite, timings in result["milliseconds"].items():
        headings = list(dict.fromkeys(name for row in timings.values() for name in row))
        rows = [
            [case, *(_format_milliseconds(row[name]) if name in row else "" for name in headings)]
            for case, row in timings.items()
        ]
        if suite == "boosting":
            headings.append("accuracy %")
            rows = [[*row, f"{result['accuracy'][row[0]]:.1f}"] for row in rows]
            paragraphs.append(f"The data is {result['data']}.")
        paragraphs.append(format_table([suite, *headings], rows))
    return "\n\n".join(paragraphs)


def _format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:,.{1 if milliseconds >= 2 else 2}f}"
