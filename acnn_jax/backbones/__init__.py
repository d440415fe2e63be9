"""Flax networks that are pretrained on ImageNet, and feature extraction with them."""

from .classic import VGG16, AlexNet
from .extractor import FeatureExtractor
from .registry import BACKBONES
from .resnet import ResNet18
from .weights import load_params

__all__ = ["BACKBONES", "VGG16", "AlexNet", "FeatureExtractor", "ResNet18", "load_params"]
