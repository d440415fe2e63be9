"""AdaBoost with decision stumps: a classifier with embedded feature selection."""

from .classifier import StumpBoostClassifier

__all__ = ["StumpBoostClassifier"]
