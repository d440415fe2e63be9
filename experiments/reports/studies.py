"""The report sections for the output directory of `compare`, `sweep` or `reproduce`."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from acnn_jax.paths import AnyPath

from ..studies import comparison, results, sweep, verdict
from ..studies.records import Json, read_result
from ..studies.reproduction import load_tables
from ..studies.table import Table
from . import page


def render_study_sections(directory: AnyPath) -> dict[str, str]:
    """Returns HTML by section title; it is empty if `directory` has no study's result."""
    sections = {}
    if (result := read_result(directory, comparison.RESULT_NAME)) is not None:
        sections["Does the side information help?"] = _render_comparison(result)
    if (result := read_result(directory, sweep.RESULT_NAME)) is not None:
        sections["Hyperparameter sweep"] = _render_sweep(result)
    for name, table in load_tables().items():
        if (result := read_result(directory, name)) is not None:
            sections[name] = _render_table(table, result)
    return sections


def _render_comparison(result: Json) -> str:
    intervals = {row["label"]: row["acnn_lead"] for row in result["rows"][1:]}
    estimates = {
        label: (interval["mean"], interval["high"] - interval["mean"])
        for label, interval in intervals.items()
    }
    axis_label = f"ACNN's improvement in {result['metric']}, with confidence interval"
    figure = _plot_error_bars(estimates, axis_label)
    figure.axes[0].axvline(0, color="0.6", linewidth=1)
    text = page.render_markdown(verdict.to_markdown(result))
    return text + page.render_figure(figure, "The ACNN's improvement over each model")


def _render_sweep(result: Json) -> str:
    html = page.render_markdown(sweep.to_markdown(result))
    if finished := [trial for trial in result["trials"] if trial["status"] == "finished"]:
        for key in finished[0]["overrides"]:
            figure = _plot_scores_by_value(result, finished, key)
            html += page.render_figure(figure, f"Validation scores by {key}")
    return html


def _plot_scores_by_value(result: Json, trials: list[Json], key: str) -> Figure:
    """Plots the score of each of `trials` against its value of `key`, and circles the best."""
    values = list(dict.fromkeys(str(trial["overrides"][key]) for trial in result["trials"]))
    figure = Figure((4.8, 1.2 + 0.35 * len(values)), layout="constrained")
    axes = figure.subplots()
    for trial in trials:
        point = trial["score"], values.index(str(trial["overrides"][key]))
        axes.plot(*point, "o", color=page.PLOT_COLOR)
        if trial == result["best"]:
            axes.plot(*point, "o", color="black", fillstyle="none", markersize=12)
    axes.set_yticks(range(len(values)), values, parse_math=False)
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.set_title(key, parse_math=False)
    axes.set_xlabel(sweep.format_metric(result), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _render_table(table: Table, result: Json) -> str:
    heading = next(iter(result["rows"][0]["ours"]))
    scores = {row["label"]: row["ours"][heading] for row in result["rows"]}
    estimates = {label: (score["mean"], score["spread"] or 0) for label, score in scores.items()}
    figures = [_plot_error_bars(estimates, heading)]
    if table.plot:
        figures.append(table.plot(result))
    text = page.render_markdown(results.to_markdown(result))
    return text + "".join(page.render_figure(figure, result["title"]) for figure in figures)


def _plot_error_bars(estimates: Mapping[str, tuple[float, float]], axis_label: str) -> Figure:
    """Plots a `(mean, half-width of the error bar)` for each label."""
    figure = Figure((6.4, 1 + 0.35 * len(estimates)), layout="constrained")
    axes = figure.subplots()
    means, errors = zip(*estimates.values(), strict=True)
    axes.errorbar(means, list(estimates), xerr=errors, fmt="o", color=page.PLOT_COLOR, capsize=3)
    axes.set(xlabel=axis_label, ylim=(len(estimates) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
