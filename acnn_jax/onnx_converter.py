"""Converts the jaxpr of a static convolutional network to ONNX, and refuses other operations.

jax2onnx is the general converter, but it requires an older Orbax than this package does.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import onnx
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from .convolution import native
from .errors import UsageError
from .onnx_graph import GraphBuilder, Value

_CALL_PRIMITIVES = "jit", "custom_jvp_call"
_ELEMENTWISE_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "div": "Div",
    "eq": "Equal",
    "exp": "Exp",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}


def convert_to_onnx(
    function: Callable[..., object], inputs: Mapping[str, jax.ShapeDtypeStruct]
) -> onnx.ModelProto:
    """Returns `function(*inputs.values())` as an ONNX model.

    Args:
      function: returns an array, which is named "output", or a dict of arrays by name.
      inputs: the arguments by name. Their shapes may be symbolic.

    Raises:
      UsageError: if `function` applies an unsupported operation to its inputs.
    """
    jaxpr, output_specs = jax.make_jaxpr(function, return_shape=True)(*inputs.values())
    outputs = {
        jax.tree_util.keystr(path, simple=True, separator="/") or "output": spec
        for path, spec in jax.tree.leaves_with_path(output_specs)
    }
    graph = GraphBuilder(inputs)
    return graph.build_model(outputs, _convert_jaxpr(graph, jaxpr, list(inputs)))


def _convert_jaxpr(graph: GraphBuilder, jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    values: dict[Var, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, map(np.asarray, jaxpr.consts), strict=True)

    def get_value(atom: Var | Literal) -> Value:
        return (
            np.asarray(atom.val, _get_spec(atom).dtype)
            if isinstance(atom, Literal)
            else values[atom]
        )

    for equation in jaxpr.eqns:
        outputs = _convert_equation(graph, equation, list(map(get_value, equation.invars)))
        values |= zip(equation.outvars, outputs, strict=True)
    return list(map(get_value, jaxpr.outvars))


def _convert_equation(
    graph: GraphBuilder, equation: JaxprEqn, inputs: Sequence[Value]
) -> list[Value]:
    primitive, params = equation.primitive, equation.params
    input_specs = list(map(_get_spec, equation.invars))
    if primitive.name in _CALL_PRIMITIVES:
        (body,) = jaxprs_in_params(params)
        return _convert_jaxpr(graph, body, inputs)
    if _is_constant(equation, inputs):
        return list(map(np.asarray, jax.tree.leaves(primitive.bind(*inputs, **params))))
    if primitive.name == "adaptive_conv" and input_specs[1].shape[0] == 1:  # A shared kernel.
        correlate = functools.partial(native.correlate, geometry=params["geometry"])
        return _convert_jaxpr(graph, jax.make_jaxpr(correlate)(*input_specs), inputs)
    return [_convert_primitive(graph, equation, inputs)]


def _convert_primitive(graph: GraphBuilder, equation: JaxprEqn, inputs: Sequence[Value]) -> Value:
    name, params = equation.primitive.name, equation.params
    input_shapes = [_get_spec(atom).shape for atom in equation.invars]

    def reshape(x: Value, shape: Sequence[int]) -> str:
        return graph.add_node("Reshape", x, graph.add_sizes(shape), allowzero=1)

    def cast_to_output(x: Value) -> str:
        dtype = _get_spec(equation.outvars[0]).dtype
        return graph.add_node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    match name, params:
        case _ if name in _ELEMENTWISE_OPERATORS and not params.get("out_dtype"):
            return graph.add_node(_ELEMENTWISE_OPERATORS[name], *inputs)
        case "convert_element_type", _:
            return cast_to_output(inputs[0])
        case "dim_as_value", {"dim": size}:
            return cast_to_output(reshape(graph.add_sizes([size]), ()))
        case "reshape", {"dimensions": [*axes], "new_sizes": shape}:
            return reshape(_transpose(graph, inputs[0], axes), shape)
        case "reshape" | "squeeze", _:
            return reshape(inputs[0], _get_spec(equation.outvars[0]).shape)
        case "broadcast_in_dim", {"shape": shape, "broadcast_dimensions": axes}:
            sizes = dict(zip(axes, input_shapes[0], strict=True))
            x = reshape(inputs[0], [sizes.get(axis, 1) for axis in range(len(shape))])
            return graph.add_node("Expand", x, graph.add_sizes(shape))
        case "transpose", {"permutation": permutation}:
            return _transpose(graph, inputs[0], permutation)
        case "concatenate", {"dimension": axis}:
            return graph.add_node("Concat", *inputs, axis=axis)
        case "slice", {"start_indices": starts, "limit_indices": stops, "strides": strides}:
            operands = starts, stops, range(len(starts)), strides or [1] * len(starts)
            return graph.add_node("Slice", inputs[0], *map(graph.add_sizes, operands))
        case "gather", {"mode": lax.GatherScatterMode.PROMISE_IN_BOUNDS} if (
            len(input_shapes[1]) == 1  # One start index: a slice with symbolic bounds.
        ):
            axes = params["dimension_numbers"].start_index_map
            starts = graph.add_node("Cast", inputs[1], to=onnx.TensorProto.INT64)
            lengths = graph.add_sizes([params["slice_sizes"][axis] for axis in axes])
            stops = graph.add_node("Add", starts, lengths)
            x = graph.add_node("Slice", inputs[0], starts, stops, graph.add_sizes(axes))
            return reshape(x, _get_spec(equation.outvars[0]).shape)
        case "reduce_sum", {"axes": axes}:
            options = {"keepdims": 0, "noop_with_empty_axes": 1}
            return graph.add_node("ReduceSum", inputs[0], graph.add_sizes(axes), **options)
        case "dot_general", {"dimension_numbers": (((axis,), (0,)), ((), ()))} if (
            axis == len(input_shapes[0]) - 1 and len(input_shapes[1]) == 2
        ):
            return graph.add_node("MatMul", *map(cast_to_output, inputs))
        case "conv_general_dilated", {"batch_group_count": 1, "padding": padding} if (
            set(params["lhs_dilation"]) == {1} and min(map(min, padding)) >= 0
        ):
            return _convert_convolution(graph, equation, *inputs)
    raise UsageError(
        f"ONNX export does not support this model's {name!r} operation. Use StableHLO."
    )


def _convert_convolution(graph: GraphBuilder, equation: JaxprEqn, x: Value, kernel: Value) -> Value:
    params = equation.params
    input_layout, kernel_layout, output_layout = params["dimension_numbers"]
    y = graph.add_node(
        "Conv",
        _transpose(graph, x, input_layout),
        _transpose(graph, kernel, kernel_layout),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return _transpose(graph, y, np.argsort(output_layout).tolist())


def _transpose(graph: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    return graph.add_node("Transpose", x, perm=axes) if isinstance(x, str) else x.transpose(axes)


def _is_constant(equation: JaxprEqn, inputs: Sequence[Value]) -> bool:
    """Returns whether the outputs depend on neither the graph's inputs nor their sizes."""
    sizes = [size for variable in equation.outvars for size in _get_spec(variable).shape]
    is_symbolic = any(map(jax.export.is_symbolic_dim, [*sizes, *jax.tree.leaves(equation.params)]))
    return not is_symbolic and not any(isinstance(value, str) for value in inputs)


def _get_spec(atom: Var | Literal) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct.like(atom.aval)
