"""Runs whose servers share the trainer's devices. A CPU has no memory to free, so these check who works when."""

import httpx2
import psutil
import pytest

import tidemill
from tests import project
from tests.project import assert_sampled_with_the_trainer_s_weights
from tests.servers import real
from tests.servers.runs import LORA, before_training, outcomes
from tests.waiting import is_gone, until_async
from tidemill.run.actors.learner_group import LearnerGroup

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture
def model(tmp_path):
    return real.save_model(tmp_path / "model")


@pytest.fixture
def calls(model, monkeypatch):
    """Each method that the trainer is called with, and whether each vLLM server was asleep then."""
    seen = []

    async def call(learners, activity, method, *more, call=LearnerGroup._call):
        answers = [httpx2.get(f"{real.url_of(each)}/is_sleeping", trust_env=False) for each in real.processes_of(model)]
        seen.append((method, [each.json()["is_sleeping"] for each in answers]))
        return await call(learners, activity, method, *more)

    monkeypatch.setattr(LearnerGroup, "_call", call)
    return seen


def assert_took_turns(calls):
    is_offloaded = False
    for method, asleep in calls:
        assert all(asleep), calls
        assert not is_offloaded or method in ("onload", "location"), calls  # the second is to a new trainer
        is_offloaded = method == "offload"


def train(tmp_path, model, kind, *options, replicas=1):
    overrides = real.overrides(kind, *real.AS_ON_A_GPU[kind], replicas=replicas)
    return tidemill.train(project.make(tmp_path, model), overrides=[*overrides, "engine.colocate=true", *options])


def test_the_trainer_and_its_server_take_turns_through_evaluations_checkpoints_and_the_server_s_death(
    tmp_path, model, calls, monkeypatch
):
    before_training(monkeypatch, lambda step: step == 4 and real.kill(real.processes_of(model)[0]))
    run = train(tmp_path, model, "vllm", "train.steps=5")
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert [line["step"] for line in run.metrics if "eval/reward" in line] == [0, 2, 4, 5]
    assert outcomes(run) == ["trained"] * 10
    assert_took_turns(calls)
    assert [len(asleep) for method, asleep in calls if method == "export"] == [0, 1, 1, 1, 0, 1]
    assert [len(asleep) for method, asleep in calls if method == "save_checkpoint"] == [1, 1, 1]
    assert sorted(each.name for each in run.folder.glob("servers/*")) == ["engine-1.log", "engine-2.log"]


@pytest.mark.slow
def test_two_ranks_and_two_servers_train_an_adapter_and_start_again_after_a_rank_s_death(
    tmp_path, model, calls, monkeypatch
):
    async def read_rows(learners, *more, read=LearnerGroup.read_rows):
        if [method for method, _ in calls].count("train") == 3 and not killed:
            killed.append(await learners._actors[1].call.remote("location"))
            real.kill(psutil.Process(int(killed[0].split()[1])))
        return await read(learners, *more)

    async def until_loaded(learners, load=LearnerGroup.until_loaded):
        old_servers = real.processes_of(model)
        await until_async(lambda: all(is_gone(each.pid) for each in old_servers))
        return await load(learners)

    killed = []
    monkeypatch.setattr(LearnerGroup, "read_rows", read_rows)
    monkeypatch.setattr(LearnerGroup, "until_loaded", until_loaded)
    run = train(tmp_path, model, "vllm", "train.ranks=2", *LORA, replicas=2)
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert outcomes(run) == ["trained"] * 8
    assert_took_turns(calls)
    assert [len(asleep) for method, asleep in calls if method == "train"] == [2] * 5
    assert len(list(run.folder.glob("servers/*.log"))) == 4


@pytest.mark.slow
def test_a_server_in_tensor_parallel_shares_the_devices_of_two_ranks(tmp_path, model, calls):
    run = train(tmp_path, model, "vllm", "train.ranks=2", "engine.gpus=2")
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert_took_turns(calls)
    assert "'tensor_parallel_size': 2" in (run.folder / "servers/engine-1.log").read_text()


@pytest.mark.slow
def test_a_resumed_run_gives_sglang_the_checkpoint_s_weights(tmp_path, model):
    train(tmp_path, model, "sglang", "train.steps=2")
    run = train(tmp_path, model, "sglang")
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert outcomes(run) == ["trained"] * 8
    log = (run.folder / "servers/engine-1.log").read_text()
    assert log.count('/release_memory_occupation HTTP/1.1" 200') == 3  # for two updates and the last checkpoint
