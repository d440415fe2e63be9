"""The filter-manifold network (FMN): a hypernetwork from a side vector to a kernel and a bias.

Kang, Dhar and Chan (2017), section 3.1. An MLP maps the side vector z [Z] to features h [L], and
its linear output layer is stored in the shape of the weights that it generates:

    kernel(z) = kernel + sum over l of h[l] * kernel_basis[l]
    bias(z)   = bias   + sum over l of h[l] * bias_basis[l]

FMN-in-FMN (section 3.2) partitions the output channels into blocks. A dense layer maps the features
to one code per block, and one smaller FMN, shared by the blocks, maps each code to that block's
slice of the sum.

>>> params = init(jax.random.key(0), side_size=2, kernel_shape=(3, 3, 1, 8))
>>> kernels, biases = jax.vmap(apply, (None, 0))(params, jnp.zeros((5, 2)))
>>> kernels.shape, biases.shape
((5, 3, 3, 1, 8), (5, 8))
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import meta
from flax.typing import Initializer
from jax import Array
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, PRNGKeyArray

from . import partitioning

type Params = dict[str, Any]

WEIGHT_NAMES = ("kernel", "bias")

he_normal = initializers.he_normal()

_CODE_SIZE = 8
_CODE_GAIN = 2.0  # Gives the codes approximately unit variance, like a standardized side vector.
_FEATURE_L1_NORM = 0.75  # Approximately sum(|h|) at initialization, for any L.


def init(
    key: PRNGKeyArray,
    side_size: int,
    kernel_shape: Sequence[int],
    hidden: Sequence[int] = (10, 40),
    *,
    blocks: int = 1,
    bias_size: int | None = None,
    kernel_init: Initializer = he_normal,
    bias_init: Initializer = initializers.zeros,
    dtype: DTypeLike = jnp.float32,
) -> Params:
    """Initializes a manifold. Both bases are zero, so the weights are static until training.

    >>> init(jax.random.key(0), side_size=2, kernel_shape=(3, 3, 1, 8))["kernel_basis"].shape
    (40, 3, 3, 1, 8)

    Args:
      key: a PRNG key.
      side_size: Z, the length of a side vector.
      kernel_shape: [*window, input channels, output channels].
      hidden: the widths of the hidden layers. If empty, the weights are linear in z.
      blocks: above 1, FMN-in-FMN with this many blocks, which divides the size of the kernel basis
        by the same factor.
      bias_size: the length of the bias, by default the number of output channels; 0 for no bias.
      kernel_init: the initializer of the constant term of the kernel. If it returns a Linen
        annotation, as `nn.with_partitioning` does, the basis inherits it.
      bias_init: the initializer of the constant term of the bias.
      dtype: the dtype of the parameters.

    Returns:
      The parameter tree that `apply` takes.
    """
    *leading_shape, output_count = kernel_shape
    if side_size < 1:
        raise ValueError(f"side_size must be positive, got {side_size}.")
    if any(width < 1 for width in hidden):
        raise ValueError(f"hidden must contain positive widths, got {hidden}.")
    if blocks < 1 or output_count % blocks:
        raise ValueError(
            f"blocks must be positive and divide the {output_count} output channels, got {blocks}."
        )
    keys = iter(jax.random.split(key, 5))
    widths = (side_size, *hidden)
    params: Params = {"hidden": _init_mlp(next(keys), widths)}
    basis_size = widths[-1]
    if blocks > 1:
        params["codes"] = _init_dense(next(keys), widths[-1], (blocks, _CODE_SIZE), _CODE_GAIN)
        params["block_hidden"] = _init_mlp(next(keys), (_CODE_SIZE, *hidden), blocks)
        basis_size = (_CODE_SIZE, *hidden)[-1]
    params["kernel"] = kernel_init(next(keys), tuple(kernel_shape), jnp.float32)
    params["kernel_basis"] = jnp.zeros((basis_size, *leading_shape, output_count // blocks))

    bias_size = output_count if bias_size is None else bias_size
    if bias_size:
        params["bias"] = bias_init(next(keys), (bias_size,), jnp.float32)
        params["bias_basis"] = jnp.zeros((widths[-1], bias_size))
    return {
        name: jax.tree.map(lambda leaf: leaf.astype(dtype), subtree)
        for name, subtree in annotate_bases(params, params).items()
    }


@jax.jit(static_argnames=("side_size", "kernel_shape", "hidden", "blocks", "bias_size", "dtype"))
def init_without_weights(key: PRNGKeyArray, **options: Any) -> Params:
    """Calls `init`, and omits the constant terms, for a layer that stores them itself."""
    params = init(key, kernel_init=initializers.zeros, **options)
    return {name: subtree for name, subtree in params.items() if name not in WEIGHT_NAMES}


def annotate_bases(params: Params, weights: Params) -> Params:
    """Gives each basis the sharding and Linen annotation of its weight, with axis 0 replicated."""
    bases = {}
    for name in weights.keys() & WEIGHT_NAMES:
        weight, basis = weights[name], params[f"{name}_basis"]
        sharding = jax.typeof(jax.tree.leaves(weight)[0]).sharding
        if any(sharding.spec):  # Only the explicit axes of a mesh appear in a type.
            basis = jax.sharding.reshard(basis, sharding.update(spec=jax.P(None, *sharding.spec)))
        if isinstance(weight, meta.AxisMetadata):
            basis = weight.replace_boxed(basis).add_axis(0, {meta.PARTITION_NAME: None})
        bases[f"{name}_basis"] = basis
    return params | bases


def apply(
    params: Params, side: Float[Array, " Z"]
) -> tuple[Float[Array, "*kernel"], Float[Array, " O"] | None]:
    """Generates the weights for one side vector. Use `jax.vmap` for a batch.

    >>> params = init(jax.random.key(0), side_size=2, kernel_shape=(3, 3, 1, 8))
    >>> kernel, bias = apply(params, jnp.zeros(2))
    >>> kernel.shape, bias.shape
    ((3, 3, 1, 8), (8,))

    Args:
      params: a parameter tree from `init`.
      side: a standardized side vector.

    Returns:
      `(kernel, bias)`. `bias` is None if the manifold has `bias_size=0`.
    """
    activations = _apply_mlp(params["hidden"], side)
    constant_term, basis = params["kernel"], params["kernel_basis"]
    # With flattened kernels this is a plain matrix product, for which XLA inserts no transpose.
    # On a mesh, flattening would gather sharded output channels.
    is_partitioned = partitioning.is_partitioned(partitioning.get_mesh(basis))
    rows = basis if is_partitioned else basis.reshape(len(basis), -1)
    offsets = _contract(_compute_block_coefficients(params, activations), rows)
    kernel = constant_term + jnp.moveaxis(offsets.reshape(-1, *basis.shape[1:]), 0, -2).reshape(
        constant_term.shape, out_sharding=partitioning.get_explicit_sharding(constant_term)
    )
    return kernel, _generate_bias(params, activations)


def compute_coefficients(
    params: Params, side: Float[Array, " Z"]
) -> tuple[Float[Array, "blocks L"], Float[Array, " O"] | None]:
    """Returns the coefficient of each basis kernel in each block of outputs, and the bias."""
    activations = _apply_mlp(params["hidden"], side)
    coefficients = jnp.atleast_2d(_compute_block_coefficients(params, activations))
    return coefficients, _generate_bias(params, activations)


def compute_features(params: Params, side: Float[Array, " Z"]) -> Float[Array, " L"]:
    """Returns the features h of the equations in the module docstring."""
    return _scale_activations(_apply_mlp(params["hidden"], side))


def _generate_bias(params: Params, activations: Array) -> Array | None:
    if "bias" not in params:
        return None
    bias: Array = params["bias"] + _contract(_scale_activations(activations), params["bias_basis"])
    return bias


def _compute_block_coefficients(params: Params, activations: Array) -> Array:
    """Returns the coefficients of the basis kernels: [L], or [blocks, L] for FMN-in-FMN."""
    if "codes" not in params:
        return _scale_activations(activations)
    codes = _apply_dense(params["codes"], activations)
    return _scale_activations(jax.vmap(_apply_mlp, (None, 0))(params["block_hidden"], codes))


def _scale_activations(activations: Array) -> Array:
    return activations / math.sqrt(activations.shape[-1])


def _apply_mlp(layers: Params, x: Array) -> Array:
    # tanh has no dead units, and stays bounded for side values outside the training range.
    for index in range(len(layers)):
        x = jnp.tanh(_apply_dense(layers[f"layer_{index}"], x))
    return x


def _apply_dense(layer: Params, x: Array) -> Array:
    y: Array = _contract(x, layer["kernel"]) + layer["bias"]
    return y


def _contract(x: ArrayLike, weights: ArrayLike) -> Array:
    # The default precision would round float32 factors to TF32 on a GPU and to bfloat16 on a TPU.
    return jnp.tensordot(x, weights, 1, precision="highest")


def _compute_feature_gain(feature_count: int, block_count: int) -> float:
    """Returns the initial scale of the last hidden layer.

    Adam updates every entry of the basis by about the learning rate, and the L features are
    correlated, so a generated kernel changes by sum(|h|) times that. `_scale_activations` divides
    h by sqrt(L); this second factor of sqrt(L) makes the sum independent of L. The gradients of
    blocks that share a basis partly cancel, so each block changes less, and its features can be
    larger.
    """
    return min(1.0, _FEATURE_L1_NORM * math.sqrt(block_count / feature_count))


def _init_mlp(key: Array, widths: Sequence[int], block_count: int = 1) -> Params:
    layers = {}
    for index, (input_size, output_size) in enumerate(itertools.pairwise(widths)):
        is_last = index == len(widths) - 2
        gain = _compute_feature_gain(output_size, block_count) if is_last else 1.0
        layer_key = jax.random.fold_in(key, index)
        layers[f"layer_{index}"] = _init_dense(layer_key, input_size, (output_size,), gain)
    return layers


def _init_dense(key: Array, input_size: int, output_shape: tuple[int, ...], gain: float) -> Params:
    kernel_key, bias_key = jax.random.split(key)
    kernel = jax.random.normal(kernel_key, (input_size, *output_shape))
    return {
        "kernel": kernel * gain * math.sqrt(2 / input_size),
        # With zero biases the features would be odd in z, and all zero at the mean side value.
        "bias": jax.random.normal(bias_key, output_shape) * gain / 2,
    }
