"""A synchronous run that loses a process, or its disk, must end as an unbroken one does."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import tidemill
from tests import project
from tests.project import assert_equal_runs
from tests.waiting import unavailable
from tidemill.run import components
from tidemill.run.actors.learner_group import LearnerGroup
from tidemill.run.folder import durable
from tidemill.run.loop import Loop
from tidemill.run.monitor import stalls
from tidemill.serving import engine_pool

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

ROOT = Path(__file__).parents[2]


def last_rank(loop):
    return loop._learners._actors[-1]


def engine(loop):
    return next(iter(loop._engines._serving)).actor


@pytest.fixture
def strike(monkeypatch):
    """Kills an actor's process before a method of the loop runs, with so many steps done."""

    def arm(method, step, victim, times=1):
        original, left = getattr(Loop, method), iter(range(times))

        async def striking(loop):
            if loop._progress.step == step and next(left, None) is not None:
                os.kill(await victim(loop).__ray_call__.remote(lambda _: os.getpid()), signal.SIGKILL)
            return await original(loop)

        monkeypatch.setattr(Loop, method, striking)

    return arm


@pytest.mark.parametrize(
    ("method", "step", "options"),
    [("_train_step", 3, []), ("_checkpoint", 4, ["train.ranks=2", "engine.replicas=1"])],
    ids=["the only one, as it samples", "one of two, at a checkpoint"],
)
def test_a_dead_rank_takes_the_run_back_to_its_checkpoint(
    unbroken, tmp_path, model_folder, strike, capsys, method, step, options
):
    strike(method, step, last_rank)
    assert_equal_runs(tidemill.train(project.make(tmp_path, model_folder), overrides=options), unbroken)
    assert capsys.readouterr().out.count("The trainer has died. It starts again after step 2.") == 1


@pytest.mark.parametrize("rank_dies", [False, True])
def test_the_next_step_runs_while_a_checkpoint_is_synced_but_no_record_or_roll_back(
    unbroken, tmp_path, model_folder, strike, monkeypatch, capsys, rank_dies
):
    next_step, recorded = threading.Event(), []

    def slow_sync(path, sync=durable._sync):
        if path.name == "weights.safetensors" and not recorded:
            assert next_step.wait(60)
            time.sleep(2)  # in which the step, or the roll-back, would be over
            recorded.append(project.lines(path.parents[2] / "metrics.jsonl")[-1]["step"])
        sync(path)

    strike("_train_step", 2, last_rank, times=rank_dies)

    async def stepping(loop, step=Loop._train_step):
        if loop._progress.step == 2:
            next_step.set()
        await step(loop)

    monkeypatch.setattr(durable, "_sync", slow_sync)
    monkeypatch.setattr(Loop, "_train_step", stepping)
    assert_equal_runs(tidemill.train(project.make(tmp_path, model_folder)), unbroken)
    assert recorded == [2] and capsys.readouterr().out.count("It starts again after step 2.") == rank_dies


def test_a_trainer_that_dies_at_the_same_step_every_time_ends_the_run(tmp_path, model_folder, strike, monkeypatch):
    monkeypatch.setattr("tidemill.core.restarts._IN_A_ROW", 2)
    strike("_train_step", 1, last_rank, times=100)
    with pytest.raises(tidemill.TidemillError, match=r"(?s)died again and again.*estimated to need"):
        tidemill.train(project.make(tmp_path, model_folder))


def test_tasks_wait_for_the_only_engine_to_be_replaced_and_the_run_says_so(
    unbroken, tmp_path, model_folder, strike, capsys, monkeypatch
):
    monkeypatch.setattr(stalls, "PATIENCE_S", 0.2)
    monkeypatch.setattr(stalls, "_MOST_PATIENCE_S", 0.2)
    strike("_train_step", 2, engine)
    overrides = ["engine.replicas=1", "scheduler.max_retry_times=0"]
    assert_equal_runs(tidemill.train(project.make(tmp_path, model_folder), overrides=overrides), unbroken)
    after = " ".join(capsys.readouterr().out.split()).partition("Engine-1 has died, and is being replaced.")[2]
    assert "The run waits for: engine-2 (" in after and "a task of 3/train" in after


def test_an_engine_that_cannot_take_new_weights_is_replaced(unbroken, tmp_path, model_folder, monkeypatch, capsys):
    faults = {1: lambda _: 1 / 0, 3: lambda _: asyncio.Event().wait()}

    def spoil(replica, fault):
        replica.model._device.call = fault

    async def spoiling(learners, step, *more, train=LearnerGroup.train):
        if step in faults:
            (handle,) = kept[0]._serving
            await handle.actor.__ray_call__.remote(spoil, faults[step])
            monkeypatch.setattr(engine_pool, "_TIMEOUT_S", 1)
        return await train(learners, step, *more)

    def dropping(self, handle, drop=engine_pool.EnginePool._drop):
        monkeypatch.setattr(engine_pool, "_TIMEOUT_S", 600)
        drop(self, handle)

    kept = []
    monkeypatch.setattr(components, "EnginePool", lambda *given: kept.append(engine_pool.EnginePool(*given)) or kept[0])
    monkeypatch.setattr(LearnerGroup, "train", spoiling)
    monkeypatch.setattr(engine_pool.EnginePool, "_drop", dropping)
    assert_equal_runs(tidemill.train(project.make(tmp_path, model_folder), overrides=["engine.replicas=1"]), unbroken)
    said = " ".join(capsys.readouterr().out.split())
    assert all(f"Engine-{number} can't take the weights" in said for number in (1, 2))


@pytest.fixture
def disk(tmp_path):
    (place := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", place], capture_output=True).returncode:
        unavailable("needs root, to mount a small disk")
    yield place
    subprocess.run(["umount", "--lazy", place], check=True)


def test_a_full_disk_stops_the_run_and_leaves_its_checkpoint_whole(unbroken, tmp_path, model_folder, disk, monkeypatch):
    def filling(original, step):
        async def fill(loop):
            if loop._progress.step == step:
                await loop._checkpoints.until_written()
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
            return await original(loop)

        return fill

    config = project.make(tmp_path, model_folder)
    for method, step in [("_train_step", 2), ("_checkpoint", 4)]:
        with monkeypatch.context() as patch:
            patch.setattr(Loop, method, filling(getattr(Loop, method), step))
            with pytest.raises(tidemill.TidemillError, match=r"No space left.*resumes the run"):
                tidemill.train(config, out=disk / "run")
        assert [each.name for each in disk.glob("run/checkpoints/*")] == ["step-000002"]
        (disk / "filler").unlink()
    assert_equal_runs(tidemill.train(config, out=disk / "run"), unbroken)


@pytest.mark.timeout(600)
def test_a_short_chaos():
    command = [sys.executable, "-m", "tests.stress.chaos", "--kills=6", "--json"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    figures = json.loads(finished.stdout)
    assert [figures[kind] for kind in ("runner", "engine", "unit", "controller", "rank", "driver")] == [1] * 6
