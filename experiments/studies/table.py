"""The definition of a table that `reproduce` fills in."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from acnn_jax.inference.model import TrainedModel


@dataclasses.dataclass(frozen=True)
class Row:
    """One model of a table.

    Attributes:
      label: the model's name in the table.
      config: the config's name, as EXPERIMENT:VARIANT.
      seeds: the default number of runs.
      paper: the published scores, by column heading.
    """

    label: str
    config: str
    seeds: int
    paper: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Table:
    """The models, metrics and format of a table.

    Attributes:
      title: the table's title.
      columns: keys of `evaluate`'s result by column heading, with / between nested keys. The first
        column is also broken down by side value.
      rows: the models.
      note: text for the caption; a format string over the first row's scores.
      decimals: the number of decimal places by heading, for columns that need other than 2.
      paper_data: the name of the paper's dataset, for the headings of the published columns of a
        table that is also run on other datasets.
      plot: creates a figure from the finished table's JSON.
      measure_costs: returns additional scores for each row's first seed. It runs on every call of
        `reproduce`, so that all timings come from one machine.
      side_names: the side values by which the first column is broken down; by default, all.
    """

    title: str
    columns: Mapping[str, str]
    rows: Sequence[Row]
    note: str = ""
    decimals: Mapping[str, int] = dataclasses.field(default_factory=dict)
    paper_data: str = ""
    plot: Callable[[Mapping[str, Any]], Figure] | None = None
    measure_costs: Callable[[TrainedModel], dict[str, float]] | None = None
    side_names: Sequence[str] | None = None
