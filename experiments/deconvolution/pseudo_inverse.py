"""Initializes the paper's network as a deconvolution, after Xu, Ren, Liu and Jia (NIPS 2014).

The SVD of a pseudo-inverse kernel is a sum of vertical filters followed by horizontal ones, which
is what the first two layers compute. An ACNN's manifolds are fitted to one such kernel for each
training radius. The CNN gets the single kernel that is optimal over those radii, and CNN-X adds
gated units that switch to each radius's kernel. The remaining channels keep their random filters,
with zero weights in the next layer.

In shapes, S is the number of side values, J the number of first-layer channels, and O the number
of second-layer channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Submodules are imported lazily, which shortens the startup of inference.
from jax import Array
from numpy.typing import NDArray

from acnn_jax import manifold
from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.data.sources import Dataset
from acnn_jax.variables import Params, Variables

from .blur import PSFGenerator
from .paper import EPSILON, NEGATIVE_SLOPE, PaperNet
from .spectra import OPPONENT_BASIS, FourierGrid

type FloatArray = NDArray[np.floating]

CHANNEL_COUNT = 12  # The number of channels that the deconvolution uses in each layer.
_RANKS = (8, 2, 2)  # First-layer channels: separable terms for luma and each chroma plane.
_UNITS_PER_COLOR = 4  # Second-layer channels: leaky ReLUs that approximate the logit.
_PENALTY_WEIGHTS = (0.012, 0.2, 0.2)
_LINEAR_OFFSET = 4.0  # In standard deviations. It keeps a leaky ReLU in its linear region.
_MIN_SWITCH_RANK = 4
_GATE_GAIN = 3.0
_LOGIT_SLOPE = 5.0  # At a typical brightness.
_CALIBRATION_BATCH_COUNT = 32


class _TargetWeights(NamedTuple):
    """The network without batch norms. A second-layer unit is f(sign * (x - threshold))."""

    vertical: FloatArray  # [S, taps, inputs, J]
    horizontal: FloatArray  # [S, taps, J, O]
    thresholds: FloatArray  # [O]
    signs: FloatArray  # [O]
    fusion: FloatArray  # [O, 3]


def initialize_variables(
    variables: Variables,
    data: Dataset,
    *,
    model: PaperNet,
    psf_generator: PSFGenerator,
    side_values: FloatArray,
    midpoint_smoothing: float,
) -> Variables:
    """Returns a copy of `variables` with which `model` applies the pseudo-inverse.

    Args:
      variables: randomly initialized variables.
      data: its training split calibrates the batch norms.
      model: the network.
      psf_generator: maps standardized side values to PSFs.
      side_values: [S, 1], in ascending order: the values at which to fit the filters.
      midpoint_smoothing: if positive, adds a filter midway between each two adjacent
        `side_values`: the pseudo-inverse of their mean PSF, with the penalty multiplied by this
        factor. Without it the manifold interpolates the two inverses, which amplifies the
        frequencies at which their signs differ.
    """
    sides, target = _design_weights(model, psf_generator, side_values, midpoint_smoothing)
    variables = jax.tree.map(np.array, variables)
    params = variables["params"]

    def initialize_layer(
        name: str, kernel: FloatArray, bias: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        _set_layer_weights(params[name]["conv"], sides, kernel, bias)
        mean, std = _calibrate_batch_norm(model, variables, name, data)
        return mean[: kernel.shape[-1]], std[: kernel.shape[-1]]

    mean, std = initialize_layer("vertical", target.vertical[:, :, None])
    params["vertical_norm"]["bias"][: len(mean)] = _LINEAR_OFFSET

    # Each subsequent layer first inverts the preceding batch norm.
    kernel = target.horizontal * std[:, None]
    bias = np.einsum("stjo,j->so", kernel, mean / std - _LINEAR_OFFSET)
    mean, std = initialize_layer("horizontal", kernel[:, None], bias)
    params["horizontal_norm"]["scale"][: len(mean)] = target.signs
    params["horizontal_norm"]["bias"][: len(mean)] = target.signs * (mean - target.thresholds) / std

    kernel = np.tile(target.fusion * std[:, None], (len(target.vertical), 1, 1, 1, 1))
    mean, std = initialize_layer("fusion", kernel)
    params["fusion_norm"]["scale"][:], params["fusion_norm"]["bias"][:] = std, mean
    return dict(variables)


def _design_weights(
    model: PaperNet, psf_generator: PSFGenerator, side_values: FloatArray, midpoint_smoothing: float
) -> tuple[FloatArray, _TargetWeights]:
    """Returns the standardized side values, including any midpoints, and their weights."""
    sides = psf_generator.encoding.encode(side_values)
    psfs = np.asarray(psf_generator(sides))
    inverses = np.stack([compute_pseudo_inverse(psf[None], model.taps) for psf in psfs])
    if midpoint_smoothing:
        mean_psfs, indices = (psfs[1:] + psfs[:-1]) / 2, np.arange(1, len(sides))
        midpoint_inverses = [
            compute_pseudo_inverse(psf[None], model.taps, midpoint_smoothing) for psf in mean_psfs
        ]
        inverses = np.insert(inverses, indices, midpoint_inverses, 0)
        sides = np.insert(sides, indices, (sides[1:] + sides[:-1]) / 2, 0)
    if model.conditioning == "adaptive":
        return sides, _design_deconvolution(inverses)

    shared_inverse = compute_pseudo_inverse(psfs, model.taps)[None]
    switch_rank = (model.filters - CHANNEL_COUNT - 1) // len(sides)
    if model.conditioning != "channels" or len(sides) == 1 or switch_rank < _MIN_SWITCH_RANK:
        return sides, _design_deconvolution(shared_inverse)
    # The switches are inexact, so they add to the mildest luma filter, the smallest radius's.
    shared_inverse[0, 0] = inverses[0, 0]
    base = _design_deconvolution(shared_inverse)
    vertical, horizontal = _factorize_kernels(inverses, [switch_rank])
    return sides, _add_switches(base, vertical, horizontal, sides[:, 0])


def _design_deconvolution(inverses: FloatArray) -> _TargetWeights:
    vertical, horizontal = _factorize_kernels(inverses, _RANKS)
    colors = np.repeat(OPPONENT_BASIS, _RANKS, 0)
    thresholds, signs, weights = (np.tile(array, 3) for array in fit_piecewise_linear_logit())
    return _TargetWeights(
        vertical=np.einsum("sjt,jc->stcj", vertical, colors),
        horizontal=np.einsum("sjt,jc->stjc", horizontal, colors).repeat(_UNITS_PER_COLOR, -1),
        thresholds=thresholds,
        signs=signs,
        fusion=np.eye(3).repeat(_UNITS_PER_COLOR, 0) * weights[:, None],
    )


def _add_switches(
    base: _TargetWeights, vertical: FloatArray, horizontal: FloatArray, sides: FloatArray
) -> _TargetWeights:
    """Adds, for CNN-X, a luma filter for each side value, and pairs of units that select one.

    With f the leaky ReLU, f(d + g) - f(g) is d where the gate g is well above zero, and
    NEGATIVE_SLOPE * d where it is well below. Each d is the difference between the outputs of two
    consecutive filters.
    """
    side_count, rank, taps = vertical.shape
    slope, luma, center = NEGATIVE_SLOPE, OPPONENT_BASIS[0], taps // 2
    term_count = side_count * rank
    added = slice(CHANNEL_COUNT, CHANNEL_COUNT + term_count)
    first_layer = np.pad(base.vertical[0], [(0, 0), (0, 1), (0, term_count + 1)])
    first_layer[:, :3, added] = np.einsum("sjt,c->tcsj", vertical, luma).reshape(taps, 3, -1)
    first_layer[center, 3, -1] = 1  # The last channel passes the side value through.

    shared = np.pad(base.horizontal[0], [(0, 0), (0, term_count + 1), (0, 0)])
    luma_filters, gates = np.zeros((2, *shared.shape[:2], side_count))
    block_diagonal = np.einsum("sjt,sr->tsjr", horizontal, np.eye(side_count))
    luma_filters[:, added] = block_diagonal.reshape(taps, -1, side_count)
    deltas = np.diff(luma_filters, prepend=shared[..., ::_UNITS_PER_COLOR] @ luma[:, None])
    # The first pair is ungated, as f(d) - f(-d), and cancels the leakage of the other pairs.
    ungated = (deltas[..., 0] - slope / (1 - slope) * deltas[..., 1:].sum(-1)) / (1 + slope)
    gates[center, -1, 1:] = _GATE_GAIN
    positive, negative = gates + deltas, gates
    positive[..., 0], negative[..., 0] = ungated * (1 - slope), -ungated * (1 - slope)
    thresholds = _GATE_GAIN * np.r_[0, (sides[1:] + sides[:-1]) / 2]
    weights = np.outer(np.repeat([1, -1], side_count), luma) * _LOGIT_SLOPE / (1 - slope)
    return _TargetWeights(
        vertical=first_layer[None],
        horizontal=np.concatenate([shared, positive, negative], -1)[None],
        thresholds=np.r_[base.thresholds, thresholds, thresholds],
        signs=np.r_[base.signs, np.ones(2 * side_count)],
        fusion=np.r_[base.fusion, weights],
    )


def compute_pseudo_inverse(psfs: FloatArray, taps: int, smoothing: float = 1.0) -> FloatArray:
    """Returns each plane's Wiener filter [3, taps, taps] for a PSF drawn uniformly from `psfs`."""
    grid = FourierGrid(2 * taps, 2 * taps)
    otfs = np.asarray(grid.compute_otf(jnp.asarray(psfs)), np.float64)
    penalty_weights = smoothing * np.reshape(_PENALTY_WEIGHTS, (3, 1, 1))
    penalty = penalty_weights * grid.compute_gradient_penalty()[0]
    kernel = np.fft.irfft2(otfs.mean(0) / ((otfs**2).mean(0) + penalty), grid.fft_shape)
    taper = scipy.signal.windows.tukey(taps, 0.5)
    centered = np.roll(kernel, (taps // 2,) * 2, (1, 2))[:, :taps, :taps]
    return np.asarray(centered * np.outer(taper, taper))


def _factorize_kernels(kernels: FloatArray, ranks: Sequence[int]) -> tuple[FloatArray, FloatArray]:
    """Returns vertical and horizontal factors [S, terms, taps] of `kernels` [S, 3, taps, taps]."""
    # Natural images are dominated by low frequencies, so the truncated SVD is weighted to
    # preserve them.
    weighting = scipy.linalg.sqrtm(scipy.linalg.toeplitz(0.9 ** np.arange(kernels.shape[-1]))).real
    vertical, horizontal = [], []
    for plane, rank in enumerate(ranks):
        u, s, vt = np.linalg.svd(weighting @ kernels[:, plane] @ weighting)
        left, right = (np.sqrt(s[:, :rank, None]) * vectors[:, :rank] for vectors in (u.mT, vt))
        # The factors are unique up to a rotation. Aligning each with its predecessor keeps the
        # manifold smooth.
        for i in range(1, len(kernels)):
            rotation = scipy.linalg.orthogonal_procrustes(left[i].T, left[i - 1].T)[0].T
            left[i], right[i] = rotation @ left[i], rotation @ right[i]
        left, right = (vectors @ np.linalg.inv(weighting) for vectors in (left, right))
        dc_gain = (left.sum(-1) * right.sum(-1)).sum(-1)
        vertical.append(left)
        horizontal.append(right / dc_gain[:, None, None])  # Preserves the mean brightness.
    return np.concatenate(vertical, 1), np.concatenate(horizontal, 1)


def fit_piecewise_linear_logit() -> tuple[FloatArray, FloatArray, FloatArray]:
    """Returns thresholds, signs and weights of leaky ReLUs that sum to about logit(x + 1/2)."""
    x, signs = np.linspace(-0.5, 0.5, 101), np.array([1.0, 1, -1, -1])

    def mirror_parameters(parameters: FloatArray) -> FloatArray:
        return np.asarray(signs * np.tile(parameters.reshape(2, 2), 2))

    def compute_residuals(parameters: FloatArray) -> FloatArray:
        thresholds, weights = mirror_parameters(parameters)
        inputs = signs * (x[:, None] - thresholds)
        logits = np.maximum(inputs, NEGATIVE_SLOPE * inputs) @ weights
        return np.asarray(scipy.special.expit(logits) - 0.5 - x)

    solution = scipy.optimize.least_squares(compute_residuals, [0.3, 0.45, 4, 20]).x
    thresholds, weights = mirror_parameters(solution)
    return thresholds, signs, weights


def _set_layer_weights(
    layer: Params, sides: FloatArray, kernel: FloatArray, bias: FloatArray | None
) -> None:
    """Sets the leading output channels to a `kernel` and `bias` per side value, or a shared one."""
    weights, is_adaptive = layer.get("manifold", layer), "manifold" in layer
    unused_input_count = weights["kernel"].shape[-2] - kernel.shape[-2]
    kernel = np.pad(kernel, [(0, 0)] * 3 + [(0, unused_input_count), (0, 0)])
    if is_adaptive:
        _reinitialize_hidden_layers(weights["hidden"])
    for name, targets in (("kernel", kernel), ("bias", bias)):
        if targets is None:
            continue
        fixed, output_count = targets.mean(0), targets.shape[-1]
        if is_adaptive:
            rows = [manifold.compute_features(weights, side) for side in jnp.asarray(sides)]
            features = np.array(rows, np.float64)
            solver = np.linalg.pinv(features - features.mean(0), 1e-4)
            basis = np.tensordot(solver, targets - fixed, 1)
            weights[f"{name}_basis"][..., :output_count] = basis
            fixed = fixed - np.tensordot(features.mean(0), basis, 1)
        weights[name][..., :output_count] = fixed


def _reinitialize_hidden_layers(hidden: Params) -> None:
    # The default initialization gives small features. The basis fitted to them would be large, and
    # each update of the hidden layers would then change the filters too much.
    last = hidden[f"layer_{len(hidden) - 1}"]
    gain = np.sqrt(2 / len(last["kernel"]) / np.mean(last["kernel"] ** 2))
    last["kernel"] *= gain
    last["bias"] *= gain
    # Evenly spaced activation thresholds give each side value in the range distinct features.
    first = hidden["layer_0"]
    thresholds = np.sqrt(3) * np.linspace(-1, 1, 2 * len(first["bias"]) + 1)[1::2]
    first["kernel"][:], first["bias"][:] = 2, -2 * thresholds


def _calibrate_batch_norm(
    model: PaperNet, variables: Variables, name: str, data: Dataset
) -> tuple[FloatArray, FloatArray]:
    """Sets layer `name`'s batch statistics from training crops, and returns the mean and std."""

    @jax.jit
    def compute_moments(variables: Variables, image: Array, side: Array) -> tuple[Array, Array]:
        _, collections = model.apply(
            variables, image, side, capture_intermediates=lambda module, _: module.name == name
        )
        (x,) = collections["intermediates"][name]["__call__"]
        return x.mean((0, 1, 2)), x.var((0, 1, 2))

    get_batch = create_training_batch_fn(data.train, data.side, 2, 0)
    batches = map(get_batch, range(_CALIBRATION_BATCH_COUNT))
    moments = [compute_moments(variables, batch["image"], batch["side"]) for batch in batches]
    means, variances = np.stack(moments, 1)
    stats = variables["batch_stats"][f"{name}_norm"]
    stats["mean"][:], stats["var"][:] = means.mean(0), variances.mean(0) + means.var(0)
    return stats["mean"], np.sqrt(stats["var"] + EPSILON)
