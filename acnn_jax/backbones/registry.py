"""Each backbone's network, default weights, default layers and evaluation preprocessing."""

import dataclasses

import numpy as np
from jaxtyping import UInt8
from numpy.typing import NDArray
from PIL import Image

from .classic import DENSE_WIDTHS, VGG16, AlexNet
from .imagenet import IMAGE_SIZE
from .resnet import STAGE_NAMES, ResNet18

type Network = VGG16 | AlexNet | ResNet18

_MAX_ASPECT_RATIO = 32  # Upscaling all of a more elongated image could exhaust the memory.


@dataclasses.dataclass(frozen=True)
class Backbone:
    """An entry of `BACKBONES`.

    >>> BACKBONES["vgg16"].layers
    ('fc6', 'fc7', 'fc8')

    Attributes:
      network: the Flax module.
      weights: a model name on the Hugging Face Hub, or "" if the user must provide a file.
      layers: the names of the layers that are extracted by default.
      shorter_side: the length in pixels of an image's shorter side after resizing.
      resampling: the interpolation filter for resizing.
    """

    network: Network
    weights: str
    layers: tuple[str, ...]
    shorter_side: int
    resampling: Image.Resampling

    def crop(self, pixels: UInt8[np.ndarray, "H W 3"]) -> UInt8[np.ndarray, "224 224 3"]:
        """Resizes and center-crops `pixels`, like torchvision's `Resize` and `CenterCrop`."""
        pixels = _crop_center(pixels, _MAX_ASPECT_RATIO * min(pixels.shape[:2]))
        size = [self.shorter_side * side // min(pixels.shape[:2]) for side in pixels.shape[1::-1]]
        resized = Image.fromarray(pixels).resize(size, self.resampling)
        return _crop_center(np.asarray(resized), IMAGE_SIZE)


BACKBONES = {
    "vgg16": Backbone(
        network=VGG16(),
        weights="timm/vgg16.tv_in1k",
        layers=tuple(DENSE_WIDTHS),
        shorter_side=256,
        resampling=Image.Resampling.BILINEAR,
    ),
    "alexnet": Backbone(
        network=AlexNet(),
        weights="",
        layers=tuple(DENSE_WIDTHS),
        shorter_side=256,
        resampling=Image.Resampling.BILINEAR,
    ),
    "resnet18": Backbone(
        network=ResNet18(),
        weights="timm/resnet18.a1_in1k",
        layers=(*STAGE_NAMES, "fc"),
        shorter_side=235,
        resampling=Image.Resampling.BICUBIC,
    ),
}


def _crop_center(pixels: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    top, left = (round(max(side - size, 0) / 2) for side in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]
