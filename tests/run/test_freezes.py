"""A run whose processes freeze, or that is suspended, must end as an unbroken one does."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

import tidemill
from tests import project
from tests.project import assert_equal_runs
from tests.store.processes import controllers_of, units_of
from tests.waiting import is_gone, until
from tidemill import store
from tidemill.cluster.runtime import watchdog
from tidemill.core.process import clock
from tidemill.run.actors import run_store
from tidemill.run.loop import Loop
from tidemill.run.result import Result

pytestmark = pytest.mark.slow

# Each file in the folder `orders` is a request to the first call that finds it.
OBEDIENT_REWARD = """
import os, pathlib, signal, time

def takes(order):
    try:
        (pathlib.Path({folder!r}) / order).unlink()
    except FileNotFoundError:
        return False
    return True

def score(response, answer):
    if takes("freeze the grader"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if takes("freeze the runner"):
        os.kill(os.getppid(), signal.SIGSTOP)
    if takes("wait"):
        while not takes("go on"):
            time.sleep(0.02)
    return {{"letters": sum(character.isalpha() for character in response) / 6}}
"""


@pytest.fixture
def orders(tmp_path):
    (tmp_path / "orders").mkdir()
    return tmp_path / "orders"


@pytest.fixture
def config(tmp_path, model_folder, orders):
    return project.make(tmp_path / "project", model_folder, OBEDIENT_REWARD.format(folder=str(orders)))


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(clock, "FROZEN_S", 0.3)
    monkeypatch.setattr(clock, "WAKING_S", 0.3)
    monkeypatch.setattr(watchdog, "_LOOK_S", 0.1)


@pytest.fixture
def before_steps(monkeypatch):
    """Takes a list of actions for each count of steps done. Whenever a step begins, the next of its list is taken."""

    def arm(actions):
        async def stepping(loop, step=Loop._train_step):
            if its := actions.get(loop._progress.step):
                await its.pop(0)(loop)
            await step(loop)

        monkeypatch.setattr(Loop, "_train_step", stepping)

    return arm


def assert_equal_but_for_interruptions(run, unbroken):
    """The ledger has each task's attempts and timeouts."""
    import torch

    ledger, whole = (project.lines(each.folder / "ledger.jsonl") for each in (run, unbroken))
    assert [{key: line[key] for key in line.keys() - {"interruptions"}} for line in ledger] == whole
    torch.testing.assert_close(project.weights(run.model), project.weights(unbroken.model), atol=1e-4, rtol=0)


async def freeze_actor(actor):
    os.kill(await actor.__ray_call__.remote(lambda _: os.getpid()), signal.SIGSTOP)


def test_every_kind_of_process_is_replaced_when_it_freezes_and_no_task_is_charged(
    ray_cluster, unbroken, config, orders, quickly, before_steps, monkeypatch, capsys
):
    servers, frozen = [], []
    monkeypatch.setattr(run_store, "serve", lambda **options: servers.append(store.serve(**options)) or servers[-1])

    def of_the_store(processes):
        async def freeze(loop):
            await loop._store.use(lambda client: client.stats_async())
            frozen.append(processes(servers[-1])[0])
            frozen[-1].suspend()

        return freeze

    async def grader_and_runner(_):
        (orders / "freeze the runner").touch()
        (orders / "freeze the grader").touch()

    async def engine(loop):
        await freeze_actor(next(iter(loop._engines._serving)).actor)

    async def rank(loop):
        await freeze_actor(loop._learners._actors[-1])

    before_steps(
        {0: [of_the_store(units_of), of_the_store(controllers_of)], 1: [grader_and_runner], 2: [rank], 3: [engine]}
    )
    options = ["train.ranks=2", "engine.replicas=1", "scheduler.max_retry_times=0", "reward.processes=1"]
    run = tidemill.train(config, overrides=options)

    said = " ".join(capsys.readouterr().out.split())
    names = "ray::Unit", "ray::Controller", "A reward process", "ray::Runner", "ray::Learner", "ray::Replica"
    assert [said.count(f"Warning: {name} (pid") for name in names] == [1] * len(names), said
    assert all(is_gone(each.pid) for each in frozen)
    assert_equal_but_for_interruptions(run, unbroken)


@pytest.mark.exhaustive
def test_a_frozen_teacher_is_restarted(ray_cluster, config, model_folder, quickly, before_steps, capsys):
    before_steps({1: [lambda loop: freeze_actor(loop._collector._auxiliary._actors["teacher"])]})
    options = ['train.algorithm="distill"', f'teacher.name="{model_folder}"', "scheduler.max_retry_times=0"]
    run = tidemill.train(config, overrides=options)
    assert "ray::EmbeddedTeacher (pid" in " ".join(capsys.readouterr().out.split())
    assert run.metrics[-1]["step"] == 4
    assert {line["outcome"] for line in project.lines(run.folder / "ledger.jsonl")} == {"trained", "evaluated"}


def signal_all(processes, number, apart_s=0):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
        time.sleep(apart_s)


@pytest.mark.parametrize(
    ("who", "seconds"),
    [
        ("all, driver first", 8),
        pytest.param("all, driver first", 75, marks=pytest.mark.exhaustive),
        pytest.param("all, driver last", 75, marks=pytest.mark.exhaustive),
        pytest.param("driver", 330, marks=pytest.mark.exhaustive),
    ],
)
def test_a_suspended_run_goes_on_with_nothing_lost(unbroken, config, orders, tmp_path, who, seconds):
    """It is suspended in a reward's call, for longer than that may take and than the store's heartbeats allow."""
    limits = ["reward.timeout_s=6", "scheduler.max_retry_times=0", f"scheduler.max_timeout={min(seconds, 60) * 4}"]
    command = [
        *project.TIDEMILL,
        "train",
        config,
        "--out",
        out := tmp_path / "run",
        *(f"--set={each}" for each in limits),
    ]
    (orders / "wait").touch()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as driver:
        until(lambda: not (orders / "wait").exists())
        processes = [top := psutil.Process(driver.pid), *([] if who == "driver" else top.children(recursive=True))]
        processes = processes[:: -1 if who == "all, driver last" else 1]
        try:
            signal_all(processes[::-1], signal.SIGSTOP, 0.02)
            (orders / "go on").touch()
            time.sleep(seconds)  # the suspension
        finally:
            signal_all(processes, signal.SIGCONT, 0.05)
        said = driver.communicate()[0]
    assert driver.returncode == 0, said
    assert not any(word in said for word in ("died", "frozen", "replaced", "Nothing has moved")), said
    assert_equal_runs(Result(out, out / "model", project.lines(out / "metrics.jsonl")), unbroken)
