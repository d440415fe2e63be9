"""The Python functions behind the `acnn` commands."""
