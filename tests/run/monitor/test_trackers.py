"""The real libraries, with Weights & Biases in its offline mode."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tidemill
from tests import project
from tidemill.run.config import TrackingConfig
from tidemill.run.folder.durable import JsonLines
from tidemill.run.inputs.read import read_inputs
from tidemill.run.monitor.trackers import tracking

pytestmark = pytest.mark.isolated


def scalars(folder, key):
    return [(each.step, each.value) for each in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(key)]


def test_a_run_that_learns_nothing_says_why_and_both_trackers_get_its_metrics(
    ray_cluster, tmp_path, model_folder, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    config = project.make(tmp_path, model_folder, reward="def score(response):\n    return 0.25\n")
    overrides = ["tracking.tensorboard=true", "tracking.wandb=tests", "data.eval=train.jsonl"]
    run = tidemill.train(config, overrides=[*overrides, 'fleet.setup=["export KEY=hunter2"]'])

    said = capsys.readouterr().out
    for warning in ("No group has any spread", "Most answers are cut off", "6 of 6 held-out tasks are also in"):
        assert said.count(f"Warning: {warning}") == 1
    assert "has failed" not in said
    assert scalars(run.folder, "reward/mean") == [(step, 0.25) for step in (1, 2, 3, 4)]
    assert scalars(run.folder, "eval/reward") == [(step, 0.25) for step in (0, 2, 4)]
    own = (run.folder / "wandb-id").read_text().strip()
    (log,) = (path.read_bytes() for path in run.folder.glob(f"wandb/offline-run-*/run-{own}.wandb"))
    assert log.count(b"rollout/groups_without_spread") >= 4 and b"tasks_per_step" in log and b"hunter2" not in log


def test_tensorboard_has_each_step_once_after_a_rollback(tmp_path):
    record = JsonLines(tmp_path / "metrics.jsonl")
    with tracking(TrackingConfig(tensorboard=True), tmp_path, {"config": {}}, [], pytest.fail) as (write,):
        for step, value in [(1, 1.0), (2, 2.0), (3, 3.0), (2, 20.0), (3, None)]:
            kept = record.read()[: step - 1]
            record.truncate(0)
            record.append([*kept, line := {"step": step, "reward/mean": value}])
            write(line)
    assert scalars(tmp_path, "reward/mean") == [(1, 1.0), (2, 20.0)]


def test_a_tracker_that_fails_is_reported_once_and_stops_nothing(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    warnings = []
    with tracking(TrackingConfig(tensorboard=True), tmp_path, {"config": {}}, [], warnings.append) as (write,):
        write({"step": 1})
        write({"step": 2})
    assert len(warnings) == 1 and "tracking.tensorboard has failed" in warnings[0]


def test_a_missing_library_is_named_before_the_run_starts(tmp_path, model_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(tidemill.TidemillError, match="pip install wandb"):
        read_inputs(project.make(tmp_path, model_folder), ["tracking.wandb=tests"])
