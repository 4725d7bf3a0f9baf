"""Runs that take what is ready, and runs that lose a process: no finished episode is wasted, or sampled twice."""

import asyncio
import json
import os
import shutil
import signal
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch

import tidemill
from tests import project
from tests.project import lines
from tests.store.processes import units_of
from tidemill import store
from tidemill.data.order import row_at
from tidemill.run.actors import run_store
from tidemill.run.loop import Loop

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

# Its rewards are not seeded, so a group that is sampled again gives other weights.
WORKFLOW = """
import asyncio, random
from pathlib import Path
from tidemill import Workflow

HERE = Path(__file__).parent

class TwoTurns(Workflow):
    is_async = can_repeat = True

    async def run_async(self):
        row = self.task.raw_task["answer"]
        slow = self.task.workflow_args.get(row)
        firsts = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        await self.until(5 if slow == "tool" else 0)
        turns = []
        for run, first in enumerate(firsts):
            more = [{"role": "assistant", "content": first.response_text}, {"role": "user", "content": "Go on."}]
            (second,) = await self.model.chat_async(self.task.messages + more)
            first.eid.run = second.eid.run = run
            second.eid.step, second.reward = 1, 1.0 if slow == "equal" else random.SystemRandom().random()
            turns += [first, second]
        await self.until(5 if slow == "grader" else 0)
        for turn in turns:
            turn.info["step_info"] = {"versions": turn.versions.tolist()}
        with (HERE / "finished").open("a") as log:
            print(row, file=log)
        return turns

    async def until(self, version):
        while self.model.model_version < version:
            await asyncio.sleep(0.02)
"""
BOUND = 2


def make(folder, model, *overrides):
    config = project.make(folder, model, rows=40)
    (folder / "flow.py").write_text(WORKFLOW)
    common = ["workflow.name=flow.py:TwoTurns", "train.checkpoint_every=0", "rollout.max_new_tokens=3"]
    return lambda *more, **options: tidemill.train(config, overrides=[*common, *overrides, *more], **options)


def row(number):
    return str(row_at(number, 40, 0)[1])


def finished(folder):
    return Counter((folder / "finished").read_text().split())


def copy_before_the_last_checkpoint(monkeypatch, copy):
    """As `kill -9` would leave the run's folder."""

    async def copying(loop, checkpoint=Loop._checkpoint):
        await asyncio.wrap_future(loop._journal._thread.submit(int))
        if not copy.exists():
            shutil.copytree(loop._folder.path, copy)
        await checkpoint(loop)

    monkeypatch.setattr(Loop, "_checkpoint", copying)


def test_slow_tasks_are_trained_as_often_as_quick_ones_and_a_replay_gives_the_same_weights(
    tmp_path, model_folder, monkeypatch, capsys
):
    slow = f"workflow.args={{{row(0)}='tool', {row(1)}='grader', {row(2)}='equal'}}"
    options = ["train.take_ready=true", f"train.max_staleness={BOUND}", "train.steps=9", "train.resample_rounds=1"]
    train = make(tmp_path, model_folder, slow, *options, "train.eval_every=4", "train.schedule=linear")
    copy_before_the_last_checkpoint(monkeypatch, tmp_path / "killed")
    run = train()

    ledger = {entry["task"]: entry for entry in lines(run.folder / "ledger.jsonl") if "train" in entry["task"]}
    assert {task: entry["outcome"] for task, entry in ledger.items()} == {
        f"train/{number}": "dropped" if number == 2 else "trained" for number in range(19)
    }
    tool, grader, steps = ledger["train/0"], ledger["train/1"], run.metrics[1:]
    assert min(tool["step"], grader["step"]) > 5  # which no step has waited for
    assert tool["stale_tokens"] and grader["resampled"] == 1 and "stale_tokens" not in grader
    assert steps[tool["step"] - 1]["rollout/partly_stale_groups"] and steps[tool["step"] - 1]["rollout/stale_tokens"]
    assert steps[grader["step"] - 1]["rollout/resampled_groups"]
    ages = {line["step"]: [] for line in steps}
    for turn in pq.read_table(run.folder / "rollouts").to_pylist():
        if turn["split"] == "train" and turn["advantage"]:
            ages[turn["step"]] += [turn["step"] - 1 - version for version in json.loads(turn["info"])["versions"]]
    for line in steps:
        within = [age for age in ages[line["step"]] if age <= BOUND]
        assert (line["train/tokens"], line["train/max_staleness"]) == (len(within), max(within))
    assert not (run.folder / "journal.bin").exists()

    # With other options, under which these steps could not have been.
    shutil.copytree(tmp_path / "killed", tmp_path / "mended")
    episodes, other = finished(tmp_path), ["train.take_ready=false", "train.max_staleness=0", "train.steps=12"]
    replayed = train(*other, "train.eval_every=4", out=tmp_path / "killed", callback=lambda line: line["step"] == 9)
    assert (
        finished(tmp_path) == episodes and "From the journal, with no new sampling: 9 steps" in capsys.readouterr().out
    )
    project.assert_equal_runs(replayed, run, atol=1e-6)
    assert sum(line["rollout/restored"] for line in replayed.metrics[1:]) == 19

    (tmp_path / "flow.py").write_text(WORKFLOW.replace('1.0 if slow == "equal" else ', "5 + ").replace("5 if", "0 if"))
    mended = train("train.steps=9", out=tmp_path / "mended", callback=lambda line: True)
    assert mended.metrics[1]["reward/mean"] > 5


