"""A synchronous run that loses a process, or its disk, must end as an unbroken one does."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tidemill
from tests import project
from tests.project import assert_equal_runs
from tests.waiting import unavailable
from tidemill.run import components
from tidemill.run.actors.learner_group import LearnerGroup
from tidemill.run.checkpoints import Checkpointer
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
                await loop._checkpoints.until_written()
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


def test_steps_go_on_while_a_checkpoint_is_written_and_one_that_is_unfinished_or_damaged_is_not_resumed(
    unbroken, tmp_path, model_folder, monkeypatch, capsys
):
    def hold_the_writer(_):
        from tidemill.trainer import checkpoint

        def write(folder, stem, *more, write=checkpoint.write_shard):
            return write(folder, stem, *more) if stem == "weights" else threading.Event().wait()

        checkpoint.write_shard = write

    async def saving(loop, save=Loop._checkpoint, **options):
        if loop._progress.step == 3 and not seen:
            await loop._checkpoints.until_written()
            await last_rank(loop).__ray_call__.remote(hold_the_writer)
        await save(loop, **options)

    async def training(learners, step, *more, train=LearnerGroup.train):
        if step == 4 and not seen:  # which has been sampled by the rank that is writing
            seen.append(sorted(each.name.partition("-")[0] for each in checkpoints.iterdir()))
            size = (file := checkpoints / "step-000002/optimizer.safetensors").stat().st_size
            file.write_bytes(file.read_bytes()[: size // 2].ljust(size, b"\0"))
            os.kill(await learners._actors[0].__ray_call__.remote(lambda _: os.getpid()), signal.SIGKILL)
        return await train(learners, step, *more)

    seen, checkpoints = [], tmp_path / "run/checkpoints"
    monkeypatch.setattr(Loop, "_checkpoint", saving)
    monkeypatch.setattr(LearnerGroup, "train", training)
    by_time = ["train.checkpoint_every=0", "train.checkpoint_every_s=1e-9"]
    monkeypatch.setattr(Checkpointer, "before_record", Checkpointer.until_written)  # so that every step has one
    run = tidemill.train(project.make(tmp_path, model_folder), out=checkpoints.parent, overrides=by_time)
    assert_equal_runs(run, unbroken)
    assert seen == [[".partial", "step", "step"]]
    assert sorted(each.name for each in checkpoints.iterdir()) == ["step-000003", "step-000004"]
    said = " ".join(capsys.readouterr().out.split())
    assert "optimizer.safetensors is damaged" in said and said.count("It starts again after step 1.") == 1


def test_a_trainer_that_dies_at_the_same_step_every_time_ends_the_run(tmp_path, model_folder, strike, monkeypatch):
    monkeypatch.setattr("tidemill.core.process.restarts._IN_A_ROW", 2)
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
    faults = ["kill runner", "kill unit", "freeze controller", "kill engine", "kill rank", "damage journal"]
    faults += ["kill driver"]
    command = [sys.executable, "-m", "tests.stress.chaos", "--only", *faults, "--set=train.take_ready=true", "--json"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    figures = json.loads(finished.stdout)
    assert [figures[fault] for fault in faults] == [1] * len(faults)
