"""Process-wide settings. Nothing in the package but `configure_process` changes them."""

import contextlib
import ctypes
import os
import platform

import jax

from ..files import get_cache_directory
from .distributed import initialize_distributed

_MAX_CPU_DEVICES = 8
_COMPILATION_CACHE_BYTES = 2**30
_MALLOC_OPTIONS = {-1: 2**30, -4: 0, -8: 1}  # M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX.


def configure_process(*, distributed: bool = True, compilation_cache: bool = True) -> None:
    """Sets the process up as the `acnn` command does. Call it before any JAX computation.

    Each CPU core, up to eight, becomes a JAX device. With glibc and no accelerator, the process
    also reuses freed memory, and keeps up to about 1 GB of it. Settings that the user has already
    made in JAX are kept.

    Args:
      distributed: whether to join the multi-host cluster that the environment describes, if any.
      compilation_cache: whether to enable JAX's persistent compilation cache.

    Example:
      >>> configure_process()  # doctest: +SKIP
    """
    if distributed:
        initialize_distributed()
    if compilation_cache:
        _enable_compilation_cache()
    _configure_cpu_devices()
    if jax.default_backend() == "cpu":
        _retain_freed_memory()


def _configure_cpu_devices() -> None:
    """XLA parallelizes small layers over cores poorly, so data parallelism is faster."""
    set_by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not set_by_flag and jax.config.values["jax_num_cpu_devices"] <= 0:
        with contextlib.suppress(RuntimeError):  # Raised if the backend is already initialized.
            device_count = min(os.process_cpu_count() or 1, _MAX_CPU_DEVICES)
            jax.config.update("jax_num_cpu_devices", device_count)


def _enable_compilation_cache() -> None:
    directory = get_cache_directory() / "compiled"
    if not jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # A read-only home directory only slows the start.
            directory.mkdir(0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_compilation_cache_max_size", _COMPILATION_CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _retain_freed_memory() -> None:
    """Lets glibc reuse large blocks.

    XLA allocates a step's temporary buffers on each call. By default glibc returns blocks of over
    32 MB to the system, and the resulting page faults take a quarter of a CPU step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
