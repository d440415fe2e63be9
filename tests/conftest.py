import gzip
import json
import os
import struct
from pathlib import Path

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import settings
from jaxtyping import install_import_hook

os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # Read on import. See fake_gcs.py.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Test processes share a GPU.
jax.config.update("jax_num_cpu_devices", 4)
if jax.default_backend() != "cpu":  # Accelerators round the factors of a product by default.
    jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")
SHAPE_CHECKED = (
    "conditioning convolution.functions layers manifold nnx.layers normalisation pooling"
)
install_import_hook([f"acnn_jax.{name}" for name in SHAPE_CHECKED.split()], "beartype.beartype")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def tfds_directory(tmp_path_factory):
    """One directory for all tests, as TFDS reads the variable only once."""
    directory = tmp_path_factory.mktemp("tfds")
    os.environ["TFDS_DATA_DIR"] = str(directory)
    return directory


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Keeps tests out of the user's cache. Pretrained weights stay where they are."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def resnet_weights(tmp_path_factory):
    """A file of random weights with timm's names."""
    rng, arrays = np.random.default_rng(0), {}

    def add_layer(conv, norm, outputs, inputs, size):
        deviation = (inputs * size**2) ** -0.5
        arrays[f"{conv}.weight"] = deviation * rng.standard_normal(
            (outputs, inputs, size, size), "f"
        )
        for part in ("weight", "running_var", "bias", "running_mean"):
            arrays[f"{norm}.{part}"] = np.full(outputs, part in ("weight", "running_var"), "f")

    add_layer("conv1", "bn1", 64, 3, 7)
    for stage, block in np.ndindex(4, 2):
        name, width = f"layer{stage + 1}.{block}", 64 << stage
        inputs = width // 2 if stage and not block else width
        add_layer(f"{name}.conv1", f"{name}.bn1", width, inputs, 3)
        add_layer(f"{name}.conv2", f"{name}.bn2", width, width, 3)
        if inputs != width:
            add_layer(f"{name}.downsample.0", f"{name}.downsample.1", width, inputs, 1)
    arrays |= {"fc.weight": rng.standard_normal((1000, 512), "f"), "fc.bias": np.zeros(1000, "f")}
    file = tmp_path_factory.mktemp("weights") / "resnet.safetensors"
    safetensors.numpy.save_file(arrays, file)
    return file


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ACNN_TEST_DATA"):
        pytest.skip("ACNN_TEST_DATA does not name the directory of real data sets")
    return Path(os.environ["ACNN_TEST_DATA"])


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    """Rendered data in MNIST's layout: class k is a gray bar at row 3 + 2k."""
    directory = tmp_path_factory.mktemp("data") / "bars"
    directory.mkdir()
    rng = np.random.default_rng(0)
    for prefix, count in (("train", 120), ("t10k", 30)):
        labels = rng.permutation(np.arange(count) % 10).astype(np.uint8)
        images = np.zeros((count, 28, 28), np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[3 + 2 * label : 5 + 2 * label, 4:22] = rng.integers(100, 250, (2, 18))
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            (directory / f"{prefix}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return directory


@pytest.fixture(scope="session")
def published():
    """Reads the JSON behind a published table."""
    directory = Path(__file__).parents[1] / "docs" / "results"
    return lambda name: json.loads((directory / f"{name}.json").read_bytes())


@pytest.fixture(scope="session")
def toy():
    """The path of a user's config file that defines `get_task`."""
    return str(Path(__file__).parent / "training/toy_config.py")
