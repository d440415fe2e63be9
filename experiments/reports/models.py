"""The report page for a trained model."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from acnn_jax import plots
from acnn_jax.data.images import to_uint8
from acnn_jax.data.sources import Batch
from acnn_jax.inference.model import TrainedModel
from acnn_jax.inference.predictors import ColumnPredictor
from acnn_jax.plots.filter_plots import select_most_varying_filters
from acnn_jax.plots.sweeps import escape_mathtext, sample_training_range
from acnn_jax.predictor import FormattedOutput
from acnn_jax.surgery import find_manifolds
from acnn_jax.variables import count_parameters

from ..studies.markdown import format_scores, get_scores_by_side
from . import page

_SAMPLE_COUNT, _FILTER_COUNT, _SLIDER_STEPS = 4, 6, 13
_TARGET_DIGITS = 7
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_HORIZONTAL_LABEL_LENGTH = 50  # The characters of all tick labels that fit under a bar chart.
_BASELINE_DESCRIPTIONS = {"film": "FiLM", "channels": "side values as input channels"}


def render_model_page(model: TrainedModel, source: str | None) -> str:
    """Returns the HTML page, titled by the evaluated data and the model.

    If `source` is None, a bundled model shows its stored scores and offline samples.
    """
    is_offline = source is None and model.is_bundled
    scores_file = model.run.test_scores_file
    use_stored_scores = source is None and scores_file.exists()
    if is_offline:
        source = model.task.evaluation.offline_source
    scores = json.loads(scores_file.read_bytes()) if use_stored_scores else model.evaluate(source)
    sections = {
        "Scores": _render_scores(scores, model.task.objective),
        "Training": _render_training(model),
    }
    if not model.input_spec.extract_features:
        sections |= _render_sample_sections(model, source, is_offline)
    return page.render_document(f"{scores['data']}: {describe_model(model)}", sections)


def describe_model(model: TrainedModel) -> str:
    """Returns the run's name and its conditioning, such as "acnn/seed0, adaptive convolution"."""
    path = model.run.path.resolve()
    parts = [
        f"{path.parent.name}/{path.name}" if re.fullmatch(r"seed\d+", path.name) else path.name
    ]
    if model.task.ignores_side:
        parts.append("no side information")
    elif _has_adaptive_convolution(model):
        parts.append("adaptive convolution")
    else:
        modes = np.ravel(model.config.get("model", {}).get("conditioning", ()))
        parts += [text for mode, text in _BASELINE_DESCRIPTIONS.items() if mode in modes.tolist()]
    if model.config.shuffle_side:
        parts.append("shuffled side values")
    return ", ".join(parts)


def _has_adaptive_convolution(model: TrainedModel) -> bool:
    manifolds = find_manifolds(model.variables["params"])
    return any(params["kernel"].ndim > 2 for params in manifolds.values())


def _render_sample_sections(
    model: TrainedModel, source: str | None, is_offline: bool
) -> dict[str, str]:
    """Returns the HTML of the samples and of each side value's manifold, by section title."""
    data, sections = model.load_data(source), {}
    # A low-discrepancy sequence: in a split that repeats each image at each side value, evenly
    # spaced indices could all select the same image.
    fractions = np.arange(1, _SAMPLE_COUNT + 1) * _INVERSE_GOLDEN_RATIO % 1
    indices = np.sort(fractions * len(data.test)).astype(np.intp)
    batch = data.test.batch(indices, np.random.default_rng(0))
    if _has_displayable_images(batch):
        caption = f"From {data.name}."
        if is_offline:
            caption += " These are offline samples, not the dataset that the model was trained on."
        sections["Samples"] = page.render_paragraph(caption) + _render_samples(model, batch)
    if _has_adaptive_convolution(model):
        sample = _slice_sample(batch, 1)
        for name in model.side.names:
            sections[f"The manifold along {name}"] = _render_manifold(model, name, sample)
    return sections


