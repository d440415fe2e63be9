"""Orbax checkpoints: the latest train states, and the weights that were best on validation."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp

from ..data.sources import compute_fingerprint
from ..errors import UsageError
from ..paths import AnyPath, resolve_path
from .version import FORMAT_VERSION

type FormatConverter[Tree] = Callable[[Tree, int], Tree]
"""Returns a tree with the layout of a format version."""

_MAX_TO_KEEP = 2  # The older one is the fallback for a damaged checkpoint.
_log = logging.getLogger(__name__)


class CheckpointStore:
    """A directory of numbered checkpoints, which only the primary process opens.

    Saving is atomic: a killed process leaves a complete checkpoint or none. Orbax commits by
    renaming a directory or, in a bucket, by writing a marker object last.
    """

    def __init__(self, directory: AnyPath) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        processes = {0} if jax.process_count() > 1 else None
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_MAX_TO_KEEP,
            create=False,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
            multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes=processes),
        )
        self._directory = resolve_path(directory)
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    @property
    def latest_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return int(self._manager.latest_step() or 0)

    def save(self, step: int, tree: object) -> None:
        tree, previous_step = jax.device_get(tree), self.latest_step
        metadata = {
            "digest": compute_fingerprint(*jax.tree.leaves(tree)),
            "format_version": FORMAT_VERSION,
        }
        try:
            arguments = ocp.args.StandardSave(tree)
            self._manager.save(step, args=arguments, force=True, custom_metadata=metadata)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UsageError(
                f"Cannot save step {step} in {self._directory}: {error}\nIf the disk is full, free "
                f"some space. The same command then resumes from step {previous_step}."
            ) from error

    def restore[Tree](
        self, default: Tree, convert: FormatConverter[Tree] = lambda tree, version: tree
    ) -> Tree:
        """Returns the newest intact checkpoint, with the structure of `default`, or `default`.

        The leaves are NumPy arrays, so any number of devices can use them. `convert` migrates a
        checkpoint of an earlier format version. Damaged checkpoints are moved to `damaged/`.
        """
        while step := self.latest_step:
            try:
                template: Tree = jax.device_get(default)
                return self._restore_and_verify(step, template, convert)
            except PermissionError:
                raise
            except Exception as error:  # Many libraries' errors can indicate damage.
                path = self._quarantine(step)
                _log.warning(
                    "The checkpoint of step %d is damaged, and is now %s (%.200s). "
                    "Falling back to step %d.",
                    step,
                    path,
                    error,
                    self.latest_step,
                )
        return default

    def _restore_and_verify[Tree](
        self, step: int, template: Tree, convert: FormatConverter[Tree]
    ) -> Tree:
        metadata = self._manager.metadata(step).custom_metadata or {}
        target = convert(template, metadata.get("format_version", 1))
        tree: Tree = self._manager.restore(step, args=ocp.args.StandardRestore(target))
        if metadata.get("digest") not in (None, compute_fingerprint(*jax.tree.leaves(tree))):
            raise ValueError("its values do not match its digest")
        return convert(tree, FORMAT_VERSION)

    def _quarantine(self, step: int) -> AnyPath:
        damaged = self._directory.parent / "damaged"
        damaged.mkdir(exist_ok=True)
        name = f"{self._directory.name}-{step}-{len(list(damaged.glob('*-*')))}"
        # A bucket has no empty directories, and epath renames only into an existing one.
        (damaged / ".keep").touch()
        path = (self._directory / str(step)).rename(damaged / name)
        self._manager.reload()
        return path


def list_checkpoint_steps(directory: AnyPath) -> list[int]:
    """Returns the steps of the committed checkpoints."""
    return list(ocp.utils.checkpoint_steps(resolve_path(directory))) if directory.is_dir() else []


def read_latest_checkpoint(directory: AnyPath) -> Any:
    """Returns the newest checkpoint of a directory that a run may be writing to, or None."""
    if not (steps := list_checkpoint_steps(directory)):
        return None
    return ocp.StandardCheckpointer().restore(resolve_path(directory / f"{max(steps)}/default"))
