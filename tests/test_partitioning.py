"""Tests the convolutions and modules under plain `jax.jit`, with operands sharded over a mesh."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from acnn_jax import (
    AdaptiveConv,
    AdaptiveConvTranspose,
    ConditionedConv,
    FiLM,
    adaptive_conv,
    adaptive_conv_transpose,
    static_conv,
)
from acnn_jax.backbones import VGG16, ResNet18
from acnn_jax.convolution import METHODS

EXPLICIT, AUTO = (AxisType.Explicit,) * 2, (AxisType.Auto,) * 2
MIXED = (AxisType.Explicit, AxisType.Auto)
X_SHAPE, KERNEL_SHAPE = (4, 4, 4, 6), (4, 2, 2, 6, 4)
BATCH_SPEC, KERNEL_SPEC = P("data"), P("data", None, None, None, "model")


def create_mesh(axis_types):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types, devices=jax.devices("cpu")[:4])


def create_arrays(*shapes):
    rng = np.random.default_rng(0)
    return tuple(rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes)


def shard_operands(operands, specs, mesh):
    return jax.device_put(operands, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def find_data_transfers(compiled):
    """Returns the collectives that move data between devices without reducing it."""
    return re.findall(r" (all-gather|all-to-all|collective-permute)[-a-z]*\(", compiled.as_text())


def create_gradient_fn(function):
    """Returns a function of the same operands that computes two gradients and the output."""

    def compute_loss(*operands):
        y = function(*operands)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))


def assert_partitioned(function, operands, specs, mesh_types=(EXPLICIT, AUTO)):
    """Asserts that sharding changes no output or gradient, and that only sums cross devices."""
    gradient_fn = create_gradient_fn(function)
    expected = gradient_fn(*operands)
    for axis_types in mesh_types:
        sharded = shard_operands(operands, specs, create_mesh(axis_types))
        compiled = gradient_fn.lower(*sharded).compile()
        assert find_data_transfers(compiled) == []
        actual = compiled(*sharded)
        assert not actual[1].is_fully_replicated
        chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-4)


def create_variables(module, *inputs):
    """Returns random variables: the initial bases are zero, which would hide the side values."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(module.init, jax.random.key(0), *inputs))
    return structure.unflatten(create_arrays(*(leaf.shape for leaf in leaves)))


def get_channel_specs(variables):
    """Shards the last axis of the kernel, the bias and their bases, and replicates the MLP."""
    return jax.tree.map_with_path(
        lambda path, leaf: P(*[None] * (leaf.ndim - 1), "model") if len(path) == 3 else P(),
        variables,
    )


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("method", ["auto", *map(mark_slow, METHODS)])
def test_conv_is_partitioned_over_batch_and_output_channels(method):
    convolve = functools.partial(adaptive_conv, strides=(2, 1), method=method)
    assert_partitioned(convolve, create_arrays(X_SHAPE, KERNEL_SHAPE), (BATCH_SPEC, KERNEL_SPEC))


