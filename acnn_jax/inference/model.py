"""A trained model, opened from its run directory."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, NDArray

from ..data.side_files import check_map_size, is_side_map, read_side_map
from ..data.sources import Batch, Dataset
from ..errors import UsageError
from ..paths import parse_local_path
from ..predictor import InputSpec, Predictor, SampleLoader, SideValues
from ..runtime import sharding
from ..storage.run_data import check_same_on_all_hosts
from ..storage.run_directory import RunDirectory
from ..task import Task
from ..tiles import map_tiles
from ..training.evaluator import Evaluator, summarize_metrics
from ..variables import Variables
from .batching import batch_by_shape
from .datasets import load_evaluation_data
from .weights import find_weight_mismatch, read_finite_weights

_CACHED_LOADERS = 64  # For side values that recur, such as a camera's.
_RESTORED, _UNCHANGED = "restored", "unchanged: weak evidence for the estimate"
_log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    name: str
    outputs: Any
    # As given or as estimated; empty for maps and static models. Estimates that
    # `InputSpec.verify_estimate` checked also have the key "status".
    side: dict[str, float | str]


class TrainedModel:
    """A run's final weights, with its task, config and side encoding.

    `default_source` replaces the run's training data as the default for evaluation. It is for
    bundled models, whose training data is not on the user's machine.
    """

    def __init__(self, task: Task, run: RunDirectory, default_source: str | None = None) -> None:
        self.run, self.config, self.info = run, run.read_config(), run.read_dataset_info()
        self.side, self.variables = self.info.side, read_finite_weights(run)
        self.task = task.specialize_to(self.info)
        self.input_spec = self.task.predictor.input_spec if self.task.predictor else InputSpec(())
        self.is_bundled, self._default_source = default_source is not None, default_source
        self._weights_checked = self.is_bundled  # The check costs a second trace of the model.
        self._apply = jax.jit(self._check_and_apply)
        self._get_sharded_apply = functools.cache(self._create_sharded_apply)

    def __call__(self, images: ArrayLike, side: SideValues | None = None) -> Any:
        """Applies the model to a batch of images.

        Args:
          images: float32 [B, H, W, C] from 0 to 1.
          side: the side values by name: a scalar or a 2-D map for all the images, or [B] with one
            value for each. Without it, they are estimated.

        Returns:
          The network's outputs, as NumPy arrays. An image whose estimate
          `InputSpec.verify_estimate` rejects is returned unchanged.
        """
        inputs = self._extract_features(images)
        side_arrays = [self.parse_side(row) for row in _split_by_image(side or {}, len(inputs))]
        if side_arrays[0] is None:
            return self._compute_blind_outputs(inputs)[0]
        check_map_size(side_arrays[0], inputs.shape[1:], "each image")
        return self.compute_outputs(inputs, np.array(side_arrays))

    def estimate_side(self, images: ArrayLike) -> NDArray[np.float64]:
        """Estimates the side values of a batch of images.

        Args:
          images: float32 [B, H, W, C] from 0 to 1.

        Returns:
          [B, side values], in their original units and clipped to the training range.
        """
        if self.estimator is None:
            raise UsageError(
                f"With no trained estimator, this model needs the side values {self.side.names}."
            )
        images = np.asarray(images)
        unused_side = self.estimator.side.clip(np.zeros((len(images), len(self.side.names))))
        return self.side.clip(self.side.decode(self.estimator.compute_outputs(images, unused_side)))

    def evaluate(self, source: str | None = None, split: str = "test") -> dict[str, Any]:
        """Scores the model on a split.

        Args:
          source: the data; by default the run's own.
          split: "test" or "validation".

        Returns:
          The task's metrics overall, under "by_side" by side value, and under "blind" with
          estimated side values, if the model has an estimator.
        """
        data, hooks = self.load_data(source), self.task.evaluation
        check_same_on_all_hosts(data)
        samples = getattr(data, split)
        if not len(samples):
            raise UsageError(f"{data.name} has no {split} split.")
        example = samples.batch(np.zeros(1, np.intp), np.random.default_rng(0))
        self.check_weights(example["image"], self.side.encode(example["side"]))
        metrics, sides = self.evaluator(self.variables, samples)
        # A baseline that reads the side values has no meaningful score on shuffled ones.
        baselines = {} if self.config.shuffle_side else hooks.compute_baselines(data, samples)
        result = {"data": data.name, "split": split, "samples": len(sides)}
        result |= hooks.summarize_variables(self.variables)
        result |= summarize_metrics(metrics | baselines, sides, self.side, hooks)
        if self.estimator is not None:
            metrics, _ = self.evaluator(self.variables, samples, self._replace_side_with_estimate)
            result["blind"] = summarize_metrics(metrics | baselines, sides, self.side, hooks)
        return result

    def predict(
        self,
        files: Mapping[str, Path],
        side: SideValues | None = None,
        region: ArrayLike | str | Path | None = None,
        side_by_file: Mapping[str, SideValues] | None = None,
    ) -> Iterator[Prediction]:
        """Applies the model to image files, and writes nothing.

        Args:
          files: paths by name.
          side: the side values of all the files. Without any, they are estimated.
          region: an option of density predictors: a mask, or the path of one.
          side_by_file: further side values for each name.

        Yields:
          One `(name, outputs, side)` for each readable file.

        Raises:
          UsageError: after all the other files, if any could not be read.
        """
        if isinstance(region, str):
            region = parse_local_path(region, "region")
        options, errors = {} if region is None else {"region": region}, []

        @functools.lru_cache(_CACHED_LOADERS)
        def get_loader(*file_side: tuple[str, Any]) -> SampleLoader:
            all_side = {**dict(file_side), **(side or {})}
            if not all_side and self.estimator is not None:
                names = ", ".join(self.side.names)
                _log.info("Running blind: %s is estimated from each image.", names)
            return self.predictor.create_loader(all_side, self.parse_side, **options)

        def load_samples() -> Iterator[Batch]:
            for name, path in files.items():
                load_sample = get_loader(*(side_by_file or {}).get(name, {}).items())
                try:
                    yield load_sample(path) | {"name": name}
                except UsageError as error:
                    errors.append(str(error))

        max_batch_size = 1 if self.input_spec.tile_size else min(len(files), self.config.batch_size)
        for samples, batch_size in batch_by_shape(load_samples(), max_batch_size):
            yield from self._predict_batch(samples, batch_size)
        if errors:
            raise UsageError("\n".join(errors))

    @property
    def predictor(self) -> Predictor[Any]:
        if self.task.predictor is None:
            raise UsageError("To predict, a task needs a `predictor`, but this one's is None.")
        return self.task.predictor

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        multi_host = jax.process_count() > 1
        create_mesh = sharding.create_global_mesh if multi_host else sharding.create_local_mesh
        return Evaluator(self.task, self.config, self.side, create_mesh(self.config.batch_size))

    @functools.cached_property
    def estimator(self) -> TrainedModel | None:
        if self.task.estimator is None or not self.run.estimator.weights_file.exists():
            return None
        return TrainedModel(self.task.estimator, self.run.estimator)

    def load_data(self, source: str | None = None) -> Dataset:
        """Loads `source`, or by default the run's training data."""
        source = self._default_source if source is None else source
        return load_evaluation_data(self.task, self.run, source)

    def check_weights(self, images: Any, sides: Any) -> None:
        """Raises `UsageError` for another model's weights, given a batch of the model's inputs."""
        if self._weights_checked:
            return
        if mismatch := find_weight_mismatch(self.task, self.variables, images, sides):
            raise UsageError(
                f"The weights of {self.run.path} do not match the model in run.json: {mismatch}."
            )
        self._weights_checked = True

    def parse_side_vector(self, side: SideValues | None) -> NDArray[np.float64] | None:
        """Returns `side` in column order, or None if it must be estimated."""
        if not side:
            unused_side = self.side.clip(np.zeros(len(self.side.names)))
            return unused_side if self.task.ignores_side else None
        for name, value in side.items():
            if np.ndim(value):
                raise UsageError(
                    f"Side value {name} must be a scalar for each image, "
                    f"got the shape {np.shape(value)}."
                )
        vector = self.side.row(side)
        if self.input_spec.validate_side:
            self.input_spec.validate_side(self.side.row_to_dict(vector))
        return vector

    def parse_side(self, side: SideValues | None) -> NDArray[np.float64] | None:
        """As `parse_side_vector`, or [rows, columns, side values] for a model that takes maps."""
        has_map = side is not None and any(map(is_side_map, side.values()))
        if not (side and has_map and self.input_spec.accepts_side_maps):
            return self.parse_side_vector(side)
        side_map = read_side_map(side, self.side)
        for extreme in (side_map.min((0, 1)), side_map.max((0, 1))):
            self.parse_side_vector(self.side.row_to_dict(extreme))
        return side_map

    def compute_outputs(
        self, inputs: NDArray[Any], side_values: NDArray[Any], sharded: bool = False
    ) -> Any:
        """Applies the model to side values in their original units; `sharded` uses all devices."""
        sides, tile_size = self.side.encode(side_values), self.input_spec.tile_size
        if sharded and (mesh := sharding.create_local_mesh(len(inputs))).size > 1:
            return jax.device_get(self._get_sharded_apply(mesh)((inputs, sides)))
        if tile_size is None:
            return jax.device_get(self._apply(self.variables, inputs, sides))

        def apply_in_tiles(image: NDArray[Any], side: NDArray[np.float32]) -> NDArray[Any]:
            if side.ndim > 1:
                return map_tiles(self._apply_to_tile, image, tile_size, side)
            return map_tiles(functools.partial(self._apply_to_tile, side=side), image, tile_size)

        return np.stack(list(map(apply_in_tiles, inputs, itertools.cycle(sides), strict=False)))

    def _predict_batch(self, samples: Sequence[Batch], batch_size: int) -> Iterator[Prediction]:
        padded = list(itertools.islice(itertools.cycle(samples), batch_size))
        inputs = self._extract_features(np.stack([sample["image"] for sample in padded]))
        if samples[0]["side"] is None:
            outputs, side_values, is_verified = self._compute_blind_outputs(inputs, sharded=True)
        else:
            side_values, is_verified = np.stack([sample["side"] for sample in padded]), None
            outputs = self.compute_outputs(inputs, side_values, sharded=True)
        report_side = not self.task.ignores_side and side_values.ndim == 2
        for index, sample in enumerate(samples):
            sample_outputs = jax.tree.map(operator.itemgetter(index), outputs)
            side = self.side.row_to_dict(side_values[index]) if report_side else {}
            if is_verified is not None:
                side["status"] = _RESTORED if is_verified[index] else _UNCHANGED
            yield Prediction(
                sample["name"], self.predictor.postprocess(sample_outputs, sample), side
            )

    def _compute_blind_outputs(
        self, inputs: NDArray[Any], sharded: bool = False
    ) -> tuple[Any, NDArray[np.float64], NDArray[np.bool_] | None]:
        """Returns the outputs, the estimates, and the result of `verify_estimate`, if any."""
        estimates, verify = self.estimate_side(inputs), self.input_spec.verify_estimate
        if verify is None:
            return self.compute_outputs(inputs, estimates, sharded), estimates, None
        rows = map(self.side.row_to_dict, estimates)
        mask = np.array(list(map(verify, inputs, rows, strict=True)))
        outputs = inputs.astype(np.float32)
        if mask.any():
            outputs[mask] = self.compute_outputs(inputs[mask], estimates[mask], sharded)
        return outputs, estimates, mask

    def _check_and_apply(self, variables: Variables, images: Any, sides: Any) -> Any:
        self.check_weights(images, sides)
        return self.task.model.apply(variables, images, sides, train=False)

    def _extract_features(self, images: ArrayLike) -> NDArray[Any]:
        extract = self.input_spec.extract_features
        return extract(np.asarray(images)) if extract else np.asarray(images)

    def _apply_to_tile(self, tile: NDArray[Any], side: NDArray[np.float32]) -> NDArray[Any]:
        return np.asarray(self._apply(self.variables, tile[None], side[None])[0])

    def _create_sharded_apply(self, mesh: Mesh) -> Callable[[tuple[Any, Any]], Any]:
        apply: Callable[..., Any] = sharding.jit_data_parallel(
            lambda variables, inputs: self._apply(variables, *inputs), mesh
        )
        variables = sharding.put_on_mesh(self.variables, mesh, sharding.REPLICATED)
        return functools.partial(apply, variables)

    def _replace_side_with_estimate(self, batch: Batch) -> Batch:
        return batch | {"side": self.side.encode(self.estimate_side(batch["image"]))}


def _split_by_image(side: SideValues, image_count: int) -> list[SideValues]:
    """Returns the side values of each image, or `[side]` if no value has the shape [B]."""
    columns = {name: np.asarray(value) for name, value in side.items() if np.ndim(value) == 1}
    for name, column in columns.items():
        if len(column) != image_count:
            raise UsageError(
                f"A 1-D side value {name} must have one element for each of the {image_count} "
                f"images, got {len(column)}. A side map has the shape [rows, columns]."
            )
    return [
        {**side, **{name: column.item(index) for name, column in columns.items()}}
        for index in range(image_count if columns else 1)
    ]
