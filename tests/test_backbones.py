import contextlib
import dataclasses
import shutil
import sqlite3
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
import safetensors.numpy
import skimage.data
from PIL import Image

from acnn_jax import UsageError
from acnn_jax.backbones import BACKBONES, VGG16, FeatureExtractor, ResNet18, load_params
from acnn_jax.backbones.weights import read_weights
from acnn_jax.backbones.winograd import winograd_conv


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / f"{name}.png" for name in ("chelsea", "coffee", "astronaut")]
    for path, quarter_turns in zip(paths, (0, 1, 0), strict=True):
        Image.fromarray(np.rot90(getattr(skimage.data, path.stem)(), quarter_turns)[:501]).save(
            path
        )
    return paths


class RecordingExtractor(FeatureExtractor):
    """Records the images that it reads, which are the cache misses."""

    def __init__(self, weights, cache, layers=("stage1", "block0")):
        super().__init__("resnet18", layers, weights, cache, batch_size=1)
        self.cache_misses = []

    def read(self, source):
        self.cache_misses.append(source)
        return super().read(source)


@pytest.mark.parametrize("shape", [(3, 7, 10, 5), (1, 1, 1, 2), (4, 40, 36, 3)])
def test_winograd_conv_matches_direct_convolution(shape):
    rng = np.random.default_rng(0)
    x, kernel = rng.random(shape, "f"), rng.standard_normal((3, 3, shape[-1], 4), "f")
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
    np.testing.assert_allclose(jax.jit(winograd_conv)(x, kernel), expected, atol=3e-5)


def test_cache_returns_same_features_until_an_input_changes(
    image_paths, resnet_weights, tmp_path, monkeypatch
):
    def extract_features(weights=resnet_weights, **options):
        extractor = RecordingExtractor(weights, tmp_path / "cache", **options)
        return extractor.extract(image_paths), extractor.cache_misses

    extractor = RecordingExtractor(resnet_weights, tmp_path / "cache")
    initial_features = extractor.extract(image_paths)
    assert extractor.widths == {"stage1": 64, "block0": 64}
    np.testing.assert_allclose(
        extractor([extractor.read(image_paths[2])]), initial_features[2:], rtol=1e-4
    )
    np.testing.assert_equal(extract_features(layers=["block0"]), (initial_features[:, 64:], []))
    np.testing.assert_equal(
        extract_features(shutil.copy(resnet_weights, tmp_path)), (initial_features, [])
    )

    shutil.copy(image_paths[0], image_paths[1])
    Image.open(image_paths[0]).rotate(5).save(image_paths[0])
    updated_features, cache_misses = extract_features()
    assert cache_misses == image_paths[:1]
    np.testing.assert_array_equal(updated_features[1:], initial_features[[0, 2]])

    arrays = read_weights(resnet_weights)
    safetensors.numpy.save_file(
        arrays | {"bn1.bias": np.ones(64, "f")}, tmp_path / "resnet.safetensors"
    )
    assert len(extract_features(tmp_path / "resnet.safetensors")[1]) == 3
    monkeypatch.setitem(
        BACKBONES, "resnet18", dataclasses.replace(BACKBONES["resnet18"], shorter_side=240)
    )
    assert len(extract_features()[1]) == 3


def test_extraction_resumes_after_interruption(resnet_weights, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(10)]
    for index, path in enumerate(paths):
        Image.new("L", (9, 5), index).save(path)
    paths[9].write_bytes(b"truncated")
    extractor = RecordingExtractor(resnet_weights, tmp_path)
    with pytest.raises(UsageError, match=r"9\.png"):
        extractor.extract(paths)
    Image.new("L", (9, 5), 9).save(paths[9])
    resumed_extractor = RecordingExtractor(resnet_weights, tmp_path)
    assert len(np.unique(resumed_extractor.extract(paths), axis=0)) == 10
    assert sorted(resumed_extractor.cache_misses) == paths[8:]  # Two batches of four were cached.


@pytest.mark.parametrize("shape", [(1, 1), (3, 9000), (700, 225)])
def test_crop_has_full_size_for_any_image_shape(shape):
    crop = BACKBONES["vgg16"].crop(np.full((*shape, 3), 7, np.uint8))
    np.testing.assert_array_equal(crop, np.full((224, 224, 3), 7))


def test_missing_or_corrupt_weights_raises_usage_error(tmp_path):
    for name in ("custom.safetensors", "custom.onnx"):
        with pytest.raises(UsageError, match=f"Cannot load .*{name}"):
            read_weights(tmp_path / name)
        (tmp_path / name).write_text("not weights")
        with pytest.raises(UsageError, match=f"Cannot load .*{name}"):
            read_weights(tmp_path / name)


def test_mismatched_weights_raises_usage_error(resnet_weights, tmp_path):
    with pytest.raises(UsageError, match=r"VGG16's .* 'features\.0\.weight' is missing"):
        load_params(VGG16(), resnet_weights)
    arrays = read_weights(resnet_weights) | {"fc.bias": np.zeros(10, "f")}
    safetensors.numpy.save_file(arrays, tmp_path / "custom.safetensors")
    with pytest.raises(UsageError, match=r"fc/bias must have shape \(1000,\), got \(10,\)"):
        load_params(ResNet18(), tmp_path / "custom.safetensors")


