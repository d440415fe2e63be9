import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from acnn_jax.experiments.transfer import models
from acnn_jax.experiments.transfer.metrics import compute_average_precision, compute_metrics
from acnn_jax.experiments.transfer.readers import read_dataset
from PIL import Image

from acnn_jax import UsageError, experiments

COLORS = {"=red": (200, 30, 30), "blue": (30, 30, 200), "grün": (30, 200, 30)}


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def write_image(file, color, seed):
    file.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(-25, 25, (12, 16, 3))
    Image.fromarray((noise + color).astype(np.uint8)).save(file)


def write_voc(root, labels):
    """Writes VOC's lists. `labels[split][image]` is the pair of labels for "cat" and "train"."""
    (root / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    for split, images in (labels | {"trainval": labels["train"] | labels["val"]}).items():
        for column, name in enumerate(("cat", "train")):
            lines = (f"{image} {pair[column]:2}\r\n" for image, pair in images.items())
            (root / f"ImageSets/Main/{name}_{split}.txt").write_text("".join(lines), newline="")
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(images))


@pytest.fixture(scope="module")
def swatches(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "swatches"
    for name, color in COLORS.items():
        for index in range(5):
            write_image(directory / name / f"{index}.png", color, index)
    return directory


@pytest.fixture(scope="module")
def small_overrides(resnet_weights):
    backbone = {"name": "resnet18", "weights": str(resnet_weights), "layers": "block0, stage1"}
    return {f"backbone.{key}": value for key, value in backbone.items()} | {"steps": 20}


def test_moved_run_evaluates_and_predicts(swatches, small_overrides, tmp_path):
    experiments.train(
        "transfer:folder", tmp_path / "run", small_overrides | {"data.source": swatches}
    )
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    scores = experiments.evaluate(run)
    assert (scores["accuracy"], scores["samples"]) == (100, 3)
    assert 2 <= scores["selected"] == scores["selected_block0"] + scores["selected_stage1"] <= 20
    with experiments.predict(run, [swatches], tmp_path / "out").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 15
    assert all((swatches / row["file_name"]).is_file() for row in rows)
    assert all(row["label"].lstrip("'") == Path(row["file_name"]).parent.name for row in rows)
    assert rows[0]["label"] == "'=red"

    model = experiments.load_model(run)
    with pytest.raises(UsageError, match="no validation split"):
        model.evaluate(split="validation")
    other = shutil.copytree(swatches, tmp_path / "other")
    (other / "blue").rename(other / "azure")
    with pytest.raises(UsageError, match=r"model's classes.*azure"):
        model.evaluate(str(other))


def test_changed_backbone_weights_raises_usage_error(
    swatches, small_overrides, resnet_weights, tmp_path
):
    weights = tmp_path / "copy.safetensors"
    weights.write_bytes(resnet_weights.read_bytes())
    overrides = small_overrides | {"data.source": swatches, "backbone.weights": weights}
    experiments.train("transfer:svm_all", tmp_path / "run", overrides)
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    with pytest.raises(UsageError, match=r"backbone\.weights must be the weights"):
        experiments.load_model(tmp_path / "run")


def test_reproduce_writes_multilabel_table_and_plot(small_overrides, tmp_path):
    label_pairs = [(1, -1), (-1, 1), (1, 1), (-1, -1)]
    labels = {
        split: {f"{split}{index}": label_pairs[index % 4] for index in range(8)}
        for split in ("train", "val")
    }
    for index, (name, (cat, train)) in enumerate((labels["train"] | labels["val"]).items()):
        write_image(
            tmp_path / f"voc/JPEGImages/{name}.jpg", (128 + 90 * cat, 128 + 90 * train, 99), index
        )
    write_voc(tmp_path / "voc", labels)
    result = experiments.reproduce(
        "transfer", tmp_path / "voc", tmp_path / "out", 1, small_overrides
    )
    assert [row["ours"]["mAP %"]["mean"] for row in result["rows"]] == [100] * 8
    assert json.loads((tmp_path / "out/transfer.json").read_bytes()) == result
    assert "paper's VOC07" in (tmp_path / "out/transfer.md").read_text("utf-8")
    assert Image.open(tmp_path / "out/transfer.png").width > 500


def test_average_precision_matches_voc07_definition():
    # Without the difficult sample, the ranking is positive, negative, positive, negative, so the
    # precision is 1 up to a recall of 0.5.
    scores, labels = np.array([9, 8, 7, 6, 5]), np.array([0, 1, -1, 1, -1])
    assert compute_average_precision(scores, labels) == pytest.approx((6 + 5 * 2 / 3) / 11)
    assert compute_average_precision(-scores, labels) == pytest.approx(0.5)
    # A recall of exactly 3 / 10 satisfies the level 0.3.
    labels = np.r_[np.ones(3), -np.ones(90), np.ones(7)]
    assert compute_average_precision(-np.arange(100), labels) == pytest.approx((4 + 7 * 0.1) / 11)


def test_class_accuracy_weights_classes_equally():
    labels = 2 * np.eye(3)[[0, 0, 0, 1]] - 1
    assert compute_metrics(np.eye(3)[[0] * 4], labels, False) == {
        "accuracy": 75,
        "class_accuracy": 50,
    }


def test_row_space_svm_equals_full_space_svm():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(20, 50)), rng.choice([-1, 1], (20, 2))
    basis, coordinates = models._project_to_row_space(features)
    expected, _ = models._fit_svms(features, labels, cost=1.0)
    projected_kernel, _ = models._fit_svms(coordinates, labels, cost=1.0)
    np.testing.assert_allclose(basis @ projected_kernel, expected, atol=1e-6)


