"""Small synthetic datasets in the published layouts. A person is a bright square."""

import functools

import h5py
import numpy as np
import pytest
import scipy.io
from acnn_jax.experiments.commands.configs import load_config, load_task
from PIL import Image

SHAPE = (24, 32)
REGION = np.pad(np.ones((18, 32), np.uint8), [(3, 3), (0, 0)])
# The static texture by which `predict` recognizes the scene.
BACKGROUND = (70 + 15 * np.sin(np.indices((*SHAPE, 1))[:2] / 2).sum(0)).astype(np.uint8)


def render_crowd(seed, shape=SHAPE):
    """Returns an image and its point annotations."""
    rng = np.random.default_rng(seed)
    points = rng.integers(4, np.subtract(shape[::-1], 4), (1 + seed % 4, 2)).astype(float)
    pixels = np.full((*shape, 3), 40, np.uint8)
    for x, y in points.astype(int):
        pixels[y - 2 : y + 2, x - 2 : x + 2] = 240
    return pixels, points


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def to_cell_array(items):
    array = np.empty((1, len(items)), object)
    array[0, :] = items
    return array


def write_mall(directory):
    frames = [render_crowd(seed) for seed in range(25)]
    for number, (pixels, _) in enumerate(frames, 1):
        save_image(directory / "frames" / f"seq_{number:06d}.jpg", np.maximum(pixels, BACKGROUND))
    annotations = to_cell_array([{"loc": points + 0.5} for _, points in frames])
    scipy.io.savemat(directory / "mall_gt.mat", {"frame": annotations})
    weights = np.tile(np.linspace(0.3, 1, SHAPE[0])[:, None] ** -2, SHAPE[1])
    scipy.io.savemat(directory / "perspective_roi.mat", {"pMapN": weights, "roi": {"mask": REGION}})


def write_ucsd(directory, rereleased=False, clip_length=2):
    video_directory = directory / ("video/vidf" if rereleased else "ucsdpeds/vidf")
    annotation_directory = directory / ("gt/vidf" if rereleased else "vidf-cvpr")
    annotation_directory.mkdir(parents=True)
    for clip in range(10):
        name, annotations = f"vidf1_33_{clip:03d}", []
        for index in range(clip_length):
            pixels, points = render_crowd(clip_length * clip + index)
            save_image(video_directory / f"{name}.y/{name}_f{index + 1:03d}.png", pixels[..., 0])
            annotations.append({"loc": np.c_[points + 0.5, np.ones(len(points))]})
        content = {"frame": to_cell_array(annotations)}
        content = {"fgt": content} if rereleased else content
        scipy.io.savemat(annotation_directory / f"{name}_frame_full.mat", content)
    weights = np.tile(np.linspace(3, 1, SHAPE[0])[:, None], SHAPE[1])
    scipy.io.savemat(annotation_directory / "vidf1_33_dmap3.mat", {"dmap": {"pmapy": weights}})
    scipy.io.savemat(
        annotation_directory / "vidf1_33_roi_mainwalkway.mat", {"roi": {"mask": REGION}}
    )


def write_cityuhk(directory, bev=False):
    for scene in range(4):
        frames, angle = [render_crowd(2 * scene + index) for index in range(2)], -20.0 - 10 * scene
        images = np.moveaxis([pixels for pixels, _ in frames], -1, 1)
        heads = np.full((2, 121, 2), np.nan)
        for padded, (_, points) in zip(heads, frames, strict=True):
            padded[: len(points)] = points
        content = {"images": images, "heads": heads, "roi_mask": REGION, "camera_angle": angle}
        content |= {"camera_height": 3.0 + scene, "filenames": [b"a.jpg", b"b.jpg"]}
        if bev:
            content = {
                "image": images.astype("f"),
                "head_annotation": np.nan_to_num(np.dstack([heads, np.ones((2, 121))]).mT),
                "num_annotations": [len(points) for _, points in frames],
                "roi_mask": np.tile(REGION, (2, 1, 1, 1)),
                "camera_angle": np.radians([-angle] * 2),
                "camera_height": [3.0 + scene] * 2,
                "camera_fv": [12 / np.tan(np.radians(22.3))] * 2,
            }
        with h5py.File(directory / f"scene_{scene + 1:03d}.h5", "w") as file:
            file.update(content)


def write_shanghaitech(directory):
    splits = ("train_data", "ground_truth", range(11)), ("test_data", "ground-truth", range(11, 14))
    for split, annotation_name, seeds in splits:
        split_directory = directory / "part_A_final" / split
        annotation_directory = split_directory / annotation_name
        annotation_directory.mkdir(parents=True)
        for number, seed in enumerate(seeds, 1):
            pixels, points = render_crowd(seed, (20 + seed, 40 - seed))
            pixels = pixels[..., 0] if seed % 2 else pixels
            save_image(split_directory / "images" / f"IMG_{number}.jpg", pixels)
            info = to_cell_array([{"location": points + 0.5, "number": len(points)}])
            scipy.io.savemat(annotation_directory / f"GT_IMG_{number}.mat", {"image_info": info})


@pytest.fixture(scope="session")
def layouts(tmp_path_factory):
    """The directory of each synthetic dataset, by name."""
    writers = {
        "mall": write_mall,
        "ucsd": write_ucsd,
        "ucsd rereleased": functools.partial(write_ucsd, rereleased=True),
        "cityuhk": write_cityuhk,
        "bev": functools.partial(write_cityuhk, bev=True),
        "shanghaitech": write_shanghaitech,
    }
    directories = {name: tmp_path_factory.mktemp("crowds") for name in writers}
    for name, write in writers.items():
        write(directories[name])
    return directories


@pytest.fixture(scope="session")
def full_length_ucsd(tmp_path_factory):
    """UCSD's layout with its real length: 10 clips of 200 frames."""
    directory = tmp_path_factory.mktemp("ucsd")
    write_ucsd(directory, clip_length=200)
    return directory


@pytest.fixture(scope="session")
def load_data():
    """Loads a source as a variant does, with overrides of `config.data`."""

    def load(variant, source, **data_overrides):
        overrides = {f"data.{key}": value for key, value in data_overrides.items()}
        return load_task(load_config(f"counting:{variant}", overrides)).load_data(str(source))

    return load
