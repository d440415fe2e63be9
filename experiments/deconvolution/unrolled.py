"""An unrolled network that alternates Wiener filters and small U-Nets.

Each stage deconvolves the residual between the observation and the reblurred estimate, and a U-Net
corrects the result. Each U-Net's input and output convolutions are conditioned on the side values.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from acnn_jax.conditioning import ConditionedConv

from ..common.unet import UNet, depth_to_space, space_to_depth
from .blur import PSFGenerator
from .spectra import FourierGrid, compute_wiener_filter, opponent_to_rgb, rgb_to_opponent

_CORRECTION_SCALE = 8.0  # Brings corrections to about the scale of the features.
_BOUNDARY_ITERATIONS = 5
# JPEG degrades chroma more than luma.
_PENALTY_WEIGHTS = np.array([0.006, 0.1, 0.1], np.float32).reshape(1, 3, 1, 1)


class UnrolledNet(nn.Module):
    """Restores an image of any size.

    Attributes:
      psf_generator: maps the side values to the PSFs of the Wiener filters.
      conditioning: the mode of the conditioned convolutions, as in `ConditionedConv`.
      stages: the number of stages, each with one Wiener filter and one U-Net.
      widths: the channels at each U-Net level. The first has half the image's resolution.
      blocks: the number of residual blocks at each level.
      hidden: the widths of each manifold's hidden layers.
      both_ways: whether inference uses test-time augmentation, at twice the cost. It averages over
        a rotation by 180 degrees, under which every PSF is invariant.
    """

    psf_generator: PSFGenerator
    conditioning: str
    stages: int
    widths: Sequence[int]
    blocks: Sequence[int]
    hidden: Sequence[int]
    both_ways: bool = False

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> Array:
        if train:
            return self._restore_image(image, side)
        if not self.both_ways:
            return self._restore_image(image, side).clip(0, 1)
        augmented = jnp.concatenate([image, jnp.flip(image, (1, 2))])
        upright, rotated = jnp.split(self._restore_image(augmented, jnp.tile(side, (2, 1))), 2)
        return ((upright + jnp.flip(rotated, (1, 2))) / 2).clip(0, 1)

    def _restore_image(self, image: Array, side: Array) -> Array:
        grid, observed = FourierGrid(*image.shape[1:3]), rgb_to_opponent(image)
        otf = grid.compute_otf(self.psf_generator(side))
        penalty = jnp.asarray(_PENALTY_WEIGHTS * grid.compute_gradient_penalty())
        scene = grid.extrapolate_image(observed, otf, penalty, _BOUNDARY_ITERATIONS)
        features = jnp.zeros(())
        for stage in range(self.stages):
            # The first stage's prior is on images. Later ones are on the estimate's error, whose
            # spectrum is flatter.
            penalty = _LearnedPenalty(0.5 if stage else 1.0, name=f"penalty_{stage}")(grid, side)
            if stage == 0:
                scene = grid.apply_filter(scene, compute_wiener_filter(otf, penalty))
                delta = grid.crop_image(scene) - observed
            else:
                residual = observed - grid.crop_image(grid.apply_filter(scene, otf))
                update = grid.apply_filter(residual, compute_wiener_filter(otf, penalty))
                scene, delta = scene + update, grid.crop_image(update)
            estimate = grid.crop_image(scene)
            planes = jnp.concatenate([2 * estimate, _CORRECTION_SCALE * delta], 1)
            correction, features = self._predict_correction(planes, features, side, stage)
            estimate += grid.crop_image(correction) / _CORRECTION_SCALE
            scene = grid.insert_image(scene, estimate)
        return opponent_to_rgb(estimate)

    def _predict_correction(
        self, planes: Array, previous_features: Array, side: Array, stage: int
    ) -> tuple[Array, Array]:
        """Returns a correction to the estimate, and the features for the next stage."""
        conv = functools.partial(
            ConditionedConv, conditioning=self.conditioning, hidden=self.hidden
        )
        initializers = nn.initializers
        head = conv(
            self.widths[0], (3, 3), kernel_init=initializers.lecun_normal(), name=f"head_{stage}"
        )
        tail = conv(3 * 4, (1, 1), kernel_init=initializers.zeros, name=f"tail_{stage}")
        padding = [(0, -size % 2 ** len(self.widths)) for size in planes.shape[2:]]
        x = head(space_to_depth(jnp.pad(planes, [(0, 0), (0, 0), *padding], "edge")), side)
        features = UNet(self.widths, self.blocks, name=f"unet_{stage}")(previous_features + x)
        return depth_to_space(tail(features, side)), features


class _LearnedPenalty(nn.Module):
    """A power law in the frequency for each plane. The side values set its weight and exponent."""

    initial_exponent: float

    @nn.compact
    def __call__(self, grid: FourierGrid, side: Array) -> Array:
        offsets = nn.Dense(6, kernel_init=nn.initializers.zeros)(side).reshape(-1, 2, 3, 1, 1)
        exponent = self.initial_exponent + offsets[:, 1]
        log_penalty = exponent * np.log(grid.compute_gradient_penalty() + 1e-3)
        return jnp.exp(4 * offsets[:, 0] + log_penalty) * _PENALTY_WEIGHTS
