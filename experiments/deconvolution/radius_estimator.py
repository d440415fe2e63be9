"""Blind estimation of a disk PSF's radius, with spectral features and a random forest.

A disk's transfer function has rings of zeros, at frequencies that depend on its radius. The
features are the image's radially averaged log power spectrum, and the correlation of that
spectrum's minima with a template for each candidate radius.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Submodules are imported lazily, which shortens the startup of inference.
from flax import linen as nn
from jax import Array, lax
from ml_collections import ConfigDict
from numpy.typing import DTypeLike, NDArray

from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.data.sources import Dataset
from acnn_jax.variables import Variables

from .data import RandomCrops

if TYPE_CHECKING:
    from sklearn.ensemble import RandomForestRegressor

MAX_PATCH_SIZE = FFT_SIZE = 256
_MAX_PATCH_COUNT = 9
_BIN_COUNT = FFT_SIZE // 2
CANDIDATE_RADII = np.geomspace(1.2, 20, 100)


def compute_tapered_luma(images: Any) -> Any:
    """Returns the zero-mean, windowed luma [B, H, W] of NumPy or JAX `images` [B, H, W, 3]."""
    luma = images @ np.array([0.3, 0.59, 0.11], np.float32)
    taper = np.outer(*(scipy.signal.windows.tukey(size + 2, 0.6)[1:-1] for size in luma.shape[1:]))
    taper = (taper / np.linalg.norm(taper))[None].astype(np.float32)
    return (luma - luma.mean((1, 2), keepdims=True)) * taper


def compute_disk_transfer(frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the transfer functions [CANDIDATE_RADII, frequencies], in cycles per pixel."""
    phase = 2 * np.pi * CANDIDATE_RADII[:, None] * frequencies
    return np.asarray(2 * scipy.special.j1(phase) / phase)


def compute_features(image: Array) -> Array:
    """Returns the features [B, F] of images [B, H, W, 3] of at most 256x256 pixels."""
    spectrum = jnp.fft.rfft2(compute_tapered_luma(image), (FFT_SIZE,) * 2)
    bin_indices, detrending, templates = _compute_feature_matrices()
    power = lax.collapse(spectrum.real**2 + spectrum.imag**2, 1)
    with jax.default_matmul_precision("highest"):
        log_power = jnp.log(jax.ops.segment_sum(power.T, bin_indices, _BIN_COUNT).T + 1e-7)
        log_power -= np.log(np.bincount(bin_indices)[None, :_BIN_COUNT], dtype=np.float32)
        scores = log_power @ detrending @ templates
    best_radius = jnp.asarray(CANDIDATE_RADII, jnp.float32)[scores.argmax(1), None]
    bands = log_power.reshape(len(image), -1, 4).mean(-1)
    return jnp.concatenate(
        [best_radius, scores.max(1, keepdims=True), scores[:, ::2], bands, jnp.diff(bands)], 1
    )


@functools.cache
def _compute_feature_matrices() -> tuple[
    NDArray[np.intp], NDArray[np.float32], NDArray[np.float32]
]:
    """Returns each frequency's radial bin, a detrending matrix, and each candidate's template."""
    distances = np.hypot(np.fft.fftfreq(FFT_SIZE)[:, None], np.fft.rfftfreq(FFT_SIZE))
    bin_indices = np.rint(distances * FFT_SIZE).astype(np.intp).ravel()
    frequencies = np.maximum(np.arange(_BIN_COUNT), 0.5) / FFT_SIZE
    detrending = np.eye(_BIN_COUNT) - scipy.signal.savgol_filter(np.eye(_BIN_COUNT), 31, 2)
    # Natural images have an amplitude of about 1 / f, down to the noise floor.
    power = (compute_disk_transfer(frequencies) / frequencies) ** 2
    log_power = np.log(scipy.ndimage.gaussian_filter1d(power, 0.8) + 0.3)
    templates = log_power @ detrending * (frequencies * CANDIDATE_RADII[:, None] > 0.35)
    templates /= np.linalg.norm(templates, axis=1, keepdims=True)
    return bin_indices, detrending.astype(np.float32), templates.T.astype(np.float32)


