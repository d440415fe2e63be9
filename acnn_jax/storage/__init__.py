"""The files of a run: manifest, config, metrics, checkpoints and weights."""
