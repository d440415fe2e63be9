"""Convolution whose filters are generated from side information."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so `acnn --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
