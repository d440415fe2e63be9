"""Tasks on a user's images, with targets and side values from a metadata.csv."""
