"""ONNX exports, run by onnxruntime and compared with JAX."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from acnn_jax.experiments.cli import main
from flax import linen as nn

from acnn_jax import UsageError, adaptive_conv, experiments, onnx_converter
from acnn_jax.export import export_onnx


def open_session(directory):
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    return onnxruntime.InferenceSession(directory / "model.onnx")


def draw_images(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.slow
def test_frozen_motion_model_matches_jax_at_any_size(tmp_path):
    side = {"length": 9, "angle": 30}
    session = open_session(experiments.export("motion", tmp_path, side, format="onnx"))
    assert session.get_outputs()[0].shape == ["batch", "height", "width", 3]
    assert json.loads(session.get_modelmeta().custom_metadata_map["frozen_at"]) == side
    model = experiments.load_model("motion")
    # `model(images, side)` would split a large image into tiles.
    apply, sides = jax.jit(model.task.model.apply), model.side.encode([[9, 30]])
    for shape in [(2, 17, 22, 3), (1, 1, 1, 3), (1, 240, 321, 3)]:
        images = draw_images(*shape)
        (actual,) = session.run(["output"], {"images": images})
        expected = apply(model.variables, images, sides.repeat(len(images), 0))
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_frozen_digits_model_matches_jax(tmp_path):
    assert main(["export", "digits", "--side=noise=0.3", "--format=onnx", f"--out={tmp_path}"]) == 0
    images = draw_images(3, 28, 28, 1).round()
    (actual,) = open_session(tmp_path).run(None, {"images": images})
    expected = experiments.load_model("digits")(images, {"noise": 0.3})
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_convolution_options_match_jax(tmp_path):
    options = {"kernel_dilation": (1, 2), "feature_group_count": 2}
    model = nn.Sequential([nn.Conv(6, (3, 2), (2, 1), [(0, 2), (1, 3)], **options), nn.Dense(2)])
    images = draw_images(2, 7, 6, 4)
    variables = jax.jit(model.init)(jax.random.key(0), images)
    session = open_session(export_onnx(model.apply, variables, ("h", "w", 4), tmp_path))
    (actual,) = session.run(None, {"images": images})
    np.testing.assert_allclose(actual, model.apply(variables, images), atol=1e-5)


def test_elementwise_operators_and_symbolic_sizes_match_jax(tmp_path):
    def apply(_, x):
        size = x.shape[1]
        sizes = [
            -size // 3,
            -size % 3,
            size**2 - 7,
            jax.core.min_dim(size, 9),
            jax.core.max_dim(size, 9),
        ]
        outputs = {f"size_{index}": x + jnp.float32(size) for index, size in enumerate(sizes)}
        for name in onnx_converter._ELEMENTWISE_OPERATORS:
            is_binary = "y" in inspect.signature(getattr(jax.lax, name)).parameters
            outputs[name] = getattr(jax.lax, name)(*((x, np.float32(0.5)) if is_binary else (x,)))
        return outputs

    session = open_session(export_onnx(apply, {}, ("size",), tmp_path))
    x = np.float32([[0.25, 0.5, 2, 3]])
    for name, expected in jax.jit(apply)({}, x).items():
        np.testing.assert_allclose(session.run([name], {"images": x})[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda _, x: jnp.fft.rfft(x).real, "'fft' operation"),
        (lambda _, x: adaptive_conv(x, x[:, :1, :, None]), "'adaptive_conv' operation"),
        (
            lambda _, x: adaptive_conv(x, np.ones((1, 1, 2, 1), "f"), 1, 0, input_dilation=2),
            "'conv_",
        ),
        (lambda _, x: x.reshape(1, -1, 2, 2), "requires a fixed image size"),
        (lambda _, x: x * np.arange(x.shape[1])[None, :, None], "requires a fixed image size"),
    ],
)
def test_unsupported_model_raises_usage_error_and_writes_nothing(apply, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        export_onnx(apply, {}, ("length", 2), tmp_path)
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_raise_usage_error(tmp_path):
    with pytest.raises(UsageError, match="--side=length=VALUE --side=angle=VALUE"):
        experiments.export("motion", tmp_path, format="onnx")
    with pytest.raises(UsageError, match="stablehlo, onnx, got 'tflite'"):
        experiments.export("motion", tmp_path, format="tflite")


@pytest.mark.parametrize(
    "content", [b"notes", onnx.ModelProto(producer_name="x").SerializeToString()]
)
def test_only_earlier_export_is_replaced(content, tmp_path):
    for _ in range(2):
        export_onnx(lambda _, x: x, {}, (1,), tmp_path)
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UsageError, match=r"model\.onnx is not from an export"):
        export_onnx(lambda _, x: x, {}, (1,), tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == content
