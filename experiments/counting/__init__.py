"""Crowd counting (sections 3.2 and 4.1 of the paper)."""
