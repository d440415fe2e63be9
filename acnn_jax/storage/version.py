"""The format version of run directories and checkpoints. `training.migrations` converts them."""

FORMAT_VERSION = 2
