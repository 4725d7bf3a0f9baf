"""Runs with `train.difficulty_filter`, in which three rows of every four give equal rewards."""

import pytest

import tidemill
from tests import project
from tidemill.run.loop import Loop

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

REWARD = "def score(response, answer): return 1 if int(answer) % 4 else sum(map(ord, response)) % 97"
OPTIONS = ["train.difficulty_filter=true", "train.steps=10", "train.tasks_per_step=4", "train.checkpoint_every=4"]


@pytest.mark.parametrize(
    "mode",
    [
        ["train.max_staleness=1"],
        pytest.param([], marks=pytest.mark.exhaustive),
        pytest.param(["train.resample_rounds=1"], marks=pytest.mark.exhaustive),
    ],
    ids=["ahead", "synchronous", "resampled"],
)
def test_a_run_that_crashes_skips_the_tasks_that_an_unbroken_one_does(tmp_path, model_folder, monkeypatch, mode):
    async def crash(loop, step=Loop._train_step):
        if loop._progress.step == 6:  # two steps past a checkpoint, which come from the journal
            raise ZeroDivisionError
        await step(loop)

    config, options = project.make(tmp_path, model_folder, REWARD, rows=8), [*OPTIONS, "data.eval=", *mode]
    unbroken = tidemill.train(config, overrides=options, out=tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "_train_step", crash)
        tidemill.train(config, overrides=options)
    resumed = tidemill.train(config, overrides=options)

    ledger = project.lines(unbroken.folder / "ledger.jsonl")
    assert project.lines(resumed.folder / "ledger.jsonl") == ledger
    assert all(entry["has_spread"] == (entry["row"] % 4 == 0) for entry in ledger)
    assert sum(entry["has_spread"] for entry in ledger[-20:]) > 10
    for run in (unbroken, resumed):
        skipped = sum(line["rollout/skipped_tasks"] for line in run.metrics)
        assert len(ledger) + skipped == int(ledger[-1]["task"].removeprefix("train/")) + 1


def test_steps_that_take_what_is_ready_run_each_chosen_task_once_across_a_stop(tmp_path, model_folder):
    config = project.make(tmp_path, model_folder, REWARD, rows=8)
    options = [*OPTIONS, "data.eval=", "train.take_ready=true", "train.max_staleness=1"]
    tidemill.train(config, overrides=options, callback=lambda line: line["step"] == 6)
    run = tidemill.train(config, overrides=options)
    numbers = [int(entry["task"].removeprefix("train/")) for entry in project.lines(run.folder / "ledger.jsonl")]
    skipped = sum(line["rollout/skipped_tasks"] for line in run.metrics)
    assert len(numbers) == len(set(numbers)) == 40 and skipped == max(numbers) + 1 - 40 > 20
