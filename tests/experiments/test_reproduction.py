import json

import numpy as np
import pytest
from acnn_jax.experiments.studies import reproduction
from acnn_jax.experiments.studies.table import Row, Table

from acnn_jax import UsageError, experiments
from acnn_jax.training import loop


def test_compared_rows_have_equal_training_budgets():
    for table in reproduction.load_tables().values():
        budgets = {}
        for row in table.rows:
            config = experiments.load_config(row.config)
            group = (
                config.model.get("network"),
                row.config.endswith(("4conv", "3radii", "specialist")),
            )
            data_config = {
                key: value
                for key, value in config.data.items()
                if key not in ("side", "scaled_sigma")
            }
            budget = (config.steps, config.batch_size, data_config)
            assert budgets.setdefault(group, budget) == budget


def test_unknown_table_error_lists_valid_names():
    with pytest.raises(UsageError, match="table5"):
        experiments.reproduce("table9", "", "unused")


def test_override_applies_only_to_rows_with_its_key():
    table = reproduction.load_tables()["table4"]
    actual = reproduction._select_row_overrides(table, {"model.stride": 8, "steps": 2})
    assert actual == [{"model.stride": 8, "steps": 2}] * 5 + [{"steps": 2}] * 2


@pytest.mark.parametrize("overrides", [{"model.strides": 8}, {"model.stride": "wide"}])
def test_invalid_override_raises_usage_error_before_training(overrides, tmp_path):
    with pytest.raises(UsageError, match=r"model\.stride"):
        experiments.reproduce("table4", "", tmp_path, overrides=overrides)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_reproduce_resumes_and_aggregates_over_seeds(bars, tmp_path, monkeypatch):
    columns = {"loss": "loss", "blind": "blind/loss"}
    table = Table("Small", columns, [Row("CNN", "digits:cnn_2conv", 2, {"loss": 8.66})])
    monkeypatch.setattr(reproduction, "load_tables", lambda: {"small": table})
    overrides = {"steps": 4, "batch_size": 8, "optimizer.name": "adamw"}
    experiments.reproduce("small", bars, tmp_path, seeds=1, overrides=overrides)

    trained_seeds, run_steps = [], loop._run_steps

    def record_seed_and_run_steps(task, config, *args):
        trained_seeds.append(config.seed)
        return run_steps(task, config, *args)

    monkeypatch.setattr(loop, "_run_steps", record_seed_and_run_steps)
    result = experiments.reproduce("small", bars, tmp_path, overrides=overrides)
    assert trained_seeds == [1]
    assert json.loads((tmp_path / "small.json").read_text()) == result

    losses = [experiments.evaluate(tmp_path / f"cnn_2conv/seed{seed}")["loss"] for seed in (0, 1)]
    assert losses[0] != losses[1]
    markdown = (tmp_path / "small.md").read_text("utf-8")
    cells = [cell.strip() for cell in markdown.splitlines()[6].split("|")[1:-2]]
    expected_loss = f"{np.mean(losses):.2f} ± {np.std(losses, ddof=1):.2f}"
    assert cells == ["CNN", "113,386", expected_loss, "8.66", "2", "32"]
    assert "bars, 270 test samples" in markdown
    assert "With steps=4." in markdown
