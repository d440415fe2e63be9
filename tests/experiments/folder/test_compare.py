import json
import shutil

import jax
import numpy as np
import pytest
from acnn_jax.experiments.commands.configs import apply_overrides, load_task
from acnn_jax.experiments.studies import comparison, false_positives
from acnn_jax.experiments.studies.measurements import measure_run
from acnn_jax.experiments.studies.variants import create_variants

from acnn_jax import UsageError, experiments
from acnn_jax.costs import count_macs
from acnn_jax.data.batching import create_training_batch_fn
from acnn_jax.data.shuffled import shuffle_side_values
from acnn_jax.inference.model import TrainedModel
from acnn_jax.variables import count_parameters


@pytest.mark.slow
@pytest.mark.parametrize(("side", "helps"), [("camera", True), ("noise", False)])
def test_verdict_detects_informative_side_values(survey_overrides, tmp_path, side, helps):
    overrides = survey_overrides | {
        "data.side": side,
        "model.conditioning": "adaptive,adaptive,none,none",
    }
    result = experiments.compare("folder:classify", tmp_path, overrides, seeds=3, wrong_side=helps)
    assert result["helps"] == helps
    assert ("no evidence that it helps" in (tmp_path / "compare.md").read_text("utf-8")) != helps
    assert json.loads((tmp_path / "compare.json").read_bytes())["rows"] == result["rows"]
    if helps:
        assert result["wrong_side"]["0"] == pytest.approx(result["rows"][0]["mean"])
        assert result["wrong_side"]["2"] < result["wrong_side"]["0"] - 10


@pytest.mark.parametrize(
    ("name", "sweep"),
    [
        ("folder:classify", True),
        ("digits:acnn_2conv", False),
        *(
            pytest.param(name, False, marks=pytest.mark.slow)
            for name in ("deconvolution:acnn", "counting:acnn_v3")
        ),
    ],
)
def test_compared_models_have_matching_parameter_counts(survey, bars, name, sweep):
    overrides_by_experiment = {
        "folder": {"data.source": survey, "data.side": "camera"},
        "digits": {"data.source": bars},
    }
    base = experiments.load_config(name, overrides_by_experiment.get(name.partition(":")[0]))
    data = load_task(base).load_data(base.data.source)
    batch, parameter_counts = create_training_batch_fn(data.train, data.side, 1, 0)(0), []
    for overrides in create_variants(base, load_task, sweep).values():
        task = load_task(apply_overrides(base, overrides))
        model = task.specialize_to(data.info).model
        shapes = jax.eval_shape(model.init, jax.random.key(0), batch["image"], batch["side"])
        parameter_counts.append(count_parameters(shapes))
    assert parameter_counts == pytest.approx([parameter_counts[0]] * (9 if sweep else 5), rel=0.05)


def test_invalid_compare_arguments_raise_usage_error(survey_overrides, bars, tmp_path):
    with pytest.raises(UsageError, match="two seeds"):
        experiments.compare("folder", tmp_path, survey_overrides, seeds=1)
    with pytest.raises(UsageError, match="no side values"):
        experiments.compare("folder", tmp_path, survey_overrides | {"data.side": ""})
    with pytest.raises(UsageError, match="trained by gradients"):
        experiments.compare("deconvolution:wiener", tmp_path)
    with pytest.raises(UsageError, match="one mode per layer"):
        experiments.compare("digits", tmp_path, {"data.source": bars}, sweep_layers=True)
    with pytest.raises(UsageError, match="match must be parameters or macs, got 'flops'"):
        experiments.compare("folder", tmp_path, survey_overrides, match="flops")


@pytest.mark.slow
def test_macs_match_resizes_only_the_baselines(survey_overrides, tmp_path):
    overrides = survey_overrides | {"model.width": 16, "seed": 3}
    runs = experiments.plan_comparison("folder", tmp_path, overrides, seeds=2, match="macs")
    assert [run.directory for run in runs] == [
        tmp_path / name / f"seed{seed}"
        for name in ("acnn", "cnn_macs", "acnn_shuffled_side", "cnn_x_macs", "film_macs")
        for seed in (3, 4)
    ]
    assert not list(tmp_path.iterdir())
    data = runs[0].task.load_data(runs[0].config.data.source)
    batch, macs = create_training_batch_fn(data.test, data.side, 1, 0)(0), []
    for run in runs[::2]:
        model, inputs = run.task.specialize_to(data.info).model, (batch["image"], batch["side"])
        shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
        macs.append(count_macs(model.apply, shapes, *inputs))
    assert macs == pytest.approx([macs[0]] * 5, rel=0.06)


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_control_keeps_one_permutation_of_each_split(survey_overrides, split):
    config = experiments.load_config("folder", survey_overrides | {"data.side": "noise,hour"})
    data = load_task(config).load_data(config.data.source)
    source, indices = getattr(data, split), np.arange(len(getattr(data, split)))
    original = source.batch(indices, np.random.default_rng(0))
    first = getattr(shuffle_side_values(data), split).batch(indices, np.random.default_rng(0))
    second = getattr(shuffle_side_values(data), split).batch(
        indices[::-1], np.random.default_rng(1)
    )
    np.testing.assert_array_equal(first["side"], second["side"][::-1])
    np.testing.assert_array_equal(first["image"], original["image"])
    assert sorted(first["side"].tolist()) == sorted(original["side"].tolist())
    assert (first["side"] != original["side"]).any(1).mean() > 0.7


@pytest.mark.slow
def test_compare_uses_runs_that_were_trained_beforehand(
    survey, survey_overrides, tmp_path, monkeypatch
):
    source = shutil.copytree(survey.parent, tmp_path / "data") / survey.name
    overrides = survey_overrides | {"data.source": source, "data.group": "scene", "steps": 2}
    arguments, options = ("folder", tmp_path / "runs", overrides), {"seeds": 2, "match": "macs"}
    runs = experiments.plan_comparison(*arguments, **options)
    models = [experiments.train(run.config, run.directory) for run in runs[:4]]
    modified_times = [model.run.weights_file.stat().st_mtime_ns for model in models]
    result = experiments.compare(*arguments, **options)
    assert [model.run.weights_file.stat().st_mtime_ns for model in models] == modified_times
    assert "| parameters | " in " ".join((tmp_path / "runs/compare.md").read_text("utf-8").split())
    for row in result["rows"]:
        means = [run["scores"]["accuracy"] for run in row["runs"]]
        assert row["mean"] == pytest.approx(np.mean(means))
        assert row["runs"][0]["macs"] > 0
    group_sizes = np.unique_counts(measure_run(models[0]).scores.groups).counts
    assert group_sizes.tolist() == [16, 16]  # A fifth of the ten scenes.

    monkeypatch.setattr(TrainedModel, "load_data", None)  # The scores must come from the cache.
    assert comparison.compare(*arguments, **options) == result
    sample_scores = false_positives.create_run_sampler([run.directory for run in runs[:2]])
    with pytest.raises(UsageError, match="needs 10 runs, got 2"):
        sample_scores(np.random.default_rng(0), 2)
    with pytest.raises(UsageError, match="must differ only in seed"):
        false_positives.create_run_sampler([run.directory for run in runs[:3]])
    with pytest.raises(UsageError, match="steps was 2 and is now 3"):
        experiments.compare(*arguments[:2], overrides | {"steps": 3}, **options)
    source.write_text(source.read_text().replace("bright", "dark", 1))
    with pytest.raises(UsageError, match="the data differs"):
        experiments.compare(*arguments, **options)
