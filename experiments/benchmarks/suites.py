"""The benchmark suites: the cases and the implementations that each one times."""

import collections
import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np

from acnn_jax.backbones import BACKBONES, FeatureExtractor
from acnn_jax.backbones.weights import read_weights
from acnn_jax.convolution import METHODS
from acnn_jax.errors import UsageError

from ..commands.runs import load_model
from . import boosting, frames, layer, step
from .cases import CASES, MAP_CASE, TILE_CASES, Case, format_shape
from .timing import BenchmarkFn, Timings, measure_median_milliseconds

_DEFAULT_SUITES = ("layer", "maps", "step", "frame")
_log = logging.getLogger(__name__)


def run_benchmark(
    suite: str | None = None, cases: Iterable[Case] = CASES, data: str = ""
) -> dict[str, Any]:
    """Runs benchmark suites.

    Args:
      suite: the name of one suite; by default, it runs "layer", "maps", "step" and "frame".
      cases: the layer shapes for "layer" and "methods".
      data: the source of labeled images for "boosting"; by default, it uses synthetic features.

    Returns:
      The hardware, the library versions, and "milliseconds" by suite, case and implementation.
    """
    boosting_result: dict[str, Any] = {}

    def time_boosting() -> Timings:
        boosting_result["data"], timings, boosting_result["accuracy"] = boosting.time_fits(data)
        return timings

    # cli/parser.py repeats these names, because it must not import JAX.
    suites: dict[str, Callable[[], Timings]] = {
        "layer": lambda: _time_layers(cases),
        "maps": _time_side_maps,
        "tiles": _time_tile_maps,
        "motion": _time_motion_model,
        "step": _time_training_steps,
        "frame": _time_frame_inference,
        "methods": lambda: _time_methods(cases),
        "features": _time_feature_extraction,
        "boosting": time_boosting,
    }
    if suite is not None and suite not in suites:
        raise UsageError(f"suite must be one of {', '.join(suites)}, got {suite!r}.")
    if _import_pytorch_baseline("pytorch") is None:
        _log.warning("Skipping the PyTorch baselines: install the `peers` extra to include them.")
    libraries = ["jax", *filter(importlib.util.find_spec, ("torch", "xgboost"))]
    versions = {name: importlib.import_module(name).__version__ for name in libraries}
    milliseconds = {name: suites[name]() for name in ([suite] if suite else _DEFAULT_SUITES)}
    return {
        "hardware": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": versions,
        "milliseconds": milliseconds,
        **boosting_result,
    }


def _time_layers(cases: Iterable[Case]) -> Timings:
    timings, pytorch = {}, _import_pytorch_baseline("pytorch")
    for case in cases:
        _log.info("Timing %s", case)
        functions = {
            "adaptive_conv": layer.create_function_benchmark(case, "auto"),
            "AdaptiveConv": layer.create_module_benchmark(case),
            "nn.Conv": layer.create_static_benchmark(case),
            "AdaptiveConv, split": layer.create_module_benchmark(case, sharded=True),
            "nn.Conv, split": layer.create_static_benchmark(case, sharded=True),
            "vmap(conv)": layer.create_function_benchmark(case, "native"),
        }
        baselines = {"PyTorch": pytorch.create_layer_benchmarks(case)} if pytorch else {}
        timings[str(case)] = _time_with_baselines(functions, baselines)
    return timings


def _time_side_maps() -> Timings:
    per_row, per_pixel = (MAP_CASE.spatial_shape[0], 1), MAP_CASE.spatial_shape
    functions = {
        "nn.Conv": layer.create_static_benchmark(MAP_CASE),
        "per row, L = 4": layer.create_side_map_benchmark(MAP_CASE, per_row, (8, 4)),
        "per row, L = 40": layer.create_side_map_benchmark(MAP_CASE, per_row, (10, 40)),
        "per pixel, L = 4": layer.create_side_map_benchmark(MAP_CASE, per_pixel, (8, 4)),
    }
    return {str(MAP_CASE): measure_median_milliseconds(functions)}


def _time_tile_maps() -> Timings:
    map_shapes = {"per sample": (1, 1), "8 bands": (8, 1)}
    map_shapes |= {f"{count}x{count} tiles": (count, count) for count in (2, 4, 8)}
    timings = {}
    for case in TILE_CASES:
        functions = {
            name: layer.create_side_map_benchmark(case, map_shape, (32, 16))
            for name, map_shape in map_shapes.items()
        }
        timings[str(case)] = measure_median_milliseconds(functions)
    return timings


