"""Shares compiled programs between the runs of a process, such as the seeds of one model.

`jax.jit` caches by the identity of a function, and each run builds new closures from its task. The
cache here is keyed by the lowered program instead, so it holds for any task. Each run still traces.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.stages import Compiled, Lowered, Wrapped

from ..data.sources import compute_fingerprint

_MAX_CACHED_PROGRAMS = 32
_HOST_CALLBACK_PATTERN = re.compile(r"python_\w+_callback|is_host_transfer")


@dataclasses.dataclass(frozen=True)
class _Program:
    """Equal programs compile to interchangeable executables."""

    text_digest: bytes
    constants_digest: str
    shardings: frozenset[jax.sharding.Sharding]
    lowered: Lowered = dataclasses.field(compare=False)


def jit_shared[**Arguments, Result](
    function: Callable[Arguments, Result], **jit_options: Any
) -> Callable[Arguments, Result]:
    """Like `jax.jit`, but reuses the executable of any equal program.

    All its arguments must be positional pytrees of arrays.
    """
    if jax.config.values["jax_disable_jit"]:
        return function
    # With unused arguments pruned, programs that read different arguments could have equal texts.
    jitted = jax.jit(function, keep_unused=True, **jit_options)
    executables: dict[object, tuple[Compiled, jax.tree_util.PyTreeDef]] = {}

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        signature = structure, *map(jax.typeof, leaves)
        if signature not in executables:
            executables[signature] = _get_executable(jitted, args)
        executable, output_structure = executables[signature]
        # The executable's pytrees may have the static fields of another run's train state.
        outputs = executable(*jax.tree.unflatten(executable.in_tree, leaves)[0])
        return cast(Result, jax.tree.unflatten(output_structure, jax.tree.leaves(outputs)))

    return call


def is_random_key(array: object) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)


def _get_executable(
    function: Wrapped, args: tuple[object, ...]
) -> tuple[Compiled, jax.tree_util.PyTreeDef]:
    traced = function.trace(*args)
    lowered = traced.lower()
    text = lowered.as_text()
    if _HOST_CALLBACK_PATTERN.search(text):  # The text does not identify the Python function.
        return lowered.compile(), lowered.out_tree
    program = _Program(
        hashlib.sha256(text.encode()).digest(),
        compute_fingerprint(*_iterate_constants(traced.jaxpr)),
        frozenset(leaf.sharding for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)),
        lowered,
    )
    return _compile_program(program), lowered.out_tree


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def _compile_program(program: _Program) -> Compiled:
    return program.lowered.compile()


def _iterate_constants(jaxpr: core.Jaxpr) -> Iterator[np.ndarray]:
    """Yields the closed-over arrays. The executable holds large ones, but the text does not."""
    for constant in jaxpr.consts:
        yield np.asarray(jax.random.key_data(constant) if is_random_key(constant) else constant)
    for inner_jaxpr in core.subjaxprs(jaxpr):
        yield from _iterate_constants(inner_jaxpr)