@pytest.mark.parametrize("group_count", [1, mark_slow(2)])
def test_static_conv_is_partitioned(group_count):
    convolve = functools.partial(
        static_conv, window_strides=(1, 1), padding="REFLECT", feature_group_count=group_count
    )
    operands = create_arrays(X_SHAPE, (2, 2, 6 // group_count, 4))
    x_spec = P("data", None, None, "model" if group_count > 1 else None)
    assert_partitioned(convolve, operands, (x_spec, P(None, None, None, "model")))


@pytest.mark.slow
def test_transposed_conv_is_partitioned():
    convolve = functools.partial(
        adaptive_conv_transpose, strides=2, padding="CIRCULAR", transpose_kernel=True
    )
    operands = create_arrays(X_SHAPE, (4, 2, 2, 4, 6))
    assert_partitioned(convolve, operands, (BATCH_SPEC, P("data", None, None, "model")))


TRANSFORMATIONS = {
    "vmap": jax.vmap(lambda x, kernel: adaptive_conv(x[None], kernel[None])),
    "grad": jax.grad(lambda x, kernel: jnp.sin(adaptive_conv(x, kernel)).sum()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformed_conv_is_partitioned(name):
    operands, specs = create_arrays(X_SHAPE, KERNEL_SHAPE), (BATCH_SPEC, KERNEL_SPEC)
    assert_partitioned(TRANSFORMATIONS[name], operands, specs, (EXPLICIT, AUTO, MIXED))


@pytest.mark.parametrize(
    ("layer_class", "side_shape"),
    [
        (AdaptiveConv, (4, 2)),
        mark_slow(AdaptiveConv, (4, 2, 2, 2)),
        mark_slow(AdaptiveConv, (1, 2, 2, 2)),
        mark_slow(AdaptiveConv, (4, 4, 4, 2)),
        mark_slow(AdaptiveConvTranspose, (1, 2, 2, 2)),
    ],
)
def test_layer_is_partitioned_over_batch_and_output_channels(layer_class, side_shape):
    layer = layer_class(4, (2, 2), hidden=(3,))
    x, side = create_arrays(X_SHAPE, side_shape)
    variables = create_variables(layer, x, side)
    specs = get_channel_specs(variables), BATCH_SPEC, BATCH_SPEC if len(side) > 1 else P()
    assert_partitioned(layer.apply, (variables, x, side), specs)


@pytest.mark.slow
@pytest.mark.parametrize("side_shape", [(4, 2), (4, 4, 4, 2)])
def test_masked_layer_with_blocks_is_partitioned_in_mesh_context(side_shape):
    def apply_layer(variables, x, side):
        mask = jnp.arange(96).reshape(KERNEL_SHAPE[1:]) % 2
        return layer.clone(mask=mask).apply(variables, x, side)

    layer = AdaptiveConv(4, (2, 2), hidden=(3,), blocks=2)
    x, side = create_arrays(X_SHAPE, side_shape)
    variables, gradient_fn = create_variables(layer, x, side), create_gradient_fn(apply_layer)
    expected = jax.device_get(gradient_fn(variables, x, side))
    with jax.set_mesh(create_mesh(EXPLICIT)):
        operands = variables, *jax.device_put((x, side), BATCH_SPEC)
        compiled = gradient_fn.lower(*operands).compile()
        actual = jax.device_get(compiled(*operands))
    assert find_data_transfers(compiled) == []
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("module", "side_shape"),
    [
        (AdaptiveConv(4, (1, 2), hidden=(3,)), (4, 2)),
        mark_slow(FiLM(hidden=(3,)), (4, 2, 2, 2)),
        mark_slow(ConditionedConv(4, (1, 2), conditioning="channels"), (1, 2)),
    ],
)
def test_module_is_partitioned_with_variables_outside_mesh(module, side_shape):
    x, side = create_arrays(X_SHAPE, side_shape)
    variables, gradient_fn = create_variables(module, x, side), create_gradient_fn(module.apply)
    specs = BATCH_SPEC, BATCH_SPEC if len(side) > 1 else P()
    operands = variables, *shard_operands((x, side), specs, create_mesh(EXPLICIT))
    compiled = gradient_fn.lower(*operands).compile()
    assert find_data_transfers(compiled) == []
    actual, expected = jax.device_get((compiled(*operands), gradient_fn(variables, x, side)))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_output_type_has_batch_and_channel_sharding_without_jit():
    operands = create_arrays(X_SHAPE, KERNEL_SHAPE)
    y = adaptive_conv(*shard_operands(operands, (BATCH_SPEC, KERNEL_SPEC), create_mesh(EXPLICIT)))
    assert jax.typeof(y).sharding.spec == P("data", None, None, "model")
    np.testing.assert_allclose(y, adaptive_conv(*operands), atol=1e-5)


def test_in_shardings_partition_numpy_operands():
    sharding = NamedSharding(create_mesh(AUTO), BATCH_SPEC)
    convolve = jax.jit(adaptive_conv, in_shardings=sharding)
    assert (
        find_data_transfers(convolve.lower(*create_arrays(X_SHAPE, KERNEL_SHAPE)).compile()) == []
    )


@pytest.mark.parametrize(
    ("manual_axes", "has_loop"), [({"data", "model"}, True), ({"data"}, False)]
)
def test_shard_map_keeps_method_only_if_all_axes_are_manual(manual_axes, has_loop):
    mesh = create_mesh(EXPLICIT)
    convolve = jax.shard_map(
        functools.partial(adaptive_conv, method="loop"),
        mesh=mesh,
        out_specs=BATCH_SPEC,
        axis_names=manual_axes,
    )
    operands = shard_operands(create_arrays(X_SHAPE, KERNEL_SHAPE), BATCH_SPEC, mesh)
    assert ("stablehlo.while" in jax.jit(convolve).lower(*operands).as_text()) == has_loop


@pytest.mark.slow
def test_sharded_conv_exports_for_several_platforms():
    operands = create_arrays(X_SHAPE, KERNEL_SHAPE)
    sharded = shard_operands(operands, (BATCH_SPEC, KERNEL_SPEC), create_mesh(EXPLICIT))
    exported = jax.export.export(jax.jit(adaptive_conv), platforms=("cpu", "cuda", "tpu"))(*sharded)
    restored = jax.export.deserialize(exported.serialize())
    np.testing.assert_allclose(restored.call(*sharded), adaptive_conv(*operands), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("axis_types", [EXPLICIT, AUTO])
@pytest.mark.parametrize(("model", "layer"), [(ResNet18(3), "block2"), (VGG16(), "conv2_2")])
def test_backbone_gradient_keeps_batch_sharded(model, layer, axis_types):
    mesh, image = create_mesh(axis_types), np.zeros((4, 32, 32, 3), np.float32)
    variables = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, P())
        ),
        jax.eval_shape(model.init, jax.random.key(0), image),
    )
    image = shard_operands(image, BATCH_SPEC, mesh)
    gradient_fn = jax.grad(lambda variables, image: model.apply(variables, image)[layer].sum())
    assert find_data_transfers(jax.jit(gradient_fn).lower(variables, image).compile()) == []
