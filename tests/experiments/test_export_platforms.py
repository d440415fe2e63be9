"""One StableHLO export holds the CPU, CUDA and TPU programs. Each of them is run on the CPU."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from acnn_jax.experiments.commands.configs import load_config, load_task
from released.outputs import FIXTURES

from acnn_jax import adapt, adaptive_conv, experiments
from acnn_jax.backbones import VGG16, AlexNet, ResNet18
from acnn_jax.export import export


def load_program(directory):
    program = jax.export.deserialize(bytearray((directory / "model.stablehlo").read_bytes()))
    assert program.platforms == ("cpu", "cuda", "tpu")
    return program


def call_on_cpu(program, platform, *arguments):
    """Runs the branches for `platform`: a program selects them by its index in `platforms`."""
    renamed = {"cpu": platform, platform: "cpu"}
    platforms = tuple(renamed.get(name, name) for name in program.platforms)
    with jax.default_device(jax.devices("cpu")[0]):
        return dataclasses.replace(program, platforms=platforms).call(*arguments)


def assert_export_matches_model(source, size, platforms, directory):
    model, program = (
        experiments.load_model(source),
        load_program(experiments.export(source, directory, size=size)),
    )
    image_shape, side_shape = json.loads((directory / "export.json").read_bytes())["inputs"]
    images = np.random.default_rng(0).random((2, *image_shape[1:]), np.float32)
    sides = np.float32(
        [
            np.broadcast_to([getattr(c, bound) for c in model.side.columns], side_shape[1:])
            for bound in ("low", "high")
        ]
    )
    expected = jax.tree.leaves(model.compute_outputs(images, sides))[0]
    weights = safetensors.numpy.load_file(directory / "weights.safetensors")
    for platform in platforms:
        actual = jax.tree.leaves(call_on_cpu(program, platform, weights, images, sides))[0]
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def test_export_selects_branch_of_each_platform(tmp_path):
    def apply(_, x):
        return jax.lax.platform_dependent(
            x, cpu=lambda x: x, cuda=lambda x: x + 1, tpu=lambda x: x + 2
        )

    program = load_program(export(apply, {}, [()], tmp_path))
    outputs = [call_on_cpu(program, name, {}, np.zeros(1, "f")) for name in program.platforms]
    np.testing.assert_array_equal(outputs, [[0], [1], [2]])


def test_depthwise_layer_is_exported_for_accelerators(tmp_path):
    def apply(_, x, kernel):
        return adaptive_conv(x, kernel, feature_group_count=2)

    rng = np.random.default_rng(0)
    x, kernel = rng.random((3, 5, 2), "f"), rng.random((3, 3, 1, 2), "f")
    program = load_program(export(apply, {}, [x.shape[1:], kernel.shape[1:]], tmp_path))
    expected = adaptive_conv(x, kernel, feature_group_count=2, method="native")
    np.testing.assert_allclose(call_on_cpu(program, "cuda", {}, x, kernel), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [("digits", None), ("deblur", (8, 10)), ("motion", (7, 10)), ("crowd", (16, 24))],
)
def test_bundled_model_matches_its_cuda_program(name, size, tmp_path):
    assert_export_matches_model(name, size, ["cuda"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "platforms"), [("counting_patch", ["cuda"]), ("deconvolution_paper", ["cpu", "tpu"])]
)
def test_run_matches_its_programs(name, platforms, tmp_path):
    run_directory = shutil.copytree(FIXTURES / name / "finished", tmp_path / "run")
    assert_export_matches_model(run_directory, (16, 24), platforms, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "counting_mcnn",
        "counting_ridge",
        "digits_paper",
        "folder_classify",
        "folder_count",
        "folder_restore",
    ],
)
def test_run_is_exported_for_each_platform(name, tmp_path):
    run_directory = shutil.copytree(FIXTURES / name / "finished", tmp_path / "run")
    load_program(experiments.export(run_directory, tmp_path / "out"))


@pytest.mark.parametrize(
    "network", ["patch", VGG16(), ResNet18(), AlexNet()], ids=lambda n: str(n)[:5]
)
def test_network_is_traced_without_default_backend(network, monkeypatch):
    inputs = [np.zeros((2, 224, 224, 3), "f")]
    if network == "patch":
        network = load_task(load_config("counting:acnn_v3")).model
        inputs = [np.zeros((2, 16, 16, 1), "f"), np.zeros((2, 1), "f")]
    monkeypatch.delattr(jax, "default_backend")
    variables = jax.eval_shape(network.init, jax.random.key(0), *inputs)
    jax.eval_shape(network.apply, variables, *inputs)


def test_first_layer_of_vgg16_can_be_adapted():
    images, side = np.zeros((2, 32, 32, 3), "f"), np.eye(2, dtype="f")

    def apply_adapted(key):
        variables = VGG16().init(key, images)
        adapted, variables = adapt(VGG16(), variables, images, side, layers="conv1_1")
        return adapted.apply(variables, images, side)

    assert jax.eval_shape(apply_adapted, jax.random.key(0))["conv1_1"].shape == (2, 32, 32, 64)
