"""The papers' experiments, and the Python form of the `acnn` commands.

from acnn_jax import experiments

config = experiments.load_config("digits:acnn_2conv")
model = experiments.train(config, "runs/digits")
print(model.evaluate()["error_percent"])
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
