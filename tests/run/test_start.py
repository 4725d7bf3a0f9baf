"""A run's start: its processes start side by side, and none loads a model before the input is checked."""

import json
import os
import signal
import subprocess
import sys

import pytest
import ray
import torch

import tidemill
from tests import hub, project
from tests.waiting import until, until_async
from tidemill.cluster import snapshot
from tidemill.cluster.runtime.private import private_ray
from tidemill.model.config import ModelConfig
from tidemill.run.actors.learner_group import LearnerGroup
from tidemill.serving.actors.shell import Placement, start_model

pytestmark = pytest.mark.usefixtures("no_ray")


def test_the_driver_imports_neither_torch_nor_transformers(by_command):
    assert "ray" in by_command.imported and not {"torch", "transformers", "huggingface_hub"} & by_command.imported


@pytest.mark.slow
def test_bad_input_starts_no_server_and_leaves_no_folder(tmp_path, model_folder, monkeypatch):
    async def once_the_engine_is_up(learners, *given, check=LearnerGroup.check_models):
        length = await check(learners, *given)
        await until_async(lambda: "ALIVE" in [a.state for a in snapshot().actors if a.class_name == "ServerModel"])
        return length

    monkeypatch.setattr(LearnerGroup, "check_models", once_the_engine_is_up)
    command = json.dumps(["sh", "-c", f"touch {tmp_path}/started"])
    options = ["engine.kind=vllm", "engine.replicas=1", f"engine.command={command}", "model.context_length=5"]
    with pytest.raises(tidemill.TidemillError, match="6 of 6 prompts are too long"):
        tidemill.train(project.make(tmp_path, model_folder), overrides=options)
    assert not (tmp_path / "started").exists() and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_download_and_leaves_no_folder_or_partial_file(tmp_path, model_folder):
    with hub.mirror({"owner/tiny": model_folder}) as mirror:
        mirror.stalls = "model.safetensors"
        environment = os.environ | mirror.environment(tmp_path / "cache") | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
        with subprocess.Popen(
            [*project.TIDEMILL, "train", project.make(tmp_path, "owner/tiny")], env=environment
        ) as run:
            try:
                until(lambda: list(tmp_path.glob("cache/**/*.incomplete")))
                run.send_signal(signal.SIGINT)
                assert run.wait(60) == 130
            finally:
                run.kill()
    assert not (tmp_path / "runs").exists() and not list(tmp_path.glob("cache/**/*.incomplete"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch must see no GPU")
def test_a_run_starts_though_its_trainer_dies_at_once_and_ray_counts_a_gpu_that_torch_lacks(
    unbroken, tmp_path, model_folder, monkeypatch, capsys
):
    async def dying_first(learners, *given, check=LearnerGroup.check_models):
        if not devices:
            ray.kill(learners._actors[0])
        devices.append(learners._placements[0].model.device)
        return await check(learners, *given)

    devices, config = [], project.make(tmp_path, model_folder)
    monkeypatch.setattr(LearnerGroup, "check_models", dying_first)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    with private_ray():
        project.assert_equal_runs(tidemill.train(config, overrides=["model.device=auto"]), unbroken)
    assert devices == ["cuda", "cuda", "cpu"] and "The model is on cpu" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch must see no GPU")
def test_cuda_is_refused_where_torch_has_none(tmp_path, model_folder):
    with pytest.raises(tidemill.TidemillError, match="torch finds no cuda device here"):
        tidemill.train(project.make(tmp_path, model_folder), overrides=["model.device=cuda"])


@pytest.mark.slow
def test_a_model_that_ray_restarts_takes_no_call_while_it_imports_transformers(model_folder):
    """Of two threads that import it at once, one gets an empty module."""

    def has_imported(_):
        return hasattr(sys.modules.get("tidemill.model.language_model"), "blank_module")

    with private_ray():
        config = ModelConfig(name="any", device="cpu", threads=1)
        actor = start_model("tidemill.serving.actors.frozen_model:FrozenModel", Placement(config), model_folder, config)
        assert ray.get(actor.__ray_call__.remote(has_imported))