def _time_motion_model() -> Timings:
    model, timings = load_model("motion"), {}
    blur_lengths = {"one blur": 11, "side map": np.linspace(0, 15, 64).reshape(8, 8)}
    for height, width in ((320, 480), (1024, 1024), (850, 1200)):
        image = np.random.default_rng(0).random((1, height, width, 3), np.float32)
        timings[format_shape((width, height))] = measure_median_milliseconds(
            {
                name: functools.partial(model, image, {"length": length, "angle": 30})
                for name, length in blur_lengths.items()
            }
        )
    return timings


def _time_training_steps() -> Timings:
    experiments = {
        step.DIGITS_CONFIG: (step.create_digits_pipeline, "pytorch_digits"),
        step.DEBLUR_CONFIG: (step.create_deblur_pipeline, "pytorch_deblur"),
        step.COUNTING_CONFIG: (step.create_counting_pipeline, "pytorch_counting"),
    }
    timings = {}
    for config_name, (create_pipeline, module_name) in experiments.items():
        load_next_batch, pytorch = create_pipeline(), _import_pytorch_baseline(module_name)
        batch = load_next_batch()
        # The PyTorch baselines use fused AdamW.
        functions = {"with Adam": step.create_step_benchmark(config_name, batch, "adamw")}
        if config_name == step.DIGITS_CONFIG:
            functions["with Muon"] = step.create_step_benchmark(config_name, batch, "muon")
        functions["input pipeline"] = load_next_batch
        baselines = pytorch.create_step_benchmarks(batch) if pytorch else {}
        timings[config_name] = _time_with_baselines(functions, baselines)
    return timings


def _time_frame_inference() -> Timings:
    timings, pytorch = {}, _import_pytorch_baseline("pytorch_counting")
    frame, side = frames.create_random_frame()
    for stride in (8, 4):
        timings[f"{step.COUNTING_CONFIG}, 238x158, stride {stride}"] = _time_with_baselines(
            {"ours": frames.create_patch_network_benchmark(stride)},
            {"PyTorch": pytorch.create_frame_benchmarks(frame, side, stride)} if pytorch else {},
        )
    with frames.open_crowd_model_benchmark() as predict_counts:
        case_name = f"crowd, {frames.JPEG_COUNT} JPEGs of 640x480 to counts"
        timings[case_name] = measure_median_milliseconds({"ours": predict_counts})
    return timings


def _time_feature_extraction() -> Timings:
    timings, pytorch = {}, _import_pytorch_baseline("pytorch_backbones")
    images = np.random.default_rng(0).random((32, 224, 224, 3), np.float32)
    for name in ("vgg16", "resnet18"):
        arrays = read_weights(BACKBONES[name].weights)
        timings[f"{name}, {len(images)} images"] = _time_with_baselines(
            {"ours": functools.partial(FeatureExtractor(name), images)},
            {"PyTorch": pytorch.create_feature_benchmarks(name, arrays, images)} if pytorch else {},
        )
    return timings


def _time_methods(cases: Iterable[Case]) -> Timings:
    # "native" takes minutes on a CPU, and the layer suite times it.
    methods = [name for name in METHODS if name != "native" or jax.default_backend() != "cpu"]
    return {
        str(case): measure_median_milliseconds(
            {method: layer.create_function_benchmark(case, method) for method in ("auto", *methods)}
        )
        for case in cases
    }


def _time_with_baselines(
    functions: Mapping[str, BenchmarkFn], baselines: Mapping[str, Iterable[BenchmarkFn]]
) -> dict[str, float]:
    """Times `functions` and every variant of each baseline, and reports the fastest variants."""
    variants = {
        name: {f"{name} {index}": function for index, function in enumerate(baseline)}
        for name, baseline in baselines.items()
    }
    medians = measure_median_milliseconds({**functions, **collections.ChainMap(*variants.values())})
    fastest = {name: min(medians[key] for key in keys) for name, keys in variants.items()}
    return {name: medians[name] for name in functions} | fastest


def _import_pytorch_baseline(module_name: str) -> ModuleType | None:
    """Imports a module of this package, or returns None if PyTorch is not installed."""
    if not importlib.util.find_spec("torch"):
        return None
    return importlib.import_module(f".{module_name}", __package__)
