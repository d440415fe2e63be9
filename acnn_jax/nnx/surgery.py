"""Converts a static NNX model to an adaptive one, and back, without editing its source code."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import PyTree

from .. import adaptation, manifold, side_maps, side_recorder
from ..functional import SideValues
from ..side_recorder import LayerSideFn, ModulePath
from .layers import ManifoldConv, ManifoldLayer, Sharding


class Adapted(nnx.Module):
    """Wraps `model` so that it takes side values as its second argument. See `adapt`."""

    def __init__(self, model: nnx.Module) -> None:
        self.model = model

    def __call__(self, x: PyTree, side: SideValues, *arguments: Any, **options: Any) -> PyTree:
        """Returns `model(x, *arguments, **options)`, with its layers conditioned on `side`."""
        # The clone shares the model's variables, so updates such as batch statistics persist.
        model: Any = nnx.clone(self.model, variables=False)
        for conv in _find_modules(model, _AdaptedConv).values():
            conv.bind_side(jnp.asarray(side))
        return model(x, *arguments, **options)


class Frozen(nnx.Module):
    """Calls `model` with the constant side vector `side`, and so takes none. See `freeze`."""

    def __init__(self, model: Any, side: tuple[float, ...]) -> None:
        self.model, self.side = model, side

    def __call__(self, x: PyTree, *arguments: Any, **options: Any) -> PyTree:
        """Returns `model(x, side, *arguments, **options)`, with `side` repeated for each sample."""
        return self.model(x, side_recorder.broadcast_to_batch(self.side, x), *arguments, **options)


class _AdaptedConv(ManifoldConv, nnx.Conv):
    """The class that `adapt` assigns to an `nnx.Conv`, which keeps its attributes and its path."""

    static_class: type[nnx.Module]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.kernel.shape[: -len(self.kernel_shape)]

    def bind_side(self, side: Array) -> None:
        # With the kernel's variable type and stack axes, `side` passes through any NNX transform
        # inside the model as the kernel does.
        self.side = type(self.kernel)(jnp.broadcast_to(side, self.stack_shape + side.shape))

    def __call__(self, inputs: Array, out_sharding: Sharding | None = None) -> Array:  # type: ignore[override]
        return super().__call__(inputs, self.side[...], out_sharding)

    def freeze_weights(self, weights: Mapping[str, Array]) -> None:
        super().freeze_weights(weights)
        static_class = self.static_class
        del self.manifold, self.side_features, self.static_class
        self.__class__ = static_class  # type: ignore[assignment]


def adapt(
    model: nnx.Module,
    x: PyTree,
    side: SideValues,
    layers: str | Sequence[str] = "*",
    *,
    hidden: Sequence[int] = (10, 8),
    block_width: int = 64,
    seed: int = 0,
) -> Adapted:
    """Makes the selected `nnx.Conv` layers adaptive. The outputs are unchanged until training.

    >>> x, side = jnp.ones((2, 8, 6, 3)), jnp.eye(2)
    >>> adapt(nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), x, side)(x, side).shape
    (2, 8, 6, 4)

    Args:
      model: any NNX module. It is not modified.
      x, side, hidden, block_width, seed: as in `acnn_jax.adapt`.
      layers: attribute paths such as "encoder/layers/0", with shell wildcards.

    Returns:
      The adaptive model, which is called with `(x, side)`.
    """
    patterns = (layers,) if isinstance(layers, str) else tuple(layers)
    side_shape = jnp.atleast_1d(jnp.asarray(side)).shape
    side_maps.check_unambiguous_shape(side_shape, jax.tree.leaves(x)[0].shape[:1])
    model = nnx.clone(model)
    convs: dict[str, Any] = {
        "/".join(path): conv
        for path, conv in _find_modules(model, nnx.Conv).items()
        if type(conv).__call__ is nnx.Conv.__call__
    }
    adaptation.check_patterns(patterns, list(convs))
    rngs = nnx.Rngs(seed)
    for path, conv in convs.items():
        if adaptation.is_selected(path, patterns):
            conv.static_class, conv.__class__ = type(conv), _AdaptedConv
            conv.side_features = side_shape[-1]
            blocks = adaptation.count_blocks(conv.out_features, block_width)
            conv.add_manifold(rngs.params(), hidden, blocks, len(conv.stack_shape))
    _check_wrappers(model)
    return Adapted(model)


def freeze(model: nnx.Module, x: PyTree, side: SideValues, **options: Any) -> nnx.Module:
    """Replaces each manifold with the kernel and bias that it generates for `side`.

    The model may transform the side vector before a layer, but the result must not depend on `x`.

    >>> x = jnp.ones((2, 8, 6, 3))
    >>> adapted = adapt(nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), x, jnp.eye(2))
    >>> type(freeze(adapted, x, [0.5, -1.0])).__name__
    'Conv'

    Args:
      model: an NNX module that is called with `(x, side)`. It is not modified.
      x, side, **options: as in `acnn_jax.freeze`.

    Returns:
      The static model, which is called without side values. For a result of `adapt`, it has the
      class and the structure of the original model.
    """
    side_vector = adaptation.parse_side_vector(side)
    layer_sides = create_layer_side_fn(model, x, **options)(jnp.array(side_vector))
    model = nnx.clone(model)
    for path, layer in _find_adaptive_layers(model).items():
        layer.freeze_weights(adaptation.generate_weights(layer.get_params(), layer_sides[path]))
    return model.model if isinstance(model, Adapted) else Frozen(model, side_vector)


def create_layer_side_fn(model: nnx.Module, x: PyTree, **options: Any) -> LayerSideFn:
    """Returns a function from the model's side vector to each manifold's input, by module path."""
    _check_wrappers(model)
    graphdef, state = nnx.split(model)

    def run_model(
        entries: Mapping[ModulePath, manifold.Params], state: PyTree, x: PyTree, side: Array
    ) -> None:
        model: Any = nnx.merge(graphdef, state, copy=True)
        for path, layer in _find_adaptive_layers(model).items():
            layer.manifold = nnx.data(layer.manifold | jax.tree.map(nnx.Param, entries[path]))
        model(x, side, **options)

    manifolds = {path: layer.get_params() for path, layer in _find_adaptive_layers(model).items()}
    return side_recorder.create_layer_side_fn(manifolds, run_model, state, x)


def _check_wrappers(model: nnx.Module) -> None:
    for path, module in _find_modules(model, nnx.Module).items():
        if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm):
            for inner_path in _find_adaptive_layers(module):
                adaptation.refuse_wrapped_layer("/".join(path + inner_path), type(module).__name__)


def _find_adaptive_layers(model: nnx.Module) -> dict[ModulePath, ManifoldLayer]:
    layers = _find_modules(model, ManifoldLayer)
    return {path: layer for path, layer in layers.items() if layer.manifold}


def _find_modules[T](model: nnx.Module, module_class: type[T]) -> dict[ModulePath, T]:
    return {
        tuple(map(str, path)): module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, module_class)
    }
