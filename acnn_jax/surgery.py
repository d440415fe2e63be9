"""Converts a static network to an adaptive one, and back, without editing its source code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from flax.linen.module import InterceptorContext
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jaxtyping import PyTree

from . import adaptation, functional, manifold, side_maps, side_recorder
from .conditioning import FiLM, broadcast_side, check_conditioning
from .errors import UsageError
from .functional import SideValues
from .nnx import surgery as nnx_surgery
from .side_recorder import LayerSideFn, ModulePath
from .variables import Variables

type State = nnx.State[Any, Any]

_WEIGHT_WRAPPERS = nn.WeightNorm, nn.SpectralNorm


class Adapted(nn.Module):
    """Wraps `model` so that it takes side values as its second argument. See `adapt`.

    It has the variables of `model`, and a "manifold" subtree in each selected layer.

    >>> adapted = Adapted(nn.Conv(4, (3, 3)))
    >>> x, side = jnp.ones((2, 8, 6, 3)), jnp.eye(2)
    >>> sorted(jax.eval_shape(adapted.init, jax.random.key(0), x, side)["params"])
    ['bias', 'kernel', 'manifold']

    Attributes:
      model: any Linen module.
      layers, hidden, block_width: as in `adapt`. `layers` is a sequence of patterns.
      conditioning: a mode of `ConditionedConv`. In every mode, the outputs at initialization equal
        those of `model`.
    """

    model: nn.Module
    layers: Sequence[str] = ("*",)
    hidden: Sequence[int] = (10, 8)
    block_width: int = 64
    conditioning: str = "adaptive"

    def setup(self) -> None:
        nn.share_scope(self, self.model)

    def __call__(self, x: PyTree, side: SideValues, *arguments: Any, **options: Any) -> PyTree:
        """Returns `model(x, *arguments, **options)`, with `layers` conditioned on `side`."""
        check_conditioning(self.conditioning)
        conv_paths: list[str] = []
        wrapper_names: dict[ModulePath, str] = {}  # By the path of the wrapped module.

        def intercept_conv(
            next_fn: Callable[..., Any],
            args: tuple[Any, ...],
            kwargs: dict[str, Any],
            context: InterceptorContext,
        ) -> Any:
            module = context.module
            if isinstance(module, _WEIGHT_WRAPPERS) and context.method_name == "__call__":
                wrapper_names[module.layer_instance.path] = type(module).__name__
            if isinstance(module, nn.Conv) and context.method_name == "__call__":
                conv_paths.append(path := "/".join(module.path[len(self.path) :]))
                if self.conditioning != "none" and adaptation.is_selected(path, self.layers):
                    self._check_wrappers(module, path, wrapper_names)
                    inputs = args[0] if args else kwargs["inputs"]
                    return self._apply_conditioned_conv(module, next_fn, inputs, jnp.asarray(side))
            return next_fn(*args, **kwargs)

        with nn.intercept_methods(intercept_conv):
            outputs = self.model(x, *arguments, **options)
        adaptation.check_patterns(self.layers, conv_paths)
        return outputs

    @nn.nowrap
    def _check_wrappers(
        self, conv: nn.Conv, path: str, wrapper_names: Mapping[ModulePath, str]
    ) -> None:
        for wrapped_path, wrapper_name in wrapper_names.items():
            if conv.path[: len(wrapped_path)] == wrapped_path:
                adaptation.refuse_wrapped_layer(path, wrapper_name)
        is_read_only = self.is_mutable_collection("params") and _is_frozen(conv)
        if is_read_only and self.conditioning == "adaptive":
            adaptation.refuse_wrapped_layer(path, "a transform such as nn.map_variables")

    @nn.nowrap
    def _apply_conditioned_conv(
        self, conv: nn.Conv, static_fn: Callable[[Array], Array], x: Array, side: Array
    ) -> Array:
        convolution = functional.Convolution.from_layer(conv)
        if conv.is_mutable_collection("params"):
            side_maps.check_unambiguous_shape(side.shape, convolution.get_batch_shape(x))
        if self.conditioning == "film":
            return FiLM(self.hidden, name="film")(static_fn(x), side)
        if self.conditioning == "channels":
            # Convolving constant channels is equivalent to adding a dense layer of the side values.
            dense = nn.Dense(
                conv.features, use_bias=False, kernel_init=nn.initializers.zeros, name="side"
            )
            return static_fn(x) + dense(broadcast_side(side, x))
        if _is_frozen(conv):
            return static_fn(x)
        kernel_shape = convolution.get_kernel_shape(x.shape[-1], conv.features)
        initializers = {"kernel": (conv.kernel_init, kernel_shape)}
        if conv.use_bias:
            initializers["bias"] = conv.bias_init, (conv.features,)
        weights = {
            name: conv.param(name, init_fn, shape, conv.param_dtype, unbox=False)
            for name, (init_fn, shape) in initializers.items()
        }

        def init_manifold(key: Array) -> manifold.Params:
            params = manifold.init_without_weights(
                key,
                side_size=side.shape[-1],
                kernel_shape=kernel_shape,
                hidden=tuple(self.hidden),
                blocks=adaptation.count_blocks(conv.features, self.block_width),
                bias_size=conv.features if conv.use_bias else 0,
            )
            return manifold.annotate_bases(params, weights)

        params = {**conv.param("manifold", init_manifold), **nn.unbox(weights)}
        return convolution.apply(params, jnp.asarray(x), side)


def _is_frozen(conv: nn.Conv) -> bool:
    """Returns whether `conv` has a kernel, and neither has a manifold nor can create one."""
    return conv.has_variable("params", "kernel") and not (
        conv.has_variable("params", "manifold") or conv.is_mutable_collection("params")
    )


@overload
def adapt(
    model: nn.Module,
    variables: Mapping[str, Any],
    x: PyTree,
    side: SideValues,
    layers: str | Sequence[str] = ...,
    **options: Any,
) -> tuple[Adapted, Variables]: ...
@overload
def adapt(
    model: nnx.Module,
    variables: State,
    x: PyTree,
    side: SideValues,
    layers: str | Sequence[str] = ...,
    **options: Any,
) -> tuple[nnx_surgery.Adapted, State]: ...
def adapt(
    model: nn.Module | nnx.Module,
    variables: Mapping[str, Any],
    x: PyTree,
    side: SideValues,
    layers: str | Sequence[str] = "*",
    *,
    hidden: Sequence[int] = (10, 8),
    block_width: int = 64,
    seed: int = 0,
    **options: Any,
) -> tuple[Adapted | nnx_surgery.Adapted, Variables | State]:
    """Makes the selected `Conv` layers adaptive. The outputs are unchanged until training.

    >>> model, x, side = nn.Sequential([nn.Conv(4, (3, 3))]), jnp.ones((2, 8, 6, 3)), jnp.eye(2)
    >>> adapted, variables = adapt(model, model.init(jax.random.key(0), x), x, side)
    >>> adapted.apply(variables, x, side).shape
    (2, 8, 6, 4)

    Args:
      model: any Linen or NNX module. For NNX, `acnn_jax.nnx.adapt` needs no `variables`.
      variables: the variables of `model`, or its `nnx.state`.
      x: an example input batch. Only its shape affects the result.
      side: example side values for `x`. Only their shape affects the result.
      layers: module paths such as "encoder/Conv_0", with shell wildcards.
      hidden: the widths of each manifold's hidden layers.
      block_width: the maximum number of output channels per block. A wider layer uses FMN-in-FMN.
      seed: the random seed of the manifolds' hidden layers.
      **options: other keyword arguments of the model's `__call__`, such as `train=False`.

    Returns:
      The adaptive model, which is called with `(x, side)`, and its variables.
    """
    if isinstance(model, nnx.Module):
        model = _merge_state(model, variables)
        module = nnx_surgery.adapt(
            model, x, side, layers, hidden=hidden, block_width=block_width, seed=seed
        )
        return module, nnx.state(module)
    patterns = (layers,) if isinstance(layers, str) else tuple(layers)
    adapted = Adapted(model, patterns, tuple(hidden), block_width)

    @jax.jit
    def add_manifolds(variables: Mapping[str, Any], x: PyTree, side: SideValues) -> PyTree:
        key = jax.random.key(seed)
        return adapted.apply(variables, x, side, rngs=key, mutable=True, **options)[1]["params"]

    return adapted, {**variables, "params": add_manifolds(variables, x, side)}


class Frozen(nn.Module):
    """Calls `model` with the constant side vector `side`, and so takes none. See `freeze`."""

    model: nn.Module
    side: Sequence[float]

    def setup(self) -> None:
        nn.share_scope(self, self.model)

    def __call__(self, x: PyTree, *arguments: Any, **options: Any) -> PyTree:
        """Returns `model(x, side, *arguments, **options)`, with `side` repeated for each sample."""
        side = side_recorder.broadcast_to_batch(tuple(self.side), x)
        return self.model(x, side, *arguments, **options)


@overload
def freeze(
    model: nn.Module, variables: Mapping[str, Any], x: PyTree, side: SideValues, **options: Any
) -> tuple[nn.Module, Variables]: ...
@overload
def freeze(
    model: nnx.Module, variables: State, x: PyTree, side: SideValues, **options: Any
) -> tuple[nnx.Module, State]: ...
def freeze(
    model: nn.Module | nnx.Module,
    variables: Mapping[str, Any],
    x: PyTree,
    side: SideValues,
    **options: Any,
) -> tuple[nn.Module | nnx.Module, Variables | State]:
    """Replaces each manifold with the kernel and bias that it generates for `side`.

    The model may transform the side vector before a layer, but the result must not depend on `x`.

    >>> from acnn_jax import AdaptiveConv
    >>> layer, x = AdaptiveConv(4, (3, 3)), jnp.ones((2, 8, 6, 3))
    >>> static, variables = freeze(layer, layer.init(jax.random.key(0), x, [0.0]), x, [0.5])
    >>> static.apply(variables, x).shape, sorted(variables["params"])
    ((2, 8, 6, 4), ['bias', 'kernel'])

    Args:
      model: a Linen or NNX module that is called with `(x, side)`. For NNX, `acnn_jax.nnx.freeze`
        needs no `variables`.
      variables: the variables of `model`, or its `nnx.state`.
      x: an example input batch.
      side: one standardized side vector [Z].
      **options: other keyword arguments of the model's `__call__`, such as `train=False`.

    Returns:
      The static model, which is called without side values, and its variables, which are named as
      in `nn.Conv`. For a result of `adapt`, the static model is the original model.
    """
    if isinstance(model, nnx.Module):
        module = nnx_surgery.freeze(_merge_state(model, variables), x, side, **options)
        return module, nnx.state(module)
    side_vector = adaptation.parse_side_vector(side)
    layer_sides = create_layer_side_fn(model, variables, x, **options)(jnp.array(side_vector))
    stored_params = flatten_dict(variables["params"])
    flat_params = {path: value for path, value in stored_params.items() if "manifold" not in path}
    for path, params in find_manifolds(variables["params"]).items():
        for name, value in adaptation.generate_weights(params, layer_sides[path]).items():
            stored = stored_params.get((*path, "manifold", name), stored_params.get((*path, name)))
            flat_params[*path, name] = nn.meta.replace_boxed(stored, value)
    static_variables = {**variables, "params": unflatten_dict(flat_params)}
    if isinstance(model, Adapted) and model.conditioning == "adaptive":
        return model.model, static_variables
    return Frozen(model, side_vector), static_variables


def find_manifolds(params: Mapping[str, Any]) -> dict[ModulePath, manifold.Params]:
    """Returns each manifold in `params` by module path, in the form that `manifold.apply` takes."""
    if "manifold" in params:
        # An `nnx.State` omits the MLPs that have no layers.
        manifold_params = {"hidden": {}, **params["manifold"]}
        if "codes" in manifold_params:
            manifold_params.setdefault("block_hidden", {})
        for name in manifold.WEIGHT_NAMES:  # `Adapted` and NNX store these beside the manifold.
            if f"{name}_basis" in manifold_params and name not in manifold_params:
                manifold_params[name] = params[name]
        return {(): nn.unbox(manifold_params)}
    return {
        (str(name), *path): manifold_params
        for name, subtree in params.items()
        if isinstance(subtree, Mapping)
        for path, manifold_params in find_manifolds(subtree).items()
    }


def create_layer_side_fn(
    model: nn.Module | nnx.Module, variables: Mapping[str, Any], x: PyTree, **options: Any
) -> LayerSideFn:
    """Returns a function from the model's side vector to each manifold's input, by module path."""
    if isinstance(model, nnx.Module):
        return nnx_surgery.create_layer_side_fn(_merge_state(model, variables), x, **options)

    def run_model(
        entries: Mapping[ModulePath, manifold.Params], variables: Variables, x: PyTree, side: Array
    ) -> None:
        flat_params = flatten_dict(variables["params"], keep_empty_nodes=True)
        for path, entry in entries.items():
            flat_params |= {(*path, "manifold", key): value for key, value in entry.items()}
        with nn.intercept_methods(_refuse_wrapped_manifolds):
            model.apply({**variables, "params": unflatten_dict(flat_params)}, x, side, **options)

    manifolds = find_manifolds(variables["params"])
    return side_recorder.create_layer_side_fn(manifolds, run_model, variables, x)


def _refuse_wrapped_manifolds(
    next_fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: InterceptorContext,
) -> Any:
    if (
        isinstance(wrapper := context.module, _WEIGHT_WRAPPERS)
        and context.method_name == "__call__"
    ):
        layer = wrapper.layer_instance
        for path in find_manifolds(layer.variables.get("params", {})):
            adaptation.refuse_wrapped_layer("/".join(layer.path + path), type(wrapper).__name__)
    return next_fn(*args, **kwargs)


def _merge_state(model: nnx.Module, variables: Mapping[str, Any]) -> nnx.Module:
    """Returns a copy of `model` with the values in `variables`."""
    if not isinstance(variables, Mapping):
        raise UsageError(
            f"variables must be nnx.state(model) for an NNX model, got {type(variables).__name__}. "
            "acnn_jax.nnx.adapt and acnn_jax.nnx.freeze take no variables."
        )
    model = nnx.clone(model)
    nnx.update(model, variables)
    return model
