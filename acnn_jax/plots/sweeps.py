"""The kernels that a model generates while one side value varies and the others are constant."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import PyTree
from numpy.typing import NDArray

from .. import adaptation, manifold, surgery
from ..errors import UsageError
from ..side import SideEncoding, SideFeature
from ..side_recorder import LayerSideFn, LayerSides
from ..terminal import escape_control_characters

type KernelsByLayer = dict[str, NDArray[np.float32]]

_DEFAULT_VALUE_COUNT = 25

_generate_weights = jax.jit(jax.vmap(adaptation.generate_weights, (None, 0)))


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The result of `sweep`: S values of one side feature, and the kernels generated for them.

    >>> result = sweep(model.variables, model.side)  # doctest: +SKIP
    >>> result.kernels[result.select_layer()]  # doctest: +SKIP

    Attributes:
      encoding: the model's side encoding.
      column: the side feature that varies.
      rows: [S, columns], the values of all side features in their original units.
      training_values: the values of `column` that `projection` marks.
      generate_kernels: maps an array like `rows` to each layer's kernels.
    """

    encoding: SideEncoding
    column: SideFeature
    rows: NDArray[np.float64]
    training_values: NDArray[np.float64]
    generate_kernels: Callable[[NDArray[np.float64]], KernelsByLayer]

    @property
    def values(self) -> NDArray[np.float64]:
        """The values [S] of the side feature that varies."""
        return self.rows[:, self.encoding.columns.index(self.column)]

    @functools.cached_property
    def kernels(self) -> KernelsByLayer:
        """The kernels [S, *window, input channels, output channels] of each adaptive layer."""
        return self.generate_kernels(self.rows)

    def select_layer(self, layer: str = "") -> str:
        """Validates and returns the name `layer`.

        If it is empty, returns the layer with the largest relative change among those with the
        largest window.
        """
        if layer and layer not in self.kernels:
            raise UsageError(f"layer must be one of {', '.join(self.kernels)}, got {layer!r}.")
        changes = self.compute_relative_changes()
        return layer or max(
            changes, key=lambda name: (self.kernels[name][0, ..., 0, 0].size, changes[name])
        )

    def compute_relative_changes(self) -> dict[str, float]:
        """Returns each kernel's RMS deviation over the sweep, divided by its RMS value."""
        return {
            name: float(np.sqrt(kernels.var(0).mean() / (np.mean(kernels**2) or 1)))
            for name, kernels in self.kernels.items()
        }


