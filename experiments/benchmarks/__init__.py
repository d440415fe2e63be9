"""`acnn benchmark`: times this library and its baselines in the same process."""

from .suites import run_benchmark
from .table import to_markdown

__all__ = ["run_benchmark", "to_markdown"]