@pytest.mark.parametrize("mode", [[], ["train.take_ready=true"]], ids=["planned", "ready"])
def test_no_finished_group_is_sampled_again_after_a_dead_store_a_dead_rank_or_a_stop(
    tmp_path, model_folder, monkeypatch, mode
):
    async def kill_unit(loop):
        (victim := units_of(servers[-1])[0]).kill()
        victim.wait()

    async def kill_rank(loop):
        os.kill(await loop._learners._actors[0].__ray_call__.remote(lambda _: os.getpid()), signal.SIGKILL)

    async def stop(loop):
        loop._stop.set()

    async def striking(loop, batch, rollouts, update=Loop._update):
        if fault := faults.pop(batch.step, None):
            while not all(loop._journal.latest(f"train/{number}") for number in range(2 * (batch.step + 1))):
                await asyncio.sleep(0.01)  # for the groups of the next step
            await fault(loop)
        return await update(loop, batch, rollouts)

    servers, faults, seen = [], {1: kill_unit, 3: kill_rank, 4: stop}, []
    monkeypatch.setattr(run_store, "serve", lambda **options: servers.append(store.serve(**options)) or servers[-1])
    monkeypatch.setattr(Loop, "_update", striking)
    train = make(tmp_path, model_folder, *mode, "train.max_staleness=1", "train.steps=5", "data.eval=")
    with pytest.raises(KeyboardInterrupt):
        train(callback=seen.append)
    run = train()

    ledger = lines(run.folder / "ledger.jsonl")
    assert sorted(entry["task"] for entry in ledger) == [f"train/{number}" for number in range(10)]
    assert finished(tmp_path) == {str(entry["row"]): 1 + entry.get("resampled", 0) for entry in ledger}
    assert [line["step"] for line in seen][:5] == [1, 2, 1, 2, 3]
    torch.testing.assert_close(*([line["train/grad_norm"] for line in its] for its in (seen[:2], seen[2:4])))


def test_a_step_whose_tasks_had_all_failed_does_not_end_its_replay(tmp_path, model_folder, monkeypatch):
    async def crash(loop, step=Loop._train_step):
        if loop._progress.step == 3:
            raise ZeroDivisionError
        await step(loop)

    config = project.make(
        tmp_path, model_folder, f"def score(response, answer): return 1 / (answer != '{row(2)}')", rows=40
    )
    options = ["train.tasks_per_step=1", "data.eval=", "scheduler.max_retry_times=0"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "_train_step", crash)
        tidemill.train(config, overrides=options)
    run = tidemill.train(config, overrides=options)
    assert [(line["rollout/failed_tasks"], line["rollout/restored"]) for line in run.metrics[2:]] == [(1, 1), (0, 0)]


EPISODES = """
import asyncio, itertools, random
from pathlib import Path
from tidemill import Workflow
from tidemill.workflows import finished

finished.WORTH_KEEPING_S = 0
HERE, STARTS = Path(__file__).parent, {kind: itertools.count() for kind in ("environment", "workflow")}

async def play(kind):
    if next(STARTS[kind]) == 2 and (HERE / "hold").exists():
        await asyncio.Event().wait()
    with (HERE / "finished").open("a") as log:
        print(kind, reward := random.SystemRandom().random(), file=log)
    return reward

class Environment:
    def reset(self, row):
        return "Go."

    async def step(self, action):
        return "", await play("environment"), True

class Plain(Workflow):
    is_async = True

    async def run_async(self):
        (answer,) = await self.model.chat_async(self.task.messages)
        answer.reward = await play("workflow")
        return [answer]

def ten(response):
    return 10
"""


def test_a_group_that_is_stopped_plays_only_its_unfinished_episodes(tmp_path, model_folder, monkeypatch):
    async def stopping(loop, step=Loop._train_step):
        async def stop():
            while sum(len(loop._journal.episodes(f"train/{number}")) for number in (0, 1)) < 6:
                await asyncio.sleep(0.01)
            loop._stop.set()

        await asyncio.gather(step(loop), stop())

    project.make(tmp_path, model_folder)
    (tmp_path / "hold").touch()
    (code := tmp_path / "episodes.py").write_text(EPISODES)
    data = {"train": str(tmp_path / "train.jsonl")}
    environment = {"workflow": {"environment": f"{code}:Environment"}, "reward": {"name": f"{code}:ten"}}
    config = {
        "model": {"name": str(model_folder), "device": "cpu", "threads": 1},
        "mixture": {"a": {"data": data} | environment, "b": {"data": data, "workflow": {"name": f"{code}:Plain"}}},
        "rollout": {"group_size": 4, "max_new_tokens": 3},
        "train": {"steps": 1, "tasks_per_step": 2},
    }
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_train_step", stopping)
        tidemill.train(config, out=tmp_path / "run")
    (tmp_path / "hold").unlink()
    run = tidemill.train(config, out=tmp_path / "run")

    played = [line.split() for line in (tmp_path / "finished").read_text().splitlines()]
    expected = sorted(float(reward) + 10 * (kind == "environment") for kind, reward in played)
    assert sorted(pq.read_table(run.folder / "rollouts")["reward"].to_pylist()) == pytest.approx(expected)
    assert len(expected) == 8 and run.metrics[-1]["train/logprob_gap"] < 1e-4