def plot_training_curves(rows: Sequence[Mapping[str, float]], objective: str) -> Figure:
    """Plots the training loss and, if the run has a validation split, the validation objective."""
    keys, validation_key = ["train/loss"], f"validation/{objective}"
    if any(validation_key in row for row in rows):
        keys.append(validation_key)
    figure = Figure((4.25 * len(keys), 2.8), layout="constrained")
    all_axes = figure.subplots(1, len(keys), sharex=True, squeeze=False)
    for axes, key in zip(all_axes.flat, keys, strict=True):
        points = np.reshape([(row["step"], row[key]) for row in rows if key in row], (-1, 2))
        axes.plot(*points.T, ".-", color=page.PLOT_COLOR)
        axes.set(xlabel="step", title=key.replace("/", " "))
    return figure


def _render_training(model: TrainedModel) -> str:
    rows, manifest = model.run.read_metrics(), model.run.read_manifest()
    seconds = model.run.read_training_seconds()
    summary = page.render_paragraph(
        f"{count_parameters(model.variables):,} parameters, trained on {manifest['data']['name']} "
        f"for {seconds / 60:.1f} minutes on {manifest['hardware']}."
    )
    if model.task.fit:
        return summary
    figure = plot_training_curves(rows, model.task.objective)
    return summary + page.render_figure(figure, "Training curves")


def _render_scores(scores: Mapping[str, Any], objective: str) -> str:
    """Renders the table of scores, and a bar chart of `objective` for each side value."""
    elements = [page.render_markdown(format_scores(scores))]
    for name, levels in get_scores_by_side(scores).items():
        figure = Figure((max(4.8, 0.3 * len(levels)), 2.8), layout="constrained")
        axes = figure.subplots()
        values = [level_scores[objective] for level_scores in levels.values()]
        axes.bar(list(map(escape_mathtext, levels)), values, 0.6, color=page.PLOT_COLOR)
        axes.set(xlabel=escape_mathtext(name), ylabel=objective)
        if len(levels) * max(map(len, levels)) > _MAX_HORIZONTAL_LABEL_LENGTH:
            axes.tick_params("x", labelrotation=35, labelrotation_mode="xtick")
        elements.append(page.render_figure(figure, f"{objective} by {name}"))
    return "".join(elements)


def _render_samples(model: TrainedModel, batch: Batch) -> str:
    rows = []
    for index in range(len(batch["image"])):
        sample = _slice_sample(batch, index)
        cells = [_render_input(model, sample), _render_output(model, sample)]
        if "sharp" in sample:
            cells.append(page.render_image(_to_pixels(sample["sharp"][0]), "ground truth"))
        rows.append(cells)
    if not (model.task.predictor and model.task.predictor.output_suffixes):
        return page.render_row(f"<div>{''.join(cells)}</div>" for cells in rows)
    return "".join(map(page.render_row, rows))


def _render_input(model: TrainedModel, sample: Batch) -> str:
    side = model.side.row_to_dict(sample["side"][0]) if sample["side"].ndim == 2 else {}
    return page.render_image(_to_pixels(sample["image"][0]), _format_values(side) or "input")


def _render_output(model: TrainedModel, sample: Batch) -> str:
    """Renders the prediction and the score for `sample`, a batch of size 1."""
    task, outputs = model.task, model.compute_outputs(sample["image"], sample["side"])
    metrics = {"loss": task.loss(outputs, sample), **task.metrics(outputs, sample)}
    formatted = FormattedOutput({})
    if predictor := task.predictor:
        outputs, sample = jax.tree.map(operator.itemgetter(0), (outputs, sample))
        formatted = predictor.format_output(predictor.postprocess(outputs, sample))
    if isinstance(predictor, ColumnPredictor) and predictor.get_target:
        return _render_prediction(predictor.get_target(sample), formatted.columns)
    metric_names = [task.objective, "loss"] if formatted.image is None else [task.objective]
    scores = {name: float(metrics[name][0]) for name in metric_names}
    caption = _format_values({**formatted.columns, **scores})
    if formatted.image is None:
        return page.render_paragraph(caption)
    image = formatted.image
    if image.dtype.kind == "f":
        image = _to_pixels(np.asarray(image, np.float32))
    return page.render_image(np.asarray(image, np.uint8), caption)


