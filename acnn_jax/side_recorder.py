"""Records the side vector that each manifold receives while a model runs.

A recorder is a pytree in the manifold's parameters, so it identifies its layer under any
transformation, and also where Linen's `Module.path` restarts at the root, as after `unbind`.

Values leave the model through a callback, which unlike `sow` works inside `lax.map`. `nn.scan`
rejects a body with a side effect, so the callback is in a JVP rule, and appears only after Flax has
traced the body. The model is differentiated with respect to a `trigger` that no output depends on.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree
from numpy.typing import NDArray

from . import manifold
from .convolution.geometry import Shape
from .errors import UsageError

type ModulePath = tuple[str, ...]
type LayerSides = dict[ModulePath, NDArray[np.float32]]
"""Each layer's side vector [Z], or [*stack, Z] if `scan` or `vmap` maps over its parameters."""

type LayerSideFn = Callable[[ArrayLike], LayerSides]

# It sorts after a manifold's own keys, because Linen pairs the leaves in order to check shapes.
_RECORDER_KEY = "side_recorder"


def create_layer_side_fn(
    manifolds: Mapping[ModulePath, manifold.Params],
    run_model: Callable[[Mapping[ModulePath, manifold.Params], PyTree, PyTree, Array], object],
    variables: PyTree,
    x: PyTree,
) -> LayerSideFn:
    """Returns a function from a model's side vector to the input of each of its manifolds.

    Args:
      manifolds: the model's manifolds, by module path.
      run_model: takes `(entries, variables, x, side)`. It adds `entries[path]` to the parameters of
        the manifold at each `path`, and then calls the model.
      variables: the model's arrays.
      x: an example input batch.
    """
    recorders = {
        path: _Recorder(path, params["kernel"].shape) for path, params in manifolds.items()
    }

    @jax.jit
    def record_sides(variables: PyTree, x: PyTree, side: Array) -> None:
        def run_with_recorders(trigger: Array) -> None:
            entries = {path: recorder.create_entry(trigger) for path, recorder in recorders.items()}
            run_model(entries, variables, x, broadcast_to_batch(side, x))

        jax.jvp(run_with_recorders, (jnp.ones(()),), (jnp.ones(()),))

    def compute_layer_sides(side: ArrayLike) -> LayerSides:
        for recorder in recorders.values():
            recorder.bounds.clear()
        record_sides(variables, x, np.asarray(side, np.float32))
        jax.effects_barrier()
        return {path: recorder.get_constant_sides() for path, recorder in recorders.items()}

    return compute_layer_sides


def record_side(params: manifold.Params, side: Array) -> None:
    """Passes `side` [..., Z] to the recorder in `params`, if there is one."""
    if _RECORDER_KEY not in params:
        return
    recorder, offsets, triggers = params[_RECORDER_KEY]
    vectors = side.reshape(-1, side.shape[-1]).astype(jnp.float32)
    # Copying a large array to a callback needs another thread, which can deadlock on a single core.
    bounds = jnp.stack([vectors.min(0), vectors.max(0)])
    callback = functools.partial(recorder.append_bounds, offsets.shape)
    _call_back_under_jvp(callback, triggers.sum(), offsets.min(), bounds)


def broadcast_to_batch(side: ArrayLike | tuple[float, ...], x: PyTree) -> Array:
    """Repeats the vector `side` [Z] for each sample of `x`."""
    side = jnp.array(side)
    return jnp.broadcast_to(side, (jax.tree.leaves(x)[0].shape[0], len(side)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call_back_under_jvp(callback: Callable[..., None], trigger: Array, *arguments: Array) -> Array:
    return trigger


@_call_back_under_jvp.defjvp
def _call_back(
    callback: Callable[..., None], primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    trigger, *arguments = primals
    jax.debug.callback(callback, *arguments)
    return trigger, tangents[0]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Recorder:
    """The side values that the layer at `path` receives.

    Attributes:
      path: the layer's module path.
      stored_shape: the shape of the stored kernel, including the axes of a stack of layers.
      bounds: minima and maxima [Z], by the shape and the offset of the kernel that a call used.
    """

    path: ModulePath
    stored_shape: Shape
    bounds: defaultdict[tuple[Shape, int], list[NDArray[np.float32]]] = dataclasses.field(
        default_factory=lambda: defaultdict(list)
    )

    def create_entry(self, trigger: Array) -> manifold.Params:
        # `scan` and `vmap` slice the offsets as they slice the kernel, which identifies the slice.
        offsets = jnp.arange(math.prod(self.stored_shape)).reshape(self.stored_shape)
        return {_RECORDER_KEY: (self, offsets, jnp.broadcast_to(trigger, self.stored_shape))}

    def append_bounds(self, kernel_shape: Shape, offset: Array, bounds: Array) -> None:
        self.bounds[kernel_shape, int(offset)].extend(np.asarray(bounds))

    def get_constant_sides(self) -> NDArray[np.float32]:
        name = "/".join(self.path)
        requirement = f"model must pass one constant side vector to layer {name!r}"
        if not self.bounds:
            raise UsageError(f"{requirement}, got no call of that layer.")
        kernel_shape, _ = next(iter(self.bounds))
        offsets = range(0, math.prod(self.stored_shape), math.prod(kernel_shape))
        keys = [(kernel_shape, offset) for offset in offsets]
        if self.bounds.keys() != set(keys):
            raise UsageError(
                f"model must scan or vmap over the leading axes of layer {name!r}, got slices of "
                f"shape {kernel_shape} from kernels of shape {self.stored_shape}."
            )
        for bounds in map(np.array, self.bounds.values()):
            if not np.allclose(bounds, bounds[0], atol=1e-6):
                raise UsageError(
                    f"{requirement}, got values from {bounds.min(0)} to {bounds.max(0)}."
                )
        stack_shape = self.stored_shape[: -len(kernel_shape)]
        return np.array([self.bounds[key][0] for key in keys]).reshape(*stack_shape, -1)