def test_voc_falls_back_to_val_without_test_images(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    write_voc(root, {"train": {"1": (1, -1)}, "val": {"2": (0, 1)}, "test": {"3": (-1, 1)}})
    touch_files(root / "JPEGImages", ["1.jpg", "2.jpg"])
    data = read_dataset(str(tmp_path), "", 0)
    assert data.name == "VOC07 train against val (a subset: 2 of 5,011 images)"
    assert (data.classes, data.test.labels.tolist()) == (["cat", "train"], [[0, 1]])
    touch_files(root / "JPEGImages", ["3.jpg"])
    data = read_dataset(str(root), "voc07", 0)
    assert (len(data.train.images), data.test.labels.tolist()) == (2, [[-1, 1]])
    (root / "ImageSets/Main/cat_test.txt").write_text("3 yes")
    with pytest.raises(UsageError, match=r"cat_test\.txt must have lines .*got '3 yes'"):
        read_dataset(str(root), "voc07", 0)


def test_sun_uses_official_partition_or_random_split(tmp_path):
    names = [
        f"{label}/{index}.jpg"
        for label in ("a/abbey", "s/stadium/baseball")
        for index in range(105)
    ]
    touch_files(tmp_path, [*names, "ClassName.txt"])
    official = {"Training": names[:50] + names[105:155], "Testing": names[55:105] + names[160:]}
    for split, split_names in official.items():
        text = "".join(f"/{name}\r\n" for name in split_names)
        (tmp_path / f"{split}_01.txt").write_text(text, "utf-8-sig", newline="")
    first, second, third = (read_dataset(str(tmp_path), "", seed) for seed in range(3))
    assert first.classes == second.classes == ["abbey", "stadium/baseball"]
    assert first.train.images == [tmp_path / name for name in official["Training"]]
    assert len({*second.train.images, *second.test.images}) == 200
    assert (second.test.labels > 0).sum(0).tolist() == [50, 50]
    assert second.train.images != third.train.images


def test_caltech_uses_sixty_images_per_class_and_excludes_clutter(tmp_path):
    directory = tmp_path / "256_ObjectCategories"
    touch_files(
        directory,
        [
            f"{label}/{index}.jpg"
            for label in ("001.a", "002.b", "257.clutter")
            for index in range(63)
        ],
    )
    data = read_dataset(str(directory), "", 0)
    assert (len(data.train.images), len(data.test.images), len(data.classes)) == (120, 6, 2)
    with pytest.raises(UsageError, match=r"001\.a has 63 images, too few to train on 63"):
        read_dataset(str(directory), "", 0, 63)


def test_class_directories_keep_predefined_splits(tmp_path):
    touch_files(tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "val/b/2.jpg"])
    assert read_dataset(str(tmp_path), "", 0).test.labels.tolist() == [[-1, 1]]
    touch_files(tmp_path, ["val/c/2.jpg"])
    with pytest.raises(UsageError, match=r"no training images of the classes \['c'\]"):
        read_dataset(str(tmp_path), "", 0)
    with pytest.raises(UsageError, match="is not in a class directory"):
        read_dataset(str(tmp_path / "val/c"), "", 0)


def test_tfds_source_trains_classifier(swatches, small_overrides, tmp_path):
    import tensorflow_datasets as tfds

    class Swatches(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["=red", "blue"])
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for file in swatches.glob("[=b]*/*"):
                yield str(file), {"image": file.read_bytes(), "label": file.parent.name}

    Swatches(file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    model = experiments.train(
        "transfer:folder", tmp_path, small_overrides | {"data.source": "tfds:swatches"}
    )
    assert model.evaluate()["accuracy"] == 100
    assert model.run.read_dataset_info().facts["classes"] == ["=red", "blue"]


@pytest.mark.slow
def test_real_datasets_have_expected_sizes(real_data):
    sun = read_dataset(str(real_data / "SUN397"), "", 0)
    assert (len(sun.classes), len(sun.train.images), len(sun.test.images)) == (15, 750, 750)
    voc = read_dataset(str(real_data / "VOCdevkit"), "", 0)
    assert (len(voc.classes), len(voc.train.images) + len(voc.test.images)) == (20, 60)
    assert len(read_dataset(str(real_data / "256_ObjectCategories"), "", 0, 2).classes) == 10
