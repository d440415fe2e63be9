"""The layers of the paper's patch network.

A patch of 33 or 65 pixels passes through stages of 5x5 convolution, ReLU, local response
normalization (LRN) and 2x2 max pooling to a 9x9 feature map. Dense layers then give the density at
its center.

On a CPU, the cheap operations on large feature maps process one image at a time, which fits in the
cache. They are rematerialized in the backward pass, which is faster than reading them from memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from acnn_jax.conditioning import ConditionedConv
from acnn_jax.normalisation import local_response_norm
from acnn_jax.pooling import relu_max_pool

FEATURE_MAP_SIZE, KERNEL_SIZE, COUNT_CLASSES = 9, 5, 16
LRN_ALPHA = 0.1
INPUT_SCALE = 4.0  # Gives pixels a standard deviation of about 1.


@dataclasses.dataclass(frozen=True)
class PatchLayout:
    """The geometry of a network with `stage_count` stages, in pixels."""

    stage_count: int

    @property
    def pooling_factor(self) -> int:
        return 1 << self.stage_count

    @property
    def patch_size(self) -> int:
        return (FEATURE_MAP_SIZE - 1) * self.pooling_factor + 1

    @property
    def receptive_field(self) -> int:
        """The size of a patch with the neighboring pixels that its convolutions read."""
        return (FEATURE_MAP_SIZE + KERNEL_SIZE - 1) * self.pooling_factor - (KERNEL_SIZE - 1)

    @property
    def center(self) -> int:
        """The offset of the patch's center in the receptive field."""
        return KERNEL_SIZE // 2 * (self.pooling_factor - 1) + self.patch_size // 2

    def compute_span(self, patch_count: int, stride: int) -> int:
        """Returns the joint receptive field of `patch_count` patches, `stride` pixels apart."""
        return self.receptive_field + (patch_count - 1) * stride


class PatchLayers(nn.Module):
    """The layers, for zero-centered images [B, H, W, C] and side values [B, Z]."""

    conditioning: Sequence[str]
    filters: Sequence[int]
    hidden: Sequence[int]
    padding: str

    @nn.compact
    def __call__(self, image: Array, side: Array, stride: int, classify: bool) -> dict[str, Array]:
        """Returns outputs [B, rows, columns] at `stride`, a multiple of the pooling factor."""
        x = image * INPUT_SCALE
        for index, (mode, filters) in enumerate(zip(self.conditioning, self.filters, strict=True)):
            stage = _Stage(mode, filters, self.hidden, self.padding, name=f"stage_{index}")
            # Linen cannot create parameters inside the branches of `lax.platform_dependent`.
            if index == 0 and not self.is_initializing():
                x = _apply_first_stage(stage, x, side)
            else:
                x = stage(x, side)
        features = _extract_patch_features(x, stride >> len(self.filters))
        flat_features = lax.collapse(features, 0, 3)
        outputs = {"density": _Head((512, 81, 1), name="density")(flat_features)[:, 0]}
        if classify:
            outputs["people"] = _Head((81, COUNT_CLASSES), name="people")(flat_features)
        return {name: y.reshape(*features.shape[:3], *y.shape[1:]) for name, y in outputs.items()}


class _Stage(nn.Module):
    conditioning: str
    filters: int
    hidden: Sequence[int]
    padding: str

    @nn.compact
    def __call__(self, x: Array, side: Array, conv_method: str = "auto") -> Array:
        y = ConditionedConv(
            features=self.filters,
            kernel_size=(KERNEL_SIZE, KERNEL_SIZE),
            conditioning=self.conditioning,
            hidden=self.hidden,
            padding=self.padding,
            method=conv_method,
            name="conv",
        )(x, side)
        if y.shape[0] == 1:
            return _apply_relu_lrn_pool(y)
        apply_on_cpu = functools.partial(_map_over_images, _apply_relu_lrn_pool)
        pooled: Array = lax.platform_dependent(y, cpu=apply_on_cpu, default=_apply_relu_lrn_pool)
        return pooled


def _apply_relu_lrn_pool(y: Array) -> Array:
    x = local_response_norm(nn.relu(y), LRN_ALPHA)
    return relu_max_pool(jnp.pad(x, [(0, 0), *((0, size % 2) for size in x.shape[1:3]), (0, 0)]))


def _apply_first_stage(stage: _Stage, x: Array, side: Array) -> Array:
    unbound_stage, variables = stage.unbind()
    apply: Callable[..., Any] = functools.partial(unbound_stage.apply, variables)
    # XLA would fuse the default method into each of its consumers in the LRN, and so recompute it.
    apply_with_loop = functools.partial(apply, conv_method="loop")
    apply_on_cpu = functools.partial(_map_over_images, apply_with_loop)
    pooled: Array = lax.platform_dependent(x, side, cpu=apply_on_cpu, default=apply)
    return pooled


def _map_over_images(function: Callable[..., Array], *batches: Array) -> Array:
    """Computes `function(*batches)` for one image at a time, with rematerialization."""
    apply_to_image = jax.checkpoint(lambda sample: function(*sample), prevent_cse=False)
    outputs: Array = lax.map(apply_to_image, [batch[:, None] for batch in batches])
    return outputs[:, 0]


class _Head(nn.Module):
    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width, kernel_init=nn.initializers.he_normal())(x))
        return nn.Dense(self.widths[-1], kernel_init=nn.initializers.normal(0.01))(x)


def _extract_patch_features(x: Array, step: int) -> Array:
    """Returns [B, rows, columns, 9 * 9 * C]: each patch's feature map in column-major order."""
    for axis in (1, 2):
        length = x.shape[axis] - FEATURE_MAP_SIZE + 1
        slices = [lax.slice_in_dim(x, i, i + length, step, axis) for i in range(FEATURE_MAP_SIZE)]
        x = jnp.concatenate(slices, -1)
    return x
