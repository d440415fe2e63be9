"""The training loop, its step and optimizer, and evaluation."""
