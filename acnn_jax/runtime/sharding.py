"""Data parallelism: weights are replicated, and batches are sharded along the mesh's one axis."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..convolution.chunks import find_largest_divisor
from ..data.sources import ShardAssignment
from ..errors import UsageError

BATCH_AXIS = "batch"
REPLICATED, SHARDED = PartitionSpec(), PartitionSpec(BATCH_AXIS)


def create_local_mesh(batch_size: int) -> Mesh:
    """Returns a mesh of as many of this host's devices as divide `batch_size`."""
    device_count = find_largest_divisor(batch_size, jax.local_device_count())
    return Mesh(np.array(jax.local_devices()[:device_count]), (BATCH_AXIS,))


def create_global_mesh(batch_size: int) -> Mesh:
    """Returns a mesh of all hosts' devices. Only CPU devices may be left out."""
    host_count = jax.process_count()
    multiple = host_count if jax.default_backend() == "cpu" else jax.device_count()
    if batch_size % multiple:
        raise UsageError(
            f"config.batch_size must be a multiple of {multiple}, to split among the devices, "
            f"got {batch_size}."
        )
    local_count = find_largest_divisor(batch_size // host_count, jax.local_device_count())
    devices = [jax.local_devices(host)[:local_count] for host in range(host_count)]
    return Mesh(np.ravel(devices), (BATCH_AXIS,))


def get_shard_assignment(mesh: Mesh, shard_count: int = 0) -> ShardAssignment:
    """Returns the input shards that this host reads. By default there is one for each host."""
    host_count = mesh.size // len(mesh.local_devices)
    shards_per_host, remainder = divmod(shard_count or host_count, host_count)
    if remainder:
        raise UsageError(
            f"config.input_shards must be a multiple of the {host_count} hosts, got {shard_count}."
        )
    start = shards_per_host * jax.process_index() if host_count > 1 else 0
    return ShardAssignment(shards_per_host * host_count, range(start, start + shards_per_host))


def put_on_mesh[Tree](tree: Tree, mesh: Mesh, spec: PartitionSpec) -> Tree:
    """Transfers `tree` to the devices. Each host supplies its part of a sharded array."""
    sharding = NamedSharding(mesh, spec)
    result: Tree = (
        jax.make_array_from_process_local_data(sharding, jax.tree.map(np.asarray, tree))
        if mesh.is_multi_process
        else jax.device_put(tree, sharding)
    )
    return result


def jit_data_parallel[Weights, Inputs, Outputs](
    function: Callable[[Weights, Inputs], Outputs],
    mesh: Mesh,
    out_spec: PartitionSpec = SHARDED,
    **jit_options: Any,
) -> Callable[[Weights, Inputs], Outputs]:
    """Compiles `function` to run on each device, with replicated weights and sharded inputs."""
    sharded = jax.shard_map(function, mesh=mesh, in_specs=(REPLICATED, SHARDED), out_specs=out_spec)
    return jax.jit(sharded, **jit_options)


def describe_hardware(mesh: Mesh) -> str:
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
