"""The optimizer and its learning-rate schedule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from ..task import OptimizerFactory
from ..variables import Params
from .executables import is_random_key

# Muon is for hidden layers. A kernel with fewer inputs or outputs is a first or a last layer.
_MIN_HIDDEN_CHANNELS = 16


def create_optimizer(
    config: ConfigDict,
    steps: int,
    precondition: Callable[[Params], Params] | None = None,
    create_custom: OptimizerFactory | None = None,
) -> optax.GradientTransformation:
    """Creates the optimizer of `config`, with gradient clipping if it sets `clip_norm`.

    `precondition` and `create_custom` are the `TrainingHooks` `precondition_updates` and
    `create_optimizer`.
    """
    if create_custom is None:
        optimizer = _create_named_optimizer(config, steps)
    else:
        optimizer = _flatten_state(
            create_custom(create_schedule(config, steps, config.learning_rate))
        )
    if precondition is not None:
        optimizer = optax.chain(
            optax.stateless(lambda grads, _: jax.linear_transpose(precondition, grads)(grads)[0]),
            optimizer,
            optax.stateless(lambda updates, _: precondition(updates)),
        )
    if config.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)
    return optimizer


def create_schedule(config: ConfigDict, steps: int, peak: float) -> optax.Schedule:
    """Creates a linear warmup to `peak`, followed by the decay that `config.schedule` names."""
    warmup_steps = int(config.warmup * steps)
    warmup = optax.linear_schedule(peak / (warmup_steps + 1), peak, max(warmup_steps, 1))
    decays = {
        "linear": optax.linear_schedule(peak, 0, steps - warmup_steps),
        "cosine": optax.cosine_decay_schedule(peak, steps - warmup_steps),
        "constant": optax.constant_schedule(peak),
    }
    return optax.join_schedules([warmup, decays[config.schedule]], [warmup_steps])


def _flatten_state(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Stores any optimizer's state as a list of plain arrays, which a checkpoint restores exactly.

    The state may have custom pytree nodes, random keys and weakly typed scalars.
    """
    update_inner = optax.with_extra_args_support(optimizer).update

    def flatten(state: optax.OptState) -> list[jax.Array]:
        return [
            jax.random.key_data(x) if is_random_key(x) else jnp.asarray(x, jax.typeof(x).dtype)
            for x in jax.tree.leaves(state)
        ]

    def update(grads: Any, arrays: Any, params: Any = None, **extra_args: Any) -> Any:
        templates, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, params))
        leaves = [
            jax.random.wrap_key_data(x, dtype=template.dtype) if is_random_key(template) else x
            for x, template in zip(arrays, templates, strict=True)
        ]
        state = jax.tree.unflatten(structure, leaves)
        updates, state = update_inner(grads, state, params, **extra_args)
        return updates, flatten(state)

    return optax.GradientTransformationExtraArgs(
        lambda params: flatten(optimizer.init(params)), update
    )


def _create_named_optimizer(config: ConfigDict, steps: int) -> optax.GradientTransformation:
    """Creates AdamW, or Muon for hidden kernels and AdamW for the rest. Hidden kernels decay."""
    adam = optax.adamw(
        create_schedule(config, steps, config.learning_rate),
        b2=0.99,
        weight_decay=config.weight_decay,
        mask=get_hidden_kernel_mask,
    )
    if config.name == "adamw":
        return adam
    muon = optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=_get_matrix_dimensions),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(create_schedule(config, steps, config.matrix_learning_rate)),
    )
    return optax.partition({True: muon, False: adam}, get_hidden_kernel_mask)


def get_hidden_kernel_mask(params: Any) -> Any:
    """Selects each hidden layer's kernel and, if the layer is adaptive, that kernel's basis."""
    shapes = {_get_key(path): param.shape for path, param in jax.tree.leaves_with_path(params)}

    def is_hidden_kernel(key: tuple[str, ...]) -> bool:
        if key[-1] == "kernel_basis":
            # `adapt` leaves the fixed kernel in its layer, beside the manifold.
            return is_hidden_kernel((*key[:-1], "kernel")) or is_hidden_kernel(
                (*key[:-2], "kernel")
            )
        shape = shapes.get(key, ())
        is_wide = len(shape) > 1 and min(shape[-2:]) >= _MIN_HIDDEN_CHANNELS
        return key[-1] == "kernel" and is_wide and "manifold" not in key[:-2]

    return jax.tree.map_with_path(lambda path, _: is_hidden_kernel(_get_key(path)), params)


def _get_key(path: jax.tree_util.KeyPath[Any]) -> tuple[str, ...]:
    return tuple(part.key for part in path)


def _get_matrix_dimensions(params: Any) -> Any:
    return jax.tree.map(
        lambda p: optax.contrib.MuonDimensionNumbers(tuple(range(p.ndim - 1)), p.ndim - 1), params
    )
