"""Converts train states between the format versions of a run directory.

In version 1, Adam updated every `kernel_basis`. From version 2, Muon updates the basis of each
kernel that it updates, so that basis' moments are in the other partition of the optimizer state.
"""

from typing import Any

import jax
import optax

from .optimizer import get_hidden_kernel_mask
from .step import TrainState


def convert_train_state(state: TrainState, format_version: int) -> TrainState:
    """Returns `state`, of any version, with the optimizer state's layout in `format_version`.

    Adam's first moment and Muon's momentum are both moving averages of the gradient, so one
    initializes the other. A state without a Muon partition is the same in every version.
    """
    muon_mask = get_hidden_kernel_mask(state.params)
    if format_version == 1:
        muon_mask = jax.tree.map_with_path(
            lambda path, selected: selected and path[-1].key != "kernel_basis", muon_mask
        )
    opt_state = jax.tree.map(
        lambda node: _repartition(node, muon_mask) if _is_partition(node) else node,
        state.opt_state,
        is_leaf=_is_partition,
    )
    return state.replace(opt_state=opt_state)


def _is_partition(node: Any) -> bool:
    return isinstance(node, optax.PartitionState)


def _repartition(state: optax.PartitionState, muon_mask: Any) -> Any:
    muon, adam = (optax.tree.get(state, name) for name in ("MuonState", "ScaleByAdamState"))

    def select_moments(for_muon: bool, adam_moments: Any) -> Any:
        def select_moment(uses_muon: bool, muon_moment: Any, adam_moment: Any) -> Any:
            if uses_muon != for_muon:
                return optax.MaskedNode()
            return muon_moment if isinstance(adam_moment, optax.MaskedNode) else adam_moment

        return jax.tree.map(select_moment, muon_mask, muon.mu, adam_moments)

    # A layout of version 1 is only a restore target, so its `nu` needs the right shapes alone.
    return optax.tree.set(
        state,
        MuonState=muon._replace(mu=select_moments(True, adam.mu)),
        ScaleByAdamState=adam._replace(
            mu=select_moments(False, adam.mu), nu=select_moments(False, adam.nu)
        ),
    )
