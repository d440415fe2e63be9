"""Deblurring, with the blur's parameters as side information."""
