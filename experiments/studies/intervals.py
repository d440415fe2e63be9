"""Confidence intervals for the difference between two models, over seeds and test samples.

The variance of a mean over S seeds is V + C, where V is the sample variance of the seeds' scores
divided by S, and C is the covariance between two seeds' scores that their shared test samples
cause (Obuchowski and Rockette, 1995). C is estimated from whole groups of samples, with the
jackknife's correction for each group's weight. Each term gets the Student's t quantile of its own
degrees of freedom (Banerjee, 1961), so that few seeds or few groups widen the interval.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95


class SampleScores(NamedTuple):
    """One run's metric on N test samples.

    Attributes:
      values: [N], the metric.
      groups: [N], an ID that dependent samples share. It is the same in every run.
    """

    values: NDArray[np.floating]
    groups: NDArray[np.integer]


@dataclasses.dataclass(frozen=True)
class Difference:
    """A mean difference, with the two terms of its variance and their degrees of freedom."""

    mean: float
    seed_variance: float
    test_variance: float
    seed_dof: float
    test_dof: float

    def compute_margins(self, *probabilities: float) -> tuple[float, float]:
        """Returns the seeds' and the test set's standard errors, times the sum of t quantiles."""
        return (
            float(stdtrit(self.seed_dof, probabilities).sum()) * math.sqrt(self.seed_variance),
            float(stdtrit(self.test_dof, probabilities).sum()) * math.sqrt(self.test_variance),
        )

    def is_positive(self, significance_level: float) -> bool:
        """Returns whether a one-sided test at `significance_level` finds the mean above zero."""
        return self.mean > math.hypot(*self.compute_margins(1 - significance_level))

    def compute_interval(self) -> dict[str, float]:
        """Returns the confidence interval. "seed_margin" is its half-width for a fixed test set."""
        seed_margin, test_margin = self.compute_margins((1 + CONFIDENCE_LEVEL) / 2)
        margin = math.hypot(seed_margin, test_margin)
        bounds = {"low": self.mean - margin, "high": self.mean + margin}
        return {"mean": self.mean, **bounds, "seed_margin": seed_margin}


class PairedScores:
    """The scores of several models, summed by seed and group.

    Args:
      scores: each model's runs by label, in the same order of at least two seeds.
      maximize: whether a higher score is better.

    Attributes:
      seed_means: [S] by label, each run's mean score.
      group_count: the number of groups that any run was tested on.
    """

    def __init__(self, scores: Mapping[str, Sequence[SampleScores]], maximize: bool) -> None:
        groups = np.unique(np.concatenate([run.groups for runs in scores.values() for run in runs]))
        self.group_count, self._sign = len(groups), 1 if maximize else -1
        self.seed_means: dict[str, NDArray[np.float64]] = {}
        self._weights, self._residuals = {}, {}  # [S, G] by label.
        for label, runs in scores.items():
            weights, totals = np.stack([_sum_by_group(run, groups) for run in runs], 1)
            self.seed_means[label], self._weights[label] = totals.sum(1), weights
            self._residuals[label] = totals - weights * totals.sum(1).mean()

    def estimate_improvement(self, label: str, reference: str) -> Difference:
        """Returns how much better `label` is than `reference`. One group has no test variance."""
        differences = self._sign * (self.seed_means[label] - self.seed_means[reference])
        seed_variance = float(differences.var(ddof=1)) / len(differences)
        weights = (self._weights[label] + self._weights[reference]) / 2
        group_weights, covariance = weights.mean(0), 0.0
        if (group_count := np.count_nonzero(group_weights)) > 1:
            products = _average_seed_pairs(self._residuals[label] - self._residuals[reference])
            # Centering on the estimated mean has subtracted its variance from each product.
            products += seed_variance * _average_seed_pairs(weights)
            covariance = float((1 - 1 / group_count) * np.sum(products / (1 - group_weights) ** 2))
        effective_group_count = 1 / float(np.sum(group_weights**2))
        return Difference(
            mean=float(differences.mean()),
            seed_variance=seed_variance,
            test_variance=max(covariance, 0.0),
            seed_dof=len(differences) - 1,
            test_dof=max(effective_group_count - 1, 1),
        )


def _sum_by_group(run: SampleScores, groups: NDArray[np.integer]) -> NDArray[np.float64]:
    """Returns [2, G]: each group's fraction of the samples, and its term of the mean score."""
    indices = np.searchsorted(groups, run.groups)
    sums = [np.bincount(indices, values, len(groups)) for values in (None, run.values)]
    return np.array(sums, np.float64) / len(indices)


def _average_seed_pairs(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the mean of `x[i] * x[j]` over all i != j."""
    products: NDArray[np.float64] = x.sum(0) ** 2 - (x**2).sum(0)
    return products / (len(x) * (len(x) - 1))
