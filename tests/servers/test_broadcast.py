"""Runs that broadcast their weights. SGLang takes them over gloo, and vLLM only over NCCL."""

import psutil
import pytest

import tidemill
from tests import project
from tests.project import assert_sampled_with_the_trainer_s_weights
from tests.servers import real
from tests.servers.runs import outcomes
from tidemill.run.actors.learner_group import LearnerGroup

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture
def model(tmp_path):
    return real.save_model(tmp_path / "model", tie_word_embeddings=True)


@pytest.fixture
def calls(monkeypatch):
    """The methods that the trainer has been called with."""
    seen = []

    async def call(learners, activity, method, *more, call=LearnerGroup._call):
        seen.append(method)
        return await call(learners, activity, method, *more)

    monkeypatch.setattr(LearnerGroup, "_call", call)
    monkeypatch.setattr("tidemill.serving.weight_broadcast._BUCKET_BYTES", 50_000)
    return seen


def train(tmp_path, model, kind, *options):
    overrides = [*real.overrides(kind), "engine.weight_sync=broadcast", *options]
    run = tidemill.train(project.make(tmp_path, model), overrides=overrides)
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert outcomes(run) == ["trained"] * 8
    return run


async def process_of(actor):
    return psutil.Process(int((await actor.call.remote("location")).split()[1]))


@pytest.mark.slow
def test_two_ranks_broadcast_on_loopback_though_the_server_and_then_a_rank_die_between_buckets(
    tmp_path, model, calls, monkeypatch
):
    async def send_bucket(learners, servers, send=LearnerGroup.send_bucket):
        if calls[-2:] == ["begin_broadcast", "send_bucket"]:
            sender = await process_of(learners._actors[0])
            addresses.update(each.laddr.ip for each in sender.net_connections() if each.status == "LISTEN")
            if calls.count("begin_broadcast") == 2:
                real.kill(real.processes_of(model)[0])
            elif calls.count("begin_broadcast") == 5:
                real.kill(sender)
        return await send(learners, servers)

    addresses = set()
    monkeypatch.setattr(LearnerGroup, "send_bucket", send_bucket)
    run = train(tmp_path, model, "sglang", "train.ranks=2")
    assert "export" not in calls and calls.count("prepare") == 2
    assert len(list(run.folder.glob("servers/*.log"))) == 3
    assert {each.removeprefix("::ffff:") for each in addresses} == {"127.0.0.1"}


@pytest.mark.slow
def test_a_server_that_refuses_a_bucket_is_replaced_by_one_that_gets_files(tmp_path, model, calls, monkeypatch, capsys):
    async def send_bucket(learners, servers, send=LearnerGroup.send_bucket):
        return [each._replace(dtype="unknown") for each in await send(learners, servers)]

    monkeypatch.setattr(LearnerGroup, "send_bucket", send_bucket)
    run = train(tmp_path, model, "sglang")
    assert (calls.count("begin_broadcast"), calls.count("export")) == (1, 5)
    assert len(list(run.folder.glob("servers/*.log"))) == 2
    assert "".join(capsys.readouterr()).count("go as files") == 1


def test_with_no_nccl_vllm_gets_files_and_the_run_says_so(tmp_path, model, calls, capsys):
    run = train(tmp_path, model, "vllm")
    assert (calls.count("begin_broadcast"), calls.count("export")) == (1, 5)
    assert [each.name for each in run.folder.glob("servers/*")] == ["engine-1.log"]
    assert "".join(capsys.readouterr()).count("only over NCCL") == 1
