"""Builds an ONNX graph from NumPy constants, and from shapes that may be symbolic."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from numpy.typing import NDArray

PRODUCER_NAME = "acnn-jax"

_OPSET_VERSION, _IR_VERSION = 18, 8
_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_SIZE_FUNCTIONS = {"mod": "Mod", "min": "Min", "max": "Max"}

type Value = str | NDArray[Any]  # The name of a tensor in the graph, or a constant.


class GraphBuilder:
    """Collects the nodes of a graph. Each symbolic size must be the size of an axis of `inputs`."""

    def __init__(self, inputs: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._inputs = inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._sizes = {
            str(size): self.add_node("Shape", name, start=axis, end=axis + 1)
            for name, spec in inputs.items()
            for axis, size in enumerate(spec.shape)
            if jax.export.is_symbolic_dim(size)
        }

    def add_node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Adds an ONNX operator, and returns the name of its output."""
        name = f"{operator}_{len(self._nodes)}"
        input_names = list(map(self._add_value, inputs))
        self._nodes.append(onnx.helper.make_node(operator, input_names, [name], **attributes))
        return name

    def add_sizes(self, sizes: Sequence[int]) -> Value:
        """Returns `sizes` as an int64 vector. Symbolic ones are computed at run time."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return np.array(sizes, np.int64)
        # A symbolic size prints as an expression such as "2*floordiv(height + 1, 2)".
        trees = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        return self.add_node("Concat", *map(self._add_size, trees), axis=0)

    def build_model(
        self, outputs: Mapping[str, jax.ShapeDtypeStruct], values: Iterable[Value]
    ) -> onnx.ModelProto:
        """Returns the model in which each of `outputs` is the corresponding one of `values`."""
        output_nodes = [
            onnx.helper.make_node("Identity", [self._add_value(value)], [name])
            for name, value in zip(outputs, values, strict=True)
        ]
        graph = onnx.helper.make_graph(
            [*self._nodes, *output_nodes],
            "model",
            _create_value_infos(self._inputs),
            _create_value_infos(outputs),
            self._constants,
        )
        return onnx.helper.make_model(
            graph,
            producer_name=PRODUCER_NAME,
            ir_version=_IR_VERSION,
            opset_imports=[onnx.helper.make_opsetid("", _OPSET_VERSION)],
        )

    def _add_value(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name = f"constant_{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(value, name))
        return name

    def _add_size(self, tree: ast.expr) -> Value:
        """Returns the int64 vector of length 1 that the expression `tree` evaluates to."""
        if isinstance(tree, ast.Constant):
            return np.array([tree.value], np.int64)
        if (text := ast.unparse(tree)) not in self._sizes:
            self._sizes[text] = self._add_size_operation(tree)
        return self._sizes[text]

    def _add_size_operation(self, tree: ast.expr) -> str:
        match tree:
            case ast.UnaryOp(ast.USub(), operand):
                return self.add_node("Neg", self._add_size(operand))
            case ast.BinOp(left, operator, right):
                operands = map(self._add_size, (left, right))
                return self.add_node(_SIZE_OPERATORS[type(operator)], *operands)
            case ast.Call(ast.Name("floordiv"), arguments):
                # Div rounds toward zero, and Mod has the sign of the divisor, as in Python.
                dividend, divisor = map(self._add_size, arguments)
                multiple = self.add_node("Sub", dividend, self.add_node("Mod", dividend, divisor))
                return self.add_node("Div", multiple, divisor)
            case ast.Call(ast.Name(function), arguments):
                return self.add_node(_SIZE_FUNCTIONS[function], *map(self._add_size, arguments))
        raise ValueError(f"The size {ast.unparse(tree)} is not the size of an input axis.")


def _create_value_infos(specs: Mapping[str, jax.ShapeDtypeStruct]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(spec.dtype),
            [str(size) if jax.export.is_symbolic_dim(size) else size for size in spec.shape],
        )
        for name, spec in specs.items()
    ]