def sweep(
    variables: Mapping[str, Any] | nnx.Module,
    encoding: SideEncoding,
    name: str = "",
    values: Sequence[float | str] | None = None,
    *,
    at: Mapping[str, float | str] | None = None,
    trained: Sequence[float | str] | None = None,
    model: nn.Module | nnx.Module | None = None,
    x: PyTree = None,
    **options: Any,
) -> Sweep:
    """Varies one side feature, and generates each adaptive convolution's kernel for each value.

    >>> variables = {"params": {"manifold": manifold.init(jax.random.key(0), 2, (3, 3, 1, 8))}}
    >>> encoding = SideEncoding.fit({"radius": [3, 11], "noise": [0, 0.1]})
    >>> sweep(variables, encoding, "radius", [3, 7, 11]).kernels["layer"].shape
    (3, 3, 3, 1, 8)

    Args:
      variables: the variables of a Linen model with adaptive convolutions, or such an NNX model or
        its `nnx.state`.
      encoding: the model's side encoding.
      name: the side feature to vary, by default the first.
      values: its values in their original units, by default up to 25 across its training range.
      at: the values of the other side features. Each defaults to its mean, or its first category.
      trained: the values that `projection` marks, by default the limits of the training range.
      model, x, **options: as in `freeze`. Required if the model transforms the side values before
        they reach its layers. If `variables` is an NNX model, `x` alone is enough.

    Returns:
      A `Sweep`, which the plotting functions take. Each layer of a stack under `scan` has its own
      key, such as "blocks/conv/0".
    """
    if isinstance(variables, nnx.Module):
        model = None if x is None else variables
        variables = nnx.state(variables)
    tree = nnx.to_pure_dict(variables) if isinstance(variables, nnx.State) else variables["params"]
    conv_manifolds = {
        path: params
        for path, params in surgery.find_manifolds(tree).items()
        if params["kernel"].ndim - len(_get_stack_shape(params)) > 2
    }
    if not conv_manifolds:
        raise UsageError(
            f"variables must contain an adaptive convolution, got the parameters {list(tree)}."
        )
    if not encoding.columns:
        raise UsageError(f"encoding must have at least one side feature, got {encoding.names}.")
    column = find_column(encoding, name or encoding.names[0], parameter_name="name")
    means = {feature.name: feature.format_value(feature.mean) for feature in encoding.columns}
    if values is None:
        swept_values = sample_training_range(column, _DEFAULT_VALUE_COUNT)
    else:
        swept_values = np.array(list(map(column.parse, values)))
    rows = tile_rows(encoding, encoding.row({**means, **(at or {})}), column, swept_values)
    training_values = np.array(
        [column.low, column.high] if trained is None else list(map(column.parse, trained))
    )

    def broadcast_to_layers(side: ArrayLike) -> LayerSides:
        return {
            path: np.tile(np.asarray(side, np.float32), (*_get_stack_shape(params), 1))
            for path, params in conv_manifolds.items()
        }

    layer_side_fn: LayerSideFn = broadcast_to_layers
    if model is not None:
        layer_side_fn = surgery.create_layer_side_fn(model, variables, x, **options)

    def generate_kernels(rows: NDArray[np.float64]) -> KernelsByLayer:
        layer_sides = list(map(layer_side_fn, encoding.encode(rows)))
        kernels = {}
        for path, params in conv_manifolds.items():
            sides = np.stack([sides[path] for sides in layer_sides])
            stacked_kernels = np.asarray(_generate_weights(params, sides)["kernel"], np.float32)
            for index in np.ndindex(sides.shape[1:-1]):
                layer = "/".join([*path, *map(str, index)]) or "layer"
                kernels[layer] = stacked_kernels[:, *index]
        return kernels

    return Sweep(encoding, column, rows, training_values, generate_kernels)


def _get_stack_shape(params: manifold.Params) -> tuple[int, ...]:
    """Returns the sizes of the axes that `scan` or `vmap` added, which a bias vector reveals."""
    return tuple(np.shape(params["hidden"].get("layer_0", params).get("bias"))[:-1])


def find_column(encoding: SideEncoding, name: str, parameter_name: str) -> SideFeature:
    """Returns the side feature `name`. An error attributes the value to `parameter_name`."""
    if name not in encoding.names:
        raise UsageError(f"{parameter_name} must be one of {encoding.names}, got {name!r}.")
    return encoding.columns[encoding.names.index(name)]


def tile_rows(
    encoding: SideEncoding,
    rows: NDArray[np.float64],
    column: SideFeature,
    values: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Concatenates one copy of `rows` per entry of `values`, with `column` set to that entry."""
    tiled = np.tile(rows, (len(values), 1))
    tiled[:, encoding.columns.index(column)] = values.repeat(len(np.atleast_2d(rows)))
    return tiled


def sample_training_range(column: SideFeature, count: int) -> NDArray[np.float64]:
    """Returns at most `count` evenly spaced values from the training range of `column`."""
    if column.transform == "log" and column.low < column.high:
        return np.geomspace(column.low, column.high, count)
    values = np.linspace(column.low, column.high, count, endpoint=not column.period)
    return np.unique(values.round() if column.categories else values)


def format_side_value(column: SideFeature, value: float) -> str:
    """Returns the Matplotlib label of `value`: a category's name, or three significant digits."""
    decoded = column.format_value(value)
    return escape_mathtext(decoded) if isinstance(decoded, str) else f"{decoded:.3g}"


def escape_mathtext(text: str) -> str:
    """Escapes control characters, and dollar signs, between which Matplotlib parses a formula."""
    return escape_control_characters(text).replace("$", r"\$")
