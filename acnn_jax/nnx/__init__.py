"""The adaptive layers, `adapt` and `freeze` for Flax NNX."""

from .layers import AdaptiveConv, AdaptiveConvTranspose, FiLM
from .surgery import adapt, freeze

__all__ = ["AdaptiveConv", "AdaptiveConvTranspose", "FiLM", "adapt", "freeze"]
