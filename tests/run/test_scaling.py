"""The same config on more processes: engines apart, servers, and several ranks. Each must train as one process does."""

import json
import sys

import pytest

import tidemill
from tests import project
from tests.project import assert_equal_runs, assert_sampled_with_the_trainer_s_weights
from tests.serving import fake_server
from tidemill.run.actors.learner_group import LearnerGroup

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


def test_two_ranks_and_two_engines_train_as_one_process_and_one_resumes_their_checkpoint(
    unbroken, tmp_path, model_folder
):
    config = project.make(tmp_path, model_folder)
    tidemill.train(config, overrides=["train.ranks=2", "engine.replicas=2", "train.steps=2"])
    assert len(list(tmp_path.glob("runs/config/checkpoints/step-000002/weights-*-of-00002.safetensors"))) == 2
    assert_equal_runs(run := tidemill.train(config), unbroken)
    assert_sampled_with_the_trainer_s_weights(run.metrics)


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        ("print('MemoryError: the cause', *range(20), sep=chr(10)); exit('the end')", [], "(?s)the cause.*the end"),
        ("import threading; threading.Event().wait()", ["engine.start_timeout_s=1"], "not ready after 1 s"),
    ],
)
def test_a_server_that_does_not_start_stops_the_run_and_says_why(tmp_path, model_folder, program, options, message):
    command = json.dumps([sys.executable, "-u", "-c", program])
    overrides = ["engine.kind=vllm", "engine.replicas=1", f"engine.command={command}", *options]
    with pytest.raises(tidemill.TidemillError, match=message):
        tidemill.train(project.make(tmp_path, model_folder), overrides=overrides)


def test_a_server_at_a_url_follows_the_trainer_and_stops_the_run_once_it_only_says_so(
    tmp_path, model_folder, monkeypatch
):
    async def training(learners, step, *more, train=LearnerGroup.train):
        fake.ignores_weights = step == 4
        return await train(learners, step, *more)

    monkeypatch.setattr(LearnerGroup, "train", training)
    fake = fake_server.Fake(model_folder)
    with fake_server.serving(fake) as url, pytest.raises(tidemill.TidemillError, match="weights of step 4"):
        overrides = ["engine.kind=sglang", f'engine.urls=["{url}"]', "train.steps=9", "train.checkpoint_every=0"]
        tidemill.train(project.make(tmp_path, model_folder), overrides=overrides)
    assert_sampled_with_the_trainer_s_weights(metrics := project.lines(tmp_path / "runs/config/metrics.jsonl"))
    assert metrics[-1]["step"] == 4 and (tmp_path / "runs/config/checkpoints/step-000004").is_dir()
