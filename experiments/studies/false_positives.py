"""Measures how often `compare` reports an improvement between models that are equally good.

    python -m acnn_jax.experiments.studies.false_positives
    python -m acnn_jax.experiments.studies.false_positives runs/cnn/seed* --seeds=2

The first command simulates scores. The second assigns the finished runs of one model, which differ
only in their seed, at random to the five models of a comparison.
"""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from acnn_jax.errors import UsageError
from acnn_jax.storage.run_config import describe_differences, serialize_config

from ..commands.runs import load_model
from .intervals import PairedScores, SampleScores
from .markdown import format_table
from .measurements import measure_run
from .variants import ACNN, CNN, CONDITIONED_BASELINES, CONTROL
from .verdict import find_helped_models

type ScoreSampler = Callable[[np.random.Generator, int], dict[str, list[SampleScores]]]
"""Draws each model's runs by label, given a generator and the number of seeds."""

_LABELS = (ACNN, CNN, CONTROL, *CONDITIONED_BASELINES)
_CONTROL_PENALTY = 100


@dataclasses.dataclass(frozen=True)
class Scenario:
    """Null scores: the sum of Gaussian effects whose mean is zero for every model.

    The control is made far worse than the others. That is the least favorable case for the verdict,
    which then rests on the comparisons with the CNN alone.

    Attributes:
      group_sizes: the number of samples in each group of the dataset.
      group_std: of a model's effect on a group, which all its seeds share.
      seed_std: of a run's effect on all its samples. Each score also has noise of unit variance.
      test_fraction: the fraction of the groups that each seed draws as its test split.
      is_binary: whether a score is only the sign of that sum, like an accuracy.
    """

    group_sizes: Sequence[int]
    group_std: float
    seed_std: float
    test_fraction: float = 1.0
    is_binary: bool = False

    def __call__(self, rng: np.random.Generator, seed_count: int) -> dict[str, list[SampleScores]]:
        group_count = len(self.group_sizes)
        groups = np.repeat(np.arange(group_count), self.group_sizes)
        values = (
            rng.normal(0, self.group_std, (len(_LABELS), 1, group_count))[..., groups]
            + rng.normal(0, self.seed_std, (len(_LABELS), seed_count, 1))
            + rng.normal(0, 1, (len(_LABELS), seed_count, len(groups)))
        )
        values = np.sign(values) if self.is_binary else values
        values[_LABELS.index(CONTROL)] -= _CONTROL_PENALTY
        test_group_count = round(self.test_fraction * group_count)
        masks = [rng.permutation(group_count)[groups] < test_group_count for _ in range(seed_count)]
        return {
            label: [
                SampleScores(x[mask], groups[mask]) for x, mask in zip(runs, masks, strict=True)
            ]
            for label, runs in zip(_LABELS, values, strict=True)
        }


SCENARIOS = {
    "200 samples, seed variance only": Scenario([1] * 200, 0, 0.3),
    "200 samples, accuracy": Scenario([1] * 200, 1, 0.05, is_binary=True),
    "20 samples, accuracy": Scenario([1] * 20, 1, 0.05, is_binary=True),
    "a fifth of 500 samples for each seed": Scenario([1] * 500, 2, 0.05, test_fraction=0.2),
    "3 groups": Scenario([100] * 3, 0.3, 0.05),
    "10 groups of unequal size": Scenario([2**power for power in range(10)], 0.3, 0.05),
    "1 of 5 groups for each seed": Scenario([50] * 5, 0.5, 0.05, test_fraction=0.2),
}


def measure_false_positive_rates(
    sample_scores: ScoreSampler, seed_count: int, trial_count: int
) -> dict[str, float]:
    """Returns the fraction of `trial_count` null comparisons with each kind of false positive.

    "verdict" is a conclusion that the side information helps. "interval" is an interval of the
    ACNN against the CNN that excludes zero, and "interval over seeds only" the same for an interval
    that ignores the variance of the test set.
    """
    if seed_count < 2 or trial_count < 1:
        raise UsageError(
            f"seeds must be at least 2 and trials at least 1, got {seed_count} and {trial_count}."
        )
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(trial_count):
        paired = PairedScores(sample_scores(rng, seed_count), maximize=True)
        interval = paired.estimate_improvement(ACNN, CNN).compute_interval()
        outcomes.append(
            {
                "verdict": bool(find_helped_models(paired)),
                "interval": not interval["low"] <= 0 <= interval["high"],
                "interval over seeds only": abs(interval["mean"]) > interval["seed_margin"],
            }
        )
    return {name: sum(x[name] for x in outcomes) / trial_count for name in outcomes[0]}


def create_run_sampler(run_directories: Sequence[Path]) -> ScoreSampler:
    """Returns a sampler that gives each model a disjoint random subset of one model's runs."""
    models = [load_model(directory) for directory in run_directories]
    configs = [serialize_config(model.config) | {"seed": 0} for model in models]
    for model, config in zip(models, configs, strict=True):
        if not model.run.weights_file.exists():
            raise UsageError(f"{model.run.path} has not finished training.")
        if changes := describe_differences(configs[0], config):
            raise UsageError(f"{model.run.path} must differ only in seed: {'; '.join(changes)}.")
    if len(set(seeds := [model.config.seed for model in models])) < len(models):
        raise UsageError(f"The runs must have distinct seeds, got {seeds}.")
    sign = 1 if models[0].task.maximise else -1
    runs = [measure_run(model).scores for model in models]
    runs = [SampleScores(sign * run.values, run.groups) for run in runs]

    def sample_scores(rng: np.random.Generator, seed_count: int) -> dict[str, list[SampleScores]]:
        if len(runs) < (run_count := len(_LABELS) * seed_count):
            raise UsageError(f"seeds={seed_count} needs {run_count} runs, got {len(runs)}.")
        indices = rng.choice(len(runs), (len(_LABELS), seed_count), replace=False)
        return {x: [runs[i] for i in row] for x, row in zip(_LABELS, indices, strict=True)}

    return sample_scores


def main(argv: Sequence[str] | None = None) -> None:
    """Prints a table of the false-positive rates."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument("--seeds", type=int, default=5, help="of each model; default: %(default)s")
    parser.add_argument("--trials", type=int, default=2000, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    try:
        samplers: Mapping[str, ScoreSampler] = SCENARIOS
        if arguments.runs:
            samplers = {f"{len(arguments.runs)} runs": create_run_sampler(arguments.runs)}
        rates = {
            name: measure_false_positive_rates(sampler, arguments.seeds, arguments.trials)
            for name, sampler in samplers.items()
        }
    except UsageError as error:
        parser.error(str(error))
    rows = [[name, *(f"{rate:.1%}" for rate in x.values())] for name, x in rates.items()]
    print(format_table(["null scores", *next(iter(rates.values()))], rows))


if __name__ == "__main__":
    main()
