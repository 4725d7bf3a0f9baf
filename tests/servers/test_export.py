"""What `tidemill export` writes is served by the real vLLM, and `tidemill try --url` plays through it."""

import httpx2
import pytest
import torch
from transformers import AutoModelForCausalLM

import tidemill
from tests import project, tiny
from tests.project import invoke, invoke_for_json
from tests.servers import real
from tests.servers.runs import LORA
from tidemill.engine.servers import BACKENDS

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("ray_cluster")]


def test_a_merged_adapter_is_served_as_it_was_trained(tmp_path, monkeypatch):
    config = project.make(tmp_path, base := real.save_model(tmp_path / "base", initializer_range=0.2))
    run = tidemill.train(config, overrides=LORA)
    invoke("export", run.folder, out := tmp_path / "out")

    tokens, backend = list(range(3, 20)), BACKENDS["vllm"]
    monkeypatch.setenv("TIDEMILL_SERVER_KEY", real.KEY)
    with real.started("vllm", out, tmp_path) as server:
        call = backend.score(str(out), None, tokens)
        reply = httpx2.post(server.url + call.path, json=call.body, headers={"Authorization": f"Bearer {real.KEY}"})
        report = invoke_for_json("try", config, "--url", server.url, "--tasks", 2)

    served = torch.tensor(backend.scores(reply.json(), tokens))
    trained, before = (
        tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(each), tokens) for each in (run.model, base)
    )
    assert (served - trained).abs().max() < 1e-3 and (served - before).abs().mean() > 0.01

    local = invoke_for_json("try", config, "--model", out, "--tasks", 2)
    assert (report["rollouts"], report["prompt_tokens"]) == (8, local["prompt_tokens"])
    assert report["response_tokens"]["max"] == 6 and report["groups_with_spread"]
