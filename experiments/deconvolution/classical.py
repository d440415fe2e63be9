"""The classical baselines, with hyperparameters tuned for each blur on the validation split."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax
from numpy.typing import NDArray

from acnn_jax.data.sources import Batch, Dataset
from acnn_jax.variables import Variables

from ..common.image_metrics import compute_psnr
from .blur import PSFGenerator
from .data import CenterCrops
from .spectra import FourierGrid, compute_wiener_filter, opponent_to_rgb, rgb_to_opponent

_BOUNDARY_ITERATIONS = 12
_MAX_TUNING_IMAGES = 30
_SEARCH_RATIO = 1.5  # Between consecutive candidate values of a hyperparameter.
_MIN_IMPROVEMENT_DB = 1e-3


def deconvolve_wiener(image: Array, psfs: Array, penalty_weights: Array) -> Array:
    """Uses a gradient prior. `penalty_weights` is [B, 1], or [B, 2] for luma and chroma."""
    grid = FourierGrid(*image.shape[1:3])
    otf = grid.compute_otf(psfs)
    penalty = penalty_weights[:, [0, -1, -1], None, None] * grid.compute_gradient_penalty()
    scene = grid.extrapolate_image(rgb_to_opponent(image), otf, penalty, _BOUNDARY_ITERATIONS)
    restored = grid.apply_filter(scene, compute_wiener_filter(otf, penalty))
    return opponent_to_rgb(grid.crop_image(restored))


def deconvolve_richardson_lucy(image: Array, psfs: Array, iterations: Array) -> Array:
    """Runs `iterations` [B, 1] updates on each image.

    The scene extends beyond the image. Each pixel's update is normalized by the fraction of its
    PSF that falls inside the image (Bertero and Boccacci, 2005).
    """
    grid, observed = FourierGrid(*image.shape[1:3]), jnp.moveaxis(image, -1, 1)
    otf = grid.compute_otf(psfs)
    coverage = grid.apply_filter(jnp.ones_like(observed[:, :1]), otf)

    def update_scene(iteration: Array, scene: Array) -> Array:
        ratio = observed / jnp.maximum(grid.crop_image(grid.apply_filter(scene, otf)), 1e-4)
        factor = 1 + grid.apply_filter(ratio - 1, otf) / jnp.maximum(coverage, 1e-2)
        return jnp.where(iteration < iterations[..., None, None], scene * factor, scene)

    stop = jnp.ceil(iterations.max()).astype(int)
    scene = lax.fori_loop(jnp.zeros_like(stop), stop, update_scene, grid.pad_with_ramps(observed))
    return jnp.moveaxis(grid.crop_image(scene), 1, -1)


class Method(NamedTuple):
    deconvolve: Callable[[Array, Array, Array], Array]
    initial_hyperparameters: tuple[float, ...]


METHODS = {
    "wiener": Method(deconvolve_wiener, (0.012,)),
    "colour_wiener": Method(deconvolve_wiener, (0.007, 0.2)),
    "richardson_lucy": Method(deconvolve_richardson_lucy, (12.0,)),
}


class ClassicalDeconvolver(nn.Module):
    """Applies one of `METHODS`, with the hyperparameters tuned for the nearest side values.

    Its params are "sides" [S, Z] and the corresponding hyperparameters, "settings" [S, N].
    """

    psf_generator: PSFGenerator
    method: str

    def __call__(self, image: Array, side: Array, train: bool = False) -> Array:
        params = self.variables["params"]
        nearest = ((side[:, None] - jnp.asarray(params["sides"])[None]) ** 2).sum(-1).argmin(1)
        restored: Array = self._restore_image(image, side, jnp.asarray(params["settings"])[nearest])
        return restored

    @nn.nowrap
    def tune_hyperparameters(self, data: Dataset) -> Variables:
        """Maximizes the PSNR on validation images, for each degradation of the test split."""
        assert isinstance(data.validation, CenterCrops)
        assert isinstance(data.test, CenterCrops)
        image_count = min(len(data.validation.readers), _MAX_TUNING_IMAGES)

        @jax.jit
        def compute_mean_psnr(batch: Batch, hyperparameters: Array) -> Array:
            def score_sample(sample: Batch) -> Array:
                image = self._restore_image(sample["image"], sample["side"], hyperparameters[None])
                return compute_psnr(image, sample["sharp"])

            samples = {name: array[:, None] for name, array in batch.items()}
            return jnp.mean(lax.map(score_sample, samples))

        sides, optima = [], []
        optimum = METHODS[self.method].initial_hyperparameters
        for degradation in data.test.degradations:
            crops = dataclasses.replace(data.validation, degradations=[degradation])
            batch = crops.batch(np.arange(image_count), np.random.default_rng(0))
            batch["side"] = self.psf_generator.encoding.encode(batch["side"])
            optimum = _coordinate_search(functools.partial(compute_mean_psnr, batch), optimum)
            sides.append(batch["side"][0])
            optima.append(optimum)
        return {"params": {"sides": np.stack(sides), "settings": np.array(optima, np.float32)}}

    @nn.nowrap
    def _restore_image(self, image: Array, side: Array, hyperparameters: Array) -> Array:
        psfs = self.psf_generator(side)
        return METHODS[self.method].deconvolve(image, psfs, hyperparameters).clip(0, 1)


def _coordinate_search(
    compute_score: Callable[[NDArray[np.float32]], Array], initial_values: Sequence[float]
) -> tuple[float, ...]:
    """Scales each value up, or else down, while the score improves by `_MIN_IMPROVEMENT_DB`."""
    best = np.array(initial_values, np.float32)
    best_score = compute_score(best)
    for axis in np.eye(len(best), dtype=np.float32):
        for ratio in (_SEARCH_RATIO**axis, _SEARCH_RATIO**-axis):
            previous_score = best_score
            while (score := compute_score(best * ratio)) > best_score + _MIN_IMPROVEMENT_DB:
                best, best_score = best * ratio, score
            if best_score > previous_score:
                break
    return tuple(best.tolist())
