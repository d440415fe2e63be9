"""Lets XLA partition the library's operations over a device mesh, under plain `jax.jit`.

On automatic mesh axes, XLA propagates shardings through any code that keeps the batch and channel
axes intact. On explicit axes, each operation must also declare its output's sharding, so the code
runs with those axes made automatic, and only its result is given a sharding.
"""

from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def get_mesh(*arrays: Array) -> AbstractMesh:
    """Returns the mesh of `arrays`, which is empty if none of them is on a mesh."""
    meshes: list[AbstractMesh] = [jax.typeof(array).sharding.mesh for array in arrays]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def is_partitioned(mesh: AbstractMesh) -> bool:
    """Returns whether `mesh` has several devices on an axis that is not inside `shard_map`."""
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def get_explicit_sharding(array: Array) -> NamedSharding | None:
    """Returns the sharding in the type of `array`, or None if its mesh has no explicit axis."""
    sharding: NamedSharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def infer_output_sharding(x: Array, per_sample: Array, kernel: Array) -> NamedSharding | None:
    """Returns the sharding of a convolution's output, or None if the mesh has no explicit axis.

    The batch is sharded like the first axis of `x`, or else of `per_sample`. The channels are
    sharded like the last axis of `kernel`, over the mesh axes that the batch does not use.
    """
    mesh = get_mesh(x, per_sample, kernel)
    if not mesh.explicit_axes:
        return None
    batch_axes = _get_mesh_axes(x, 0) or _get_mesh_axes(per_sample, 0)
    channel_axes = tuple(name for name in _get_mesh_axes(kernel, -1) if name not in batch_axes)
    return NamedSharding(mesh, PartitionSpec(batch_axes, *[None] * (x.ndim - 2), channel_axes))


def use_auto_axes[**P](
    function: Callable[P, Array], out_sharding: NamedSharding | None
) -> Callable[P, Array]:
    """Wraps `function` to run with automatic mesh axes, unless `out_sharding` is None."""
    if out_sharding is None:
        return function
    wrapped: Callable[P, Array] = jax.sharding.auto_axes(
        function, axes=out_sharding.mesh.explicit_axes, out_sharding=out_sharding
    )
    return wrapped


def move_to_mesh(array: Array, mesh: AbstractMesh) -> Array:
    """Replicates `array` over an explicit `mesh`, unless it is on a mesh already.

    Outside `jax.set_mesh`, JAX cannot otherwise infer the sharding of its gradient in a product.
    """
    if not mesh.explicit_axes or not get_mesh(array).empty:
        return array
    replicated: Array = jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))
    return replicated


def cast_to_context_mesh(array: Array) -> Array:
    """Makes an `array` that a function of `use_auto_axes` closes over usable in that function."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return array
    resharded: Array = jax.sharding.reshard(array, PartitionSpec())
    return resharded


def _get_mesh_axes(array: Array, axis: int) -> tuple[str, ...]:
    names: str | tuple[str, ...] | None = jax.typeof(array).sharding.spec[axis]
    return (names,) if isinstance(names, str) else names or ()
