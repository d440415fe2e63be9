"""The benchmarked implementations compute the same outputs. No test asserts a duration."""

import collections
import functools

import jax
import numpy as np
import pytest
from acnn_jax.experiments.benchmarks import layer, run_benchmark, step, to_markdown
from acnn_jax.experiments.benchmarks.cases import Case
from acnn_jax.experiments.commands.configs import load_config, load_task

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is in the peers extra")


def get_transposed_parameters(module):
    return [parameter.detach().numpy().T for parameter in module.parameters()]


def convert_manifold_params(mlp, kernel_shape):
    """Returns Flax parameters for a PyTorch MLP that outputs a kernel and an optional bias."""
    w1, b1, w2, b2, w3, b3 = get_transposed_parameters(mlp)
    kernels, biases = np.split(np.vstack([b3, w3 * np.sqrt(len(w3))]), [np.prod(kernel_shape)], 1)
    kernels = kernels.reshape(-1, *kernel_shape).transpose(0, 3, 4, 2, 1)
    hidden = {"layer_0": {"kernel": w1, "bias": b1}, "layer_1": {"kernel": w2, "bias": b2}}
    manifold = {"hidden": hidden, "kernel": kernels[0], "kernel_basis": kernels[1:]}
    return manifold | ({"bias": biases[0], "bias_basis": biases[1:]} if biases.size else {})


@pytest.mark.parametrize(
    "case",
    [
        Case(3, (7, 5), 4, 6, (3, 5), 2),
        Case(2, (9,), 2, 3, (3,)),
        Case(2, (4, 3, 5), 2, 3, (3, 1, 3)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("torch")
def test_layer_outputs_and_gradients_match_pytorch(case):
    from acnn_jax.experiments.benchmarks import pytorch

    y, (dkernel, dx) = layer.create_function_benchmark(case, "auto")()
    for run_pytorch in pytorch.create_layer_benchmarks(case):
        torch_y, torch_dx, torch_dkernel = (tensor.detach().cpu() for tensor in run_pytorch())
        for actual, tensor in ((y, torch_y), (dx, torch_dx)):
            expected = tensor.reshape(case.batch_size, -1, *case.spatial_shape).movedim(1, -1)
            np.testing.assert_allclose(actual, expected, atol=1e-4)
        expected = torch_dkernel.unflatten(0, (case.batch_size, -1)).movedim((1, 2), (-1, -2))
        np.testing.assert_allclose(dkernel, expected, atol=1e-4)


def test_digits_network_matches_pytorch(torch):
    from acnn_jax.experiments.benchmarks import pytorch_digits

    model = load_task(load_config(step.DIGITS_CONFIG)).model
    batch = step.create_digits_pipeline()()
    image, side = (np.array(batch[name][:3]) for name in ("image", "side"))
    torch.manual_seed(0)
    network = pytorch_digits.create_network(torch.channels_last).cpu()
    conv_kernel, conv_bias, w1, b1, w2, b2 = get_transposed_parameters(network[1])
    params = {
        "ConditionedConv_0": {
            "conv": {"manifold": convert_manifold_params(network[0], (32, 1, 3, 3))}
        },
        "Conv_0": {"kernel": conv_kernel.swapaxes(0, 1), "bias": conv_bias},
        "Dense_0": {"kernel": w1.reshape(26, 25, 128).swapaxes(0, 1).reshape(650, 128), "bias": b1},
        "Dense_1": {"kernel": w2, "bias": b2},
    }
    actual = jax.jit(model.apply)({"params": params}, image, side)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        expected = pytorch_digits.compute_logits(
            network, torch.tensor(image), torch.tensor(side), memory_format
        )
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_deblurring_network_matches_pytorch(torch):
    from acnn_jax.experiments.benchmarks import pytorch_deblur

    model = load_task(load_config(step.DEBLUR_CONFIG)).model
    torch.manual_seed(0)
    image, side = torch.rand(2, 3, 21, 30), torch.randn(2, 1)
    network = pytorch_deblur.create_network().cpu().eval()
    variables = jax.jit(model.init)(jax.random.key(0), np.ones((1, 4, 4, 3)), np.ones((1, 1)))
    names = ("vertical", "horizontal", "fusion")
    for name, (mlp, _), shape in zip(names, network, pytorch_deblur.KERNEL_SHAPES, strict=True):
        variables["params"][name]["conv"]["manifold"] = convert_manifold_params(mlp, shape)
    actual = jax.jit(model.apply)(variables, image.movedim(1, -1).numpy(), side.numpy())
    assert np.mean(abs(actual - 0.5) < 0.45) > 0.05  # A saturated sigmoid would mask differences.
    for convolve in (
        pytorch_deblur.convolve_grouped,
        pytorch_deblur.convolve_fft,
        functools.partial(pytorch_deblur.convolve_fft, use_matmul=False),
    ):
        expected = pytorch_deblur.restore_image(network, image, side, convolve)
        np.testing.assert_allclose(actual, expected.detach().movedim(1, -1), atol=1e-3)


@pytest.mark.parametrize("padding", ["neighbours", "zeros"])
def test_counting_network_matches_pytorch(torch, padding):
    from acnn_jax.experiments.benchmarks import pytorch_counting

    overrides = {"model.padding": padding, "model.density_scale": 1, "model.stride": 4}
    model = load_task(load_config(step.COUNTING_CONFIG, overrides)).model
    torch.manual_seed(0)
    frame, side = torch.rand(14, 21), torch.randn(14, 1)
    network = pytorch_counting.create_network().cpu()
    params = {}
    for index, shape in enumerate(pytorch_counting.KERNEL_SHAPES):
        manifold = convert_manifold_params(network[index], shape)
        params[f"stage_{index}"] = {"conv": {"conv": {"manifold": manifold}}}
    dense = get_transposed_parameters(network[2])
    dense[0] = dense[0].reshape(32, 9, 9, -1).transpose(2, 1, 0, 3).reshape(dense[0].shape)
    params["density"] = {
        f"Dense_{i}": {"kernel": dense[2 * i], "bias": dense[2 * i + 1]} for i in range(3)
    }
    image, side_map = (tensor.numpy()[None, ..., None] for tensor in (frame, side))
    actual = jax.jit(model.apply)({"params": {"layers": params}}, image, side_map)["density"][0]
    assert actual.std() > 1e-3
    for memory_format in (torch.contiguous_format, torch.channels_last):
        expected = pytorch_counting.predict_density(
            network,
            frame,
            side,
            stride=4,
            pad_with_neighbors=padding == "neighbours",
            memory_format=memory_format,
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("suite", "implementations"),
    [
        ("layer", ["AdaptiveConv", "nn.Conv", "AdaptiveConv, split", "vmap(conv)", "PyTorch"]),
        ("step", ["with Adam", "input pipeline", "PyTorch", "PyTorch FFT"]),
        ("maps", ["nn.Conv", "per row, L = 40", "per pixel, L = 4"]),
        ("frame", ["ours", "PyTorch"]),
        ("methods", ["auto", "loop", "patches", "shifts", "fourier"]),
    ],
)
@pytest.mark.usefixtures("torch")
def test_suite_times_each_implementation(suite, implementations):
    result = run_benchmark(suite, [Case(2, (6, 5), 2, 3, (3, 3))])
    milliseconds = collections.ChainMap(*result["milliseconds"][suite].values())
    assert all(milliseconds[name] > 0 for name in implementations)
    assert f"| {suite} " in to_markdown(result)
