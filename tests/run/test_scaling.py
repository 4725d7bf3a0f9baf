"""The same config on more processes: engines apart, servers, and several ranks. Each must train as one process does."""

import json
import sys

import psutil
import pytest

import tidemill
from tests import project
from tests.project import assert_equal_runs, assert_sampled_with_the_trainer_s_weights
from tests.serving import fake_server
from tests.waiting import until
from tidemill.run.actors.learner_group import LearnerGroup

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

LORA = ["model.lora.rank=2", "train.learning_rate=1e-2"]


def test_two_ranks_and_two_engines_train_as_one_process_and_one_resumes_their_checkpoint(
    unbroken, tmp_path, model_folder
):
    config = project.make(tmp_path, model_folder)
    tidemill.train(config, overrides=["train.ranks=2", "engine.replicas=2", "train.steps=2"])
    assert len(list(tmp_path.glob("runs/config/checkpoints/step-000002/weights-*-of-00002.safetensors"))) == 2
    assert_equal_runs(run := tidemill.train(config), unbroken)
    assert_sampled_with_the_trainer_s_weights(run.metrics)


def servers():
    return [each for each in psutil.Process().children(recursive=True) if fake_server.__file__ in command_of(each)]


def command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.parametrize(("kind", "options"), [("vllm", LORA), ("sglang", [])])
def test_a_run_starts_its_server_and_leaves_neither_it_nor_its_weights(tmp_path, model_folder, kind, options):
    command = json.dumps([sys.executable, fake_server.__file__, kind])
    overrides = [f"engine.kind={kind}", "engine.replicas=1", f"engine.command={command}", *options]
    run = tidemill.train(project.make(tmp_path, model_folder), overrides=overrides)
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert [each.name for each in run.folder.glob("servers/*")] == ["engine-1.log"]
    until(lambda: not servers(), timeout_s=30)


def test_a_server_that_does_not_start_is_quoted(tmp_path, model_folder):
    command = json.dumps([sys.executable, "-c", "raise SystemExit('CUDA is not available')"])
    overrides = ["engine.kind=vllm", "engine.replicas=1", f"engine.command={command}"]
    with pytest.raises(tidemill.TidemillError, match="CUDA is not available"):
        tidemill.train(project.make(tmp_path, model_folder), overrides=overrides)


@pytest.mark.parametrize(("kind", "options"), [("vllm", []), ("sglang", LORA)])
def test_a_server_at_a_url_follows_the_trainer_and_stops_the_run_once_it_only_says_so(
    tmp_path, model_folder, monkeypatch, kind, options
):
    async def training(learners, step, *more, train=LearnerGroup.train):
        fake.ignores_weights = step == 4
        return await train(learners, step, *more)

    monkeypatch.setattr(LearnerGroup, "train", training)
    monkeypatch.setenv("TIDEMILL_SERVER_KEY", "sesame")
    fake = fake_server.KINDS[kind](model_folder, "sesame", "sesame")
    with fake_server.serving(fake) as url, pytest.raises(tidemill.TidemillError, match="weights of step 4"):
        overrides = [f"engine.kind={kind}", f'engine.urls=["{url}"]', "train.steps=9", "train.checkpoint_every=0"]
        tidemill.train(project.make(tmp_path, model_folder), overrides=[*overrides, *options])
    assert_sampled_with_the_trainer_s_weights(metrics := project.lines(tmp_path / "runs/config/metrics.jsonl"))
    assert metrics[-1]["step"] == 4 and (tmp_path / "runs/config/checkpoints/step-000004").is_dir()
