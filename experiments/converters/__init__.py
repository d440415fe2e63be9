"""Converts public datasets with real side information to images and a metadata.csv."""