class RadiusEstimator(nn.Module):
    """Predicts the standardized side values, as the median over trees and image patches."""

    patch_size: int

    def __call__(self, image: Array, side: Array, train: bool = False) -> Array:
        trees = jax.tree.map(jnp.asarray, self.variables["params"])
        patches = jax.vmap(functools.partial(select_textured_patches, patch_size=self.patch_size))(
            image
        )
        predictions = predict_per_tree(trees, compute_features(lax.collapse(patches, 0, 2)))
        return jnp.median(predictions.reshape(len(image), -1, predictions.shape[-1]), axis=1)

    def fit(self, config: ConfigDict, data: Dataset) -> Variables:
        """Fits a scikit-learn forest to `config.steps` batches, and returns its trees as arrays."""
        from sklearn.ensemble import RandomForestRegressor  # A slow import that inference skips.

        assert isinstance(data.train, RandomCrops)
        crops = dataclasses.replace(data.train, crop_size=self.patch_size)
        get_batch = create_training_batch_fn(crops, data.side, config.batch_size, config.seed)
        extract_features, batches = jax.jit(compute_features), map(get_batch, range(config.steps))
        pairs = [(np.asarray(extract_features(batch["image"])), batch["side"]) for batch in batches]
        features, targets = map(np.concatenate, zip(*pairs, strict=True))
        forest = RandomForestRegressor(
            config.trees, max_leaf_nodes=config.leaves, max_features=0.3, random_state=config.seed
        )
        forest.fit(features, targets if targets.shape[1] > 1 else targets[:, 0])
        return {"params": convert_forest_to_arrays(forest)}


def select_textured_patches(image: Any, patch_size: int) -> Any:
    """Returns the patches of highest total variation. Flat ones do not depend on the PSF."""
    xp = image.__array_namespace__()
    height, width = (min(size, patch_size) for size in image.shape[:2])
    rows, columns = image.shape[0] // height, image.shape[1] // width
    grid = image[: rows * height, : columns * width].reshape(rows, height, columns, width, 3)
    subsampled = grid[:, ::4, :, ::4, 1]
    variation = sum(abs(xp.diff(subsampled, axis=axis)).sum((1, 3)) for axis in (1, 3))
    indices = xp.argsort(-xp.ravel(variation), stable=True)[:_MAX_PATCH_COUNT]
    return grid[indices // columns, :, indices % columns]


def predict_per_tree(trees: Mapping[str, Array], features: Array) -> Array:
    """Returns the leaf values [B, trees, Z] for `features` [B, F]."""

    def traverse_tree(tree: Mapping[str, Array], sample: Array) -> Array:
        def select_child(node: Array) -> Array:
            is_right = sample[tree["feature"][node]] > tree["threshold"][node]
            return tree["children"][node, is_right.astype(int)].astype(node.dtype)

        root = jnp.zeros_like(sample, int, shape=())
        leaf = lax.while_loop(lambda node: tree["children"][node, 0] > 0, select_child, root)
        return tree["value"][leaf]

    return jax.vmap(jax.vmap(traverse_tree, (0, None)), (None, 0))(trees, features)


def convert_forest_to_arrays(forest: RandomForestRegressor) -> dict[str, NDArray[Any]]:
    """Returns arrays [trees, nodes, ...], with each tree padded to the largest node count."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    node_count = max(tree.node_count for tree in trees)

    def pad_and_stack(arrays: list[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        return np.stack([np.resize(x, (node_count, *x.shape[1:])) for x in arrays]).astype(dtype)

    children = [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
    return {
        "children": pad_and_stack(children, np.min_scalar_type(-node_count)),
        "feature": pad_and_stack([tree.feature for tree in trees], np.int16),
        "threshold": pad_and_stack([tree.threshold for tree in trees], np.float32),
        "value": pad_and_stack([tree.value[..., 0] for tree in trees], np.float32),
    }
