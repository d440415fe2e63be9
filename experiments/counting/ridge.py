"""The classical baseline: ridge regression from local binary patterns (LBP) to the count."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from ml_collections import ConfigDict

from acnn_jax.data.sources import Dataset, Source
from acnn_jax.variables import Variables

from ..common.density.maps import Floats
from .frames import CountingFacts

RADII = (1, 2, 4)
PATTERN_COUNT = 256

_NEIGHBOR_OFFSETS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
_FEATURE_COUNT = len(RADII) * PATTERN_COUNT
_FOLD_COUNT = 5
_PENALTIES = np.logspace(2, 9, 29)


class PatternRidge(nn.Module):
    """A count that is linear in the LBP histogram, expressed as a density for each pattern."""

    stride: ClassVar[int] = 1

    @nn.compact
    def __call__(self, image: Array, side: Array, train: bool = False) -> dict[str, Array]:
        weights = self.param("weights", nn.initializers.zeros, (_FEATURE_COUNT,))
        return {"density": weights[compute_lbp_codes(image)].sum(0)}

    @nn.nowrap
    def fit(self, config: ConfigDict, data: Dataset[CountingFacts]) -> Variables:
        """Selects the penalty by cross-validation on contiguous blocks of the training frames."""
        from sklearn.linear_model import RidgeCV  # Imported here to keep inference start-up fast.

        # No intercept, so that a count grows with its region. The model can still express a
        # constant density, subject to the penalty, as every pixel has one pattern for each radius.
        regressor = RidgeCV(
            _PENALTIES,
            fit_intercept=False,
            scoring="neg_mean_absolute_error",
            cv=min(_FOLD_COUNT, len(data.train)),
        ).fit(*_compute_histograms(data.train))
        return {"params": {"weights": regressor.coef_.astype(np.float32)}}


@jax.jit
def compute_lbp_codes(image: Array) -> Array:
    """Returns [radii, B, H, W]: a bit for each brighter neighbor, plus 256 * the radius index."""
    gray, margin = image[..., 0], max(RADII)
    padded = jnp.pad(gray, [(0, 0), (margin, margin), (margin, margin)], "edge")
    codes = []
    for index, radius in enumerate(RADII):
        code = jnp.full(gray.shape, index * PATTERN_COUNT)
        for bit, (dy, dx) in enumerate(_NEIGHBOR_OFFSETS):
            shifted = padded[:, margin + dy * radius :, margin + dx * radius :]
            code += (shifted[:, : gray.shape[1], : gray.shape[2]] > gray) * 2**bit
        codes.append(code)
    return jnp.stack(codes)


def _compute_histograms(frames: Source) -> tuple[Floats, Floats]:
    """Returns each frame's LBP histogram in the region of interest, and its count."""
    histograms, counts = [], []
    for index in range(len(frames)):
        batch = frames.batch(np.array([index]), np.random.default_rng(0))
        codes, areas = np.broadcast_arrays(compute_lbp_codes(batch["image"]), batch["areas"][:, 0])
        histograms.append(np.bincount(codes.ravel(), areas.ravel(), _FEATURE_COUNT))
        counts.append(batch["counts"][0, 0])
    return np.array(histograms), np.array(counts)
