import asyncio
import os

import pyarrow.parquet as pq
import pytest

import tidemill
from tests import project
from tidemill.run import loop
from tidemill.run.monitor.display import Display


@pytest.mark.slow
def test_nothing_slow_runs_on_the_scheduler_s_event_loop(ray_cluster, tmp_path, model_folder, monkeypatch):
    def watch(owner, name):
        def watched(*arguments, **options):
            calls.add((name, asyncio._get_running_loop()))
            return original(*arguments, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    calls = set()
    slow = [
        (os, "fsync"),
        (pq, "write_table"),
        (loop, "compute_advantages"),
        (loop, "batch_metrics"),
        (Display, "step"),
    ]
    for each in slow:
        watch(*each)
    tidemill.train(project.make(tmp_path, model_folder), overrides=["train.steps=1"])
    assert calls == {(name, None) for _, name in slow}


def test_a_step_that_has_nothing_to_train_on_is_recorded_and_the_run_goes_on(ray_cluster, tmp_path, model_folder):
    config = project.make(tmp_path, model_folder, "def score(response): return 1")
    run = tidemill.train(config, overrides=["train.resample_rounds=1", "train.steps=2", "data.eval="])
    assert [(line["train/updates"], line["rollout/replacements"]) for line in run.metrics] == [(0, 2), (0, 2)]
    assert [entry["outcome"] for entry in project.lines(run.folder / "ledger.jsonl")] == ["dropped"] * 8
