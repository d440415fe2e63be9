"""Counts the multiply-accumulates (MACs) of a JAX function from its jaxpr, without running it."""

import math
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def count_macs(function: Callable[..., object], *args: object) -> float:
    """Counts the multiply-accumulates in convolutions, matrix products and Fourier transforms.

    A convolution is counted as a direct convolution, whichever method computes it. A real FFT of N
    points counts as 1.25 N log2(N), which is half of its conventional FLOP count, and a complex FFT
    as twice that. Elementwise operations are not counted.

    >>> count_macs(jax.numpy.matmul, jax.numpy.ones((2, 3)), jax.numpy.ones((3, 5)))
    30.0

    Args:
      function: the function to trace.
      *args: its arguments, as pytrees of arrays or of `jax.ShapeDtypeStruct`.

    Returns:
      The number of multiply-accumulates in one call.

    Raises:
      ValueError: if the count depends on the values of `args`, as in a `while_loop`.
    """
    return _count_jaxpr_macs(jax.make_jaxpr(function)(*args).jaxpr)


def _count_jaxpr_macs(jaxpr: Jaxpr) -> float:
    return math.fsum(map(_count_equation_macs, jaxpr.eqns))


def _count_equation_macs(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    input_shapes, output_shapes = (
        [getattr(variable.aval, "shape", ()) for variable in variables]
        for variables in (equation.invars, equation.outvars)
    )
    match name:
        case "adaptive_conv":
            return math.prod(output_shapes[0]) * math.prod(input_shapes[1][1:-1])
        case "conv_general_dilated":
            output_channels = input_shapes[1][params["dimension_numbers"].rhs_spec[0]]
            return float(math.prod(output_shapes[0]) * math.prod(input_shapes[1]) / output_channels)
        case "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            contracted_size = math.prod(input_shapes[0][axis] for axis in contracted_axes)
            return math.prod(output_shapes[0]) * contracted_size
        case "cond" if params.get("branches_platforms"):  # `lax.platform_dependent`'s default.
            return _count_jaxpr_macs(params["branches"][-1])
        case "fft":
            is_real = params["fft_type"].name in ("RFFT", "IRFFT")
            point_count = max(math.prod(input_shapes[0]), math.prod(output_shapes[0]))
            stage_count = math.log2(math.prod(params["fft_lengths"]))
            return (1.25 if is_real else 2.5) * point_count * stage_count
    nested_macs = math.fsum(map(_count_jaxpr_macs, jaxprs_in_params(params)))
    if nested_macs and name in ("while", "cond"):
        raise ValueError(f"function must have a data-independent MAC count, got MACs in a {name}.")
    return nested_macs * (params["length"] if name == "scan" else 1)
