"""Trained models, and the path from image files to predictions."""
