"""Studies that train several models and tabulate their scores, for any experiment."""