def _render_prediction(target: float | str, columns: Mapping[str, float | str]) -> str:
    """Renders the true value of the first of `columns`, and then the predicted `columns`."""
    (name, predicted), *others = columns.items()
    lines = [
        f"true {name}: {_format_value(target, _TARGET_DIGITS)}",
        f"predicted {name}: {_format_value(predicted, _TARGET_DIGITS)}",
        *(f"{other}: {_format_value(value)}" for other, value in others),
    ]
    return f"<div>{''.join(map(page.render_paragraph, lines))}</div>"


def _render_manifold(model: TrainedModel, side_name: str, sample: Batch) -> str:
    """Renders a slider over one side value, and the plots of the filters along that value."""
    side_index = model.side.names.index(side_name)
    feature = model.side.columns[side_index]
    slider_values = sample_training_range(feature, _SLIDER_STEPS)
    true_value = sample["side"][..., side_index].mean()
    initial_step = int(abs(slider_values - true_value).argmin())
    slider_values[initial_step] = true_value  # The slider starts at the ground truth.
    values = [feature.format_value(value) for value in slider_values]
    sweep = plots.sweep(
        model.variables,
        model.side,
        side_name,
        values,
        model=model.task.model,
        x=sample["image"],
        train=False,
    )
    layer_name = sweep.select_layer()
    filter_names, filters = select_most_varying_filters(sweep.kernels[layer_name], _FILTER_COUNT)
    normalized = filters / (2 * abs(filters).max((1, 2, 3), keepdims=True) + 1e-12) + 0.5
    frames = []
    for step, value in enumerate(values):
        caption = f"The model is conditioned on {_format_values({side_name: value})}."
        filter_images = matplotlib.colormaps["RdBu_r"](normalized[:, step], bytes=True)[..., :3]
        frame = page.render_paragraph(caption) + page.render_row(
            page.render_image(image, name, width=84)
            for image, name in zip(filter_images, filter_names, strict=True)
        )
        cells = []
        if _has_displayable_images(sample):
            conditioned = sample | {"side": sample["side"].astype(np.float64)}
            conditioned["side"][..., side_index] = sweep.values[step]
            cells = [_render_input(model, sample), _render_output(model, conditioned)]
        frames.append(frame + page.render_row(cells))
    introduction = page.render_paragraph(
        "The slider changes the side value for a fixed input. The filters are those of "
        f"{layer_name} that vary most, with red for positive weights."
    )
    slider = page.render_slider(side_name, frames, initial_step)
    return introduction + slider + _render_sweep_plots(sweep, model.side.names[side_index + 1 :])


def _render_sweep_plots(sweep: plots.Sweep, later_side_names: Sequence[str]) -> str:
    figures = {
        "Filters": plots.filters(sweep),
        "The manifold's projection": plots.projection(sweep),
        "Adaptation strength by layer": plots.strengths(sweep),
        "Frequency responses": plots.responses(sweep),
    }
    if later_side_names:
        figures["A grid of two side values"] = plots.grid(sweep, later_side_names[0])
    return "".join(page.render_figure(figure, title) for title, figure in figures.items())


def _has_displayable_images(batch: Batch) -> bool:
    return batch["image"].ndim == 4 and batch["image"].shape[-1] in (1, 3)


def _slice_sample(batch: Batch, index: int) -> Batch:
    return {name: array[index : index + 1] for name, array in batch.items()}


def _to_pixels(image: NDArray[np.floating]) -> NDArray[np.uint8]:
    return to_uint8(image[..., 0] if image.shape[-1] == 1 else image)


def _format_values(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {_format_value(value)}" for name, value in values.items())


def _format_value(value: object, digits: int = 4) -> str:
    """Formats a float with `digits` significant digits, and without an exponent."""
    if isinstance(value, float):
        return np.format_float_positional(value, digits, fractional=False, trim="-")
    return str(value)
