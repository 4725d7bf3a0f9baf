"""When a job is requeued, with a stand-in for the run. Whole runs are in the tests of the two example scripts."""

import asyncio
import contextlib
import math
import os
import shlex
import signal
import sys
from dataclasses import replace
from signal import SIGINT, SIGTERM, SIGUSR1
from types import SimpleNamespace

import pytest

from tests.cluster.slurm import ask, field, preempt, queue, real_slurm
from tests.waiting import until, until_async
from tidemill.cluster.runtime import own_job
from tidemill.core.errors import RunError
from tidemill.run.interrupts import Stopped, run_stoppable
from tidemill.run.requeue import requeuing

# Its save never ends. The margin is such that a job of ten minutes or less has no time left.
RUN = """
import asyncio, pathlib, types
from tidemill.run import interrupts, requeue

async def work(stop, _):
    try:
        print("training")
        await stop.wait()
        await asyncio.Event().wait()
    finally:
        print("flushed")

requeue._MARGIN_S, requeue._POLL_S = 600, 0.2
folder = types.SimpleNamespace(path=pathlib.Path(), has_manifest=True, checkpoint_step=lambda: 0)
with requeue.requeuing(True, folder, types.SimpleNamespace(say=print, warn=print)) as on_signal:
    interrupts.run_stoppable(work, lambda: print("saving"), on_signal)
"""


class Job:
    """One in this process, with stand-ins for Slurm."""

    def __init__(self, path, monkeypatch):
        self.state = own_job.OwnJob(True, is_batch=True, may_requeue=True, is_preempted=False, ends_at=math.inf)
        self.step, self.requeued, self.said = 0, [], []
        self.folder = SimpleNamespace(path=path, has_manifest=True, checkpoint_step=lambda: self.step)
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setattr(own_job, "look_up", lambda *_: self.state)
        monkeypatch.setattr(own_job, "requeue", self.requeued.append)
        monkeypatch.setattr(own_job, "listening_in_step", lambda _: contextlib.nullcontext())

    def run(self, *signals, error=Stopped, saves=True, is_wanted=True, **state):
        """Returns whether it was requeued."""
        self.state, heard, before = replace(self.state, **state), [], len(self.requeued)

        async def work(*_):
            for count, number in enumerate(signals, 1):
                signal.raise_signal(number)
                await until_async(lambda count=count: len(heard) == count)
                await asyncio.sleep(0)
            self.step += saves
            if error:
                raise error

        display = SimpleNamespace(say=self.said.append, warn=self.said.append)
        with contextlib.suppress(KeyboardInterrupt, RunError), requeuing(is_wanted, self.folder, display) as on_signal:
            run_stoppable(work, lambda: None, lambda number: (on_signal(number), heard.append(number)))
        return len(self.requeued) > before


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("signals", "options", "is_requeued"),
    [
        ([SIGUSR1], {}, True),
        ([SIGTERM], {"is_preempted": True}, True),
        ([], {"is_preempted": True, "error": RunError("A node has left")}, True),
        ([SIGTERM], {}, False),
        ([SIGINT], {}, False),
        ([SIGUSR1, SIGINT], {}, False),
        ([SIGUSR1], {"error": None}, False),
        ([SIGUSR1], {"error": RunError("The disk is full")}, False),
        ([SIGUSR1], {"is_wanted": False}, False),
        ([SIGUSR1], {"is_batch": False}, False),
        ([SIGTERM], {"is_preempted": True, "is_running": False}, False),
    ],
)
def test_only_a_job_that_slurm_is_ending_is_requeued(job, signals, options, is_requeued):
    assert job.run(*signals, **options) == is_requeued


def test_a_job_that_keeps_running_out_of_time_without_a_checkpoint_is_given_up(job):
    assert all(job.run(SIGUSR1, saves=saves) for saves in (False, False, True, False, False))
    assert job.run(SIGTERM, saves=False, is_preempted=True)
    assert not job.run(SIGUSR1, saves=False, is_preempted=False)
    assert "3 times in a row with no new checkpoint" in job.said[-1]


def test_outside_slurm_the_option_is_named_in_a_warning(job, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID")
    assert not job.run(SIGTERM) and "not in a Slurm job" in job.said[0]


@pytest.mark.isolated
@pytest.mark.usefixtures("no_ray")
def test_slurm_requeues_a_job_whose_save_outlasts_the_warning_and_no_other(tmp_path, monkeypatch):
    def submit(*options, prefix="exec"):
        script = f"--wrap={prefix} {shlex.join([sys.executable, '-u', '-c', RUN])}"
        where = [f"--chdir={tmp_path}", "--output=%j.log", "--nodelist=n1"]
        return ask("sbatch", "--parsable", "--time=60", *where, *options, script).strip()

    def printed(job, words):
        return until(lambda: (log := tmp_path / f"{job}.log").exists() and words in (text := log.read_text()) and text)

    with real_slurm(monkeypatch):
        in_array, forbidden, cancelled = submit("--array=1"), submit("--no-requeue"), submit()
        preempted = submit("--nodelist=n2", "--gpus-per-node=1")
        under_srun = submit("--nodelist=n2", prefix="srun")
        for job in (in_array, forbidden, cancelled, preempted, under_srun):
            printed(job, "training")
            until(lambda job=job: "listener" in ask("squeue", "--steps", f"--jobs={job}", "--format=%j"))

        for job in (in_array, forbidden, cancelled):
            ask("scancel", "--batch", "--signal=USR1", job)
            assert "too soon" not in printed(job, "saving")
        ask("scancel", cancelled)
        for job in (in_array, forbidden):
            ask("scontrol", "update", f"JobId={job}", "TimeLimit=10")
        preempt(preempted)

        for job in (in_array, preempted, under_srun):
            until(lambda job=job: field(job, "State") == "PENDING")
            assert "too soon" in printed(job, "flushed") and field(job, "RestartCnt") == "1"
        printed(in_array, f"Requeuing job {in_array}_1,")
        assert "Add #SBATCH --requeue" in printed(forbidden, "presently disabled")
        until(lambda: not {forbidden, cancelled} & set(queue()))
        assert field(cancelled, "State") == "CANCELLED"
        ask("scancel", f"--user={os.getuid()}")
        until(lambda: not queue())