@pytest.mark.parametrize(
    ("backbone", "layers", "message"),
    [
        ("vgg19", (), "backbone must be one of .* got 'vgg19'"),
        ("resnet18", "fc6", r"layers must be among resnet18's stage1.*got \('fc6',\)"),
        ("resnet18", ["fc", "fc"], r"layers must not contain duplicates, got \('fc', 'fc'\)"),
        ("alexnet", (), "weights must be .* for alexnet, got ''"),
    ],
)
def test_invalid_extractor_argument_raises_usage_error(backbone, layers, message):
    with pytest.raises(UsageError, match=message):
        FeatureExtractor(backbone, layers)


def test_format_1_cache_entries_are_found(tmp_path):
    """Pins the path name, schema and keys of existing caches. A cache miss would raise an error."""
    (tmp_path / "weights.safetensors").write_bytes(b"weights")
    (tmp_path / "image.png").write_bytes(b"image")
    extractor_digest = "ad0aca1f0ea6dd8f5d0ed22bb34fba90"
    image_digests = "6105d6cc76af400325e94d588ce511be", "912c1186b206cf99164667d5c16431d2"
    expected = np.arange(128, dtype="<f4").reshape(2, 64)
    with contextlib.closing(sqlite3.connect(tmp_path / "features-1.sqlite")) as database, database:
        database.execute("CREATE TABLE features (key TEXT PRIMARY KEY, vector BLOB)")
        for image_digest, vector in zip(image_digests, expected, strict=True):
            key = f"{extractor_digest} {image_digest} stage1"
            database.execute("INSERT INTO features VALUES (?, ?)", [key, vector.tobytes()])
    extractor = FeatureExtractor("resnet18", "stage1", tmp_path / "weights.safetensors", tmp_path)
    actual = extractor.extract([tmp_path / "image.png", lambda: np.zeros((2, 3, 3), np.uint8)])
    np.testing.assert_array_equal(actual, expected)


def test_corrupt_cache_raises_usage_error(resnet_weights, image_paths, tmp_path):
    (tmp_path / "features-1.sqlite").write_text("corrupt" * 100)
    with pytest.raises(UsageError, match="safe to delete"):
        RecordingExtractor(resnet_weights, tmp_path).extract(image_paths)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shorter_side", "resampling"),
    [("vgg16", 256, Image.BILINEAR), ("resnet18", int(224 / 0.95), Image.BICUBIC)],
)
def test_features_match_pytorch(image_paths, tmp_path, name, shorter_side, resampling):
    pytest.importorskip("torch", reason="PyTorch is in the peers extra")
    from acnn_jax.experiments.benchmarks import pytorch_backbones

    try:
        arrays = read_weights(BACKBONES[name].weights)
    except UsageError:
        pytest.skip("the pretrained weights cannot be downloaded")

    def crop_like_torchvision(path):
        image = Image.open(path)
        width, height = (int(shorter_side * side / min(image.size)) for side in image.size)
        left, top = round((width - 224) / 2), round((height - 224) / 2)
        return image.resize((width, height), resampling).crop((left, top, left + 224, top + 224))

    images = np.array([crop_like_torchvision(path) for path in image_paths], "f") / 255
    actual = FeatureExtractor(name, cache=tmp_path).extract(image_paths)
    assert 281 <= actual[0, -1000:].argmax() <= 285  # ImageNet's domestic cats.
    for pytorch_fn in pytorch_backbones.create_feature_benchmarks(name, arrays, images):
        np.testing.assert_allclose(actual, pytorch_fn(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_alexnet_matches_onnxruntime_with_random_weights(image_paths, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is in the peers extra")
    model_path = Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx"
    model, rng = onnx.load(model_path), np.random.default_rng(0)
    graph, model.ir_version = model.graph, 4
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        values = rng.standard_normal(shape, "f") * np.float32(np.prod(shape[1:]) ** -0.5)
        graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    relu_outputs = [node.output[0] for node in graph.node if node.op_type == "Relu"]
    output_names = [*relu_outputs[-2:], graph.node[-1].input[0]]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, output_names))
    onnx.save(model, tmp_path / "alexnet.onnx")

    extractor = FeatureExtractor("alexnet", weights=tmp_path / "alexnet.onnx", cache=tmp_path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        tmp_path / "alexnet.onnx", options, ["CPUExecutionProvider"]
    )
    for actual, path in zip(extractor.extract(image_paths), image_paths, strict=True):
        red, green, blue = 255 * extractor.read(path).transpose(2, 0, 1)
        planes = np.stack([blue - 103.939, green - 116.779, red - 123.68])[None]
        expected = np.concatenate(session.run(output_names, {"data_0": planes}), 1)[0]
        assert expected.std() > 1
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)
