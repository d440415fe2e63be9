"""The deblurring `Task` of each network and classical method."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict
from numpy.typing import NDArray

from acnn_jax.data.sources import Dataset, Source
from acnn_jax.errors import UsageError
from acnn_jax.inference.predictors import TILED_RGB_INPUT, RestorationPredictor
from acnn_jax.runtime import sharding
from acnn_jax.side import SideEncoding
from acnn_jax.task import (
    EvaluationHooks,
    Masks,
    SampleMetrics,
    Task,
    TrainingHooks,
    WidthSearch,
    create_estimator_task,
)
from acnn_jax.training.evaluator import Evaluator
from acnn_jax.variables import Variables

from ..common import image_metrics
from . import pseudo_inverse
from .blur import BLUR_FAMILIES, PSFGenerator
from .classical import METHODS, ClassicalDeconvolver
from .compact import CompactNet
from .data import create_side_encoding, load_data, validate_data_config
from .disk_evidence import has_disk_blur
from .paper import PaperNet, precondition_updates
from .radius_estimator import MAX_PATCH_SIZE, RadiusEstimator
from .unrolled import UnrolledNet


def get_task(config: ConfigDict) -> Task:
    validate_data_config(config.data)
    factories = {
        "paper": _create_paper_task,
        "compact": _create_compact_task,
        "unrolled": _create_unrolled_task,
    } | dict.fromkeys(METHODS, _create_classical_task)
    if (network := config.model.network) not in factories:
        raise UsageError(
            f"config.model.network must be one of {', '.join(factories)}, got {network!r}."
        )
    psf_generator = PSFGenerator(config.data.blur, create_side_encoding(config.data))
    return factories[network](config, psf_generator)


def _create_paper_task(config: ConfigDict, psf_generator: PSFGenerator) -> Task:
    options = config.model
    if options.filters < 1:
        raise UsageError(f"config.model.filters must be positive, got {options.filters}.")
    if options.taps < 1 or options.taps % 2 == 0:
        raise UsageError(f"config.model.taps must be positive and odd, got {options.taps}.")
    model = PaperNet(options.conditioning, options.filters, options.taps, tuple(options.hidden))
    ignores_side = options.conditioning == "none"
    return dataclasses.replace(
        _create_base_task(config, model),
        ignores_side=ignores_side,
        training=TrainingHooks(
            initialize_variables=_create_initializer(config, model, psf_generator),
            precondition_updates=precondition_updates,
        ),
        evaluation=EvaluationHooks(
            compute_baselines=functools.partial(_compute_wiener_baseline, config, psf_generator),
            select_subsets=functools.partial(_select_seen_and_unseen, config.data),
        ),
        estimator=None if ignores_side else _create_radius_estimator_task(config),
    )


def _create_unrolled_task(config: ConfigDict, psf_generator: PSFGenerator) -> Task:
    options = config.model
    widths, blocks = tuple(options.widths), tuple(options.blocks)
    if options.stages < 1:
        raise UsageError(f"config.model.stages must be positive, got {options.stages}.")
    if not widths or not all(width > 0 and width % 2 == 0 for width in widths):
        raise UsageError(
            f"config.model.widths must be one or more positive even numbers, got {widths}."
        )
    if len(blocks) != len(widths):
        raise UsageError(
            f"config.model.blocks must have {len(widths)} values, one per width, got {blocks}."
        )
    model = UnrolledNet(
        psf_generator=psf_generator,
        conditioning=options.conditioning,
        stages=options.stages,
        widths=widths,
        blocks=blocks,
        hidden=tuple(options.hidden),
        both_ways=options.both_ways,
    )
    return dataclasses.replace(
        _create_base_task(config, model),
        evaluation=EvaluationHooks(
            compute_baselines=functools.partial(_compute_wiener_baseline, config, psf_generator),
            select_subsets=functools.partial(_select_seen_and_unseen, config.data),
        ),
        estimator=_create_radius_estimator_task(config),
        width_search=WidthSearch("widths", multiple=2),
    )


def _create_compact_task(config: ConfigDict, psf_generator: PSFGenerator) -> Task:
    options, encoding = config.model, psf_generator.encoding
    if options.width < 1:
        raise UsageError(f"config.model.width must be positive, got {options.width}.")
    if options.block_count < 0:
        raise UsageError(f"config.model.block_count must be at least 0, got {options.block_count}.")
    model = CompactNet(
        encoding, options.conditioning, options.width, options.block_count, tuple(options.hidden)
    )
    input_spec = dataclasses.replace(
        TILED_RGB_INPUT,
        accepts_side_maps=True,
        validate_side=functools.partial(_validate_training_range, encoding),
        verify_estimate=has_disk_blur,
    )
    ignores_side = options.conditioning == "none"
    return dataclasses.replace(
        _create_base_task(config, model),
        ignores_side=ignores_side,
        # There is no Wiener baseline, as it would take longer than the network's evaluation.
        evaluation=EvaluationHooks(
            select_subsets=functools.partial(_select_seen_and_unseen, config.data)
        ),
        predictor=RestorationPredictor(input_spec, bit_depth=None, keeps_grayscale=True),
        estimator=None if ignores_side else _create_radius_estimator_task(config),
        width_search=WidthSearch("width"),
    )


def _create_classical_task(config: ConfigDict, psf_generator: PSFGenerator) -> Task:
    model = ClassicalDeconvolver(psf_generator, config.model.network)
    return dataclasses.replace(
        _create_base_task(config, model),
        fit=lambda _, data: model.tune_hyperparameters(data),
        evaluation=EvaluationHooks(
            compute_baselines=functools.partial(_compute_wiener_baseline, config, psf_generator)
        ),
    )


def _create_base_task(config: ConfigDict, model: nn.Module) -> Task:
    validate_side = BLUR_FAMILIES[config.data.blur].validate_parameters
    input_spec = dataclasses.replace(
        TILED_RGB_INPUT, validate_side=validate_side, verify_estimate=has_disk_blur
    )
    return Task(
        model=model,
        load_data=functools.partial(load_data, config.data),
        loss=image_metrics.compute_log_mse_loss,
        metrics=image_metrics.compute_restoration_metrics,
        objective="psnr_gain_db",
        maximise=True,
        predictor=RestorationPredictor(input_spec, bit_depth=None, keeps_grayscale=True),
        width_search=WidthSearch("filters"),
    )


def _create_radius_estimator_task(config: ConfigDict) -> Task | None:
    if config.data.blur != "disk" or not config.estimator.trees:
        return None
    model = RadiusEstimator(min(config.data.test_crop, MAX_PATCH_SIZE))
    return create_estimator_task(model, functools.partial(load_data, config.data), model.fit)


def _create_initializer(
    config: ConfigDict, model: PaperNet, psf_generator: PSFGenerator
) -> Callable[[Variables, Dataset], Variables] | None:
    if not config.model.pseudo_inverse:
        return None
    hint = "Set config.model.pseudo_inverse=False for a random initialization."
    if len(config.data.side) > 1:
        raise UsageError(
            "config.data.side must have one name for the pseudo-inverse initialization, "
            f"got {list(config.data.side)}. {hint}"
        )
    for key in ("filters", "taps"):
        if config.model[key] < pseudo_inverse.CHANNEL_COUNT:
            raise UsageError(
                f"config.model.{key} must be at least {pseudo_inverse.CHANNEL_COUNT} for the "
                f"pseudo-inverse initialization, got {config.model[key]}. {hint}"
            )
    radii = np.unique(config.data.train.radius)
    if config.data.continuous:
        radii = np.linspace(radii[0], radii[-1], 5)
    return functools.partial(
        pseudo_inverse.initialize_variables,
        model=model,
        psf_generator=psf_generator,
        side_values=radii[:, None],
        # The default is for variants without this key, and for runs stored before it existed.
        midpoint_smoothing=config.model.get("midpoint_smoothing", 0.0),
    )


def _validate_training_range(encoding: SideEncoding, values: Mapping[str, float]) -> None:
    """Rejects extrapolation, which a network without a Wiener stage cannot do."""
    for column in encoding.columns:
        value = values[column.name]
        if not column.low <= round(value, 4) <= column.high:
            raise UsageError(
                f"{column.name} must be within this model's training range, "
                f"{column.low:g} to {column.high:g}, got {value:g}."
            )


def _compute_wiener_baseline(
    config: ConfigDict, psf_generator: PSFGenerator, data: Dataset, split: Source
) -> SampleMetrics:
    if not len(data.validation):  # On unseen data, there are no images to tune the filter on.
        return {}
    model = ClassicalDeconvolver(psf_generator, "wiener")
    mesh = sharding.create_local_mesh(config.batch_size)
    evaluator = Evaluator(_create_base_task(config, model), config, psf_generator.encoding, mesh)
    metrics, _ = evaluator(model.tune_hyperparameters(data), split)
    return {"wiener_gain_db": metrics["psnr_gain_db"]}


def _select_seen_and_unseen(data_config: ConfigDict, side_values: NDArray[np.float64]) -> Masks:
    """Partitions the samples by whether training had their side values, if both groups exist."""
    columns = zip(data_config.side, side_values.T, strict=True)
    seen = np.all([np.isin(column, data_config.train[name]) for name, column in columns], axis=0)
    if data_config.continuous or seen.all() or not seen.any():
        return {}
    return {"seen": seen, "unseen": ~seen}
