"""Multi-host training, with one process for each host. With a single process these are no-ops."""

import contextlib
import hashlib
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from .slurm import select_local_devices

# JAX agrees on one future index for each process' lifetime, so the indices must never restart.
_preemption_check_indices = itertools.count()


def initialize_distributed() -> None:
    """Joins the cluster that environment variables describe. Without them it probes for none."""
    environment = os.environ
    if jax.distributed.is_initialized():
        return
    if "JAX_COORDINATOR_ADDRESS" in environment and "JAX_PROCESS_ID" in environment:
        jax.distributed.initialize(
            environment["JAX_COORDINATOR_ADDRESS"],
            int(environment.get("JAX_NUM_PROCESSES", 1)),
            int(environment["JAX_PROCESS_ID"]),
            coordinator_bind_address=environment.get("JAX_COORDINATOR_BIND_ADDRESS"),
            cluster_detection_method="deactivate",
        )
    elif environment.get("ACNN_CLUSTER") == "mpi4py":
        jax.distributed.initialize(cluster_detection_method="mpi4py")
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        jax.distributed.initialize(local_device_ids=select_local_devices(environment))
    elif (
        "," in environment.get("TPU_WORKER_HOSTNAMES", "") or environment.get("ACNN_CLUSTER") == "1"
    ):
        jax.distributed.initialize()


def is_primary_process() -> bool:
    """Returns whether this is process 0, the only one that opens the run directory."""
    return jax.process_index() == 0


def broadcast_from_primary(tree: Any) -> Any:
    """Returns process 0's arrays. Every process must call this; it is also a barrier."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


def broadcast_bytes(content: bytes) -> bytes:
    """Returns process 0's `content`, of any length. Every process must call this."""
    size = int(broadcast_from_primary(np.int32(len(content))))
    array = np.frombuffer(content, np.uint8) if is_primary_process() else np.zeros(size, np.uint8)
    return np.asarray(broadcast_from_primary(array), np.uint8).tobytes()


def find_differing_processes(text: str) -> list[int]:
    """Returns the processes whose `text` is not process 0's. Every process must call this."""
    if jax.process_count() == 1:
        return []
    digest = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)
    digests = multihost_utils.process_allgather(digest)
    return [index for index, other in enumerate(digests) if not np.array_equal(other, digests[0])]


def gather_to_host(tree: Any) -> Any:
    """Returns arrays, which may be sharded across hosts, as complete NumPy arrays."""
    if all(array.is_fully_addressable for array in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


@contextlib.contextmanager
def watch_preemption() -> Iterator[Callable[[], bool]]:
    """Yields a function that turns true, at the same call on all hosts, once any gets SIGTERM."""
    if jax.process_count() > 1:
        yield lambda: multihost_utils.reached_preemption_sync_point(next(_preemption_check_indices))
    elif threading.current_thread() is threading.main_thread():
        received = threading.Event()
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.set())
        try:
            yield received.is_set
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
    else:
        yield lambda: False
