"""Plots of what a model's filter manifolds have learned, as Matplotlib figures and animations."""

from .filter_plots import animation, filters, grid, responses
from .manifold_plots import projection, strengths
from .sweeps import Sweep, sweep

__all__ = ["Sweep", "animation", "filters", "grid", "projection", "responses", "strengths", "sweep"]
