"""Whole training runs through the real servers."""

import re

import httpx2
import pytest
import torch
from safetensors.torch import load_file

import tidemill
from tests import project, tiny
from tests.project import assert_sampled_with_the_trainer_s_weights, lines
from tests.run.test_distillation import distil
from tests.servers import real
from tests.servers.runs import LORA, before_training, outcomes
from tests.waiting import is_gone, until
from tidemill.data.order import row_at

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("ray_cluster")]

# A task samples until it has a token from the weights that its step begins with. It starts a version earlier.
SPANNING = """
import json
from pathlib import Path
from tidemill import Workflow

class Spanning(Workflow):
    is_async = True

    async def run_async(self):
        answer, wanted = None, self.task.workflow_args["rows"].index(int(self.task.raw_task["answer"]))
        while not answer or answer.versions[-1] < wanted:
            (answer,) = await self.model.chat_async(self.task.messages, max_new_tokens=900 if wanted else 6)
        with Path(__file__).with_name("answers.jsonl").open("a") as log:
            print(json.dumps({"versions": answer.versions.unique().tolist()}), file=log)
        answer.reward = float(answer.tokens.sum() % 7)
        return [answer]
"""


@pytest.fixture
def model(tmp_path):
    return real.save_model(tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], LORA], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("kind", real.KINDS)
def test_a_run_starts_its_server_and_leaves_neither_it_nor_its_weights(tmp_path, model, monkeypatch, kind, options):
    processes = set()
    before_training(
        monkeypatch, lambda _: processes.update(*([each, *each.children(True)] for each in real.processes_of(model)))
    )
    run = tidemill.train(project.make(tmp_path, model), overrides=[*real.overrides(kind), *options])
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert [each.name for each in run.folder.glob("servers/*")] == ["engine-1.log"]
    assert len(processes) > 1
    until(lambda: all(is_gone(each.pid) for each in processes), timeout_s=30)


@pytest.mark.parametrize("kind", real.KINDS)
def test_a_run_that_samples_ahead_trains_on_answers_that_an_update_has_interrupted(tmp_path, model, kind):
    config, rows = project.make(tmp_path, model), [row_at(position, 6, seed=0)[1] for position in range(4)]
    (tmp_path / "flow.py").write_text(SPANNING)
    options = ["workflow.name=flow.py:Spanning", f"workflow.args.rows={rows}", "data.eval=", "rollout.group_size=8"]
    options += ["train.tasks_per_step=1", "train.max_staleness=1"]
    run = tidemill.train(config, overrides=[*real.overrides(kind), *options])
    assert outcomes(run) == ["trained"] * 4
    assert any(len(each["versions"]) == 2 for each in lines(tmp_path / "answers.jsonl"))
    assert max(line["train/max_staleness"] for line in run.metrics) == 1


def test_two_runs_in_turn_train_their_adapters_on_a_server_at_a_url(tmp_path, model, monkeypatch):
    monkeypatch.setenv("TIDEMILL_SERVER_KEY", real.KEY)
    with real.started("vllm", model, tmp_path, lora_rank=2) as server:
        for name in ("first", "second"):
            overrides = ["engine.kind=vllm", f'engine.urls=["{server.url}"]', *LORA]
            run = tidemill.train(project.make(tmp_path / name, model), overrides=overrides)
            assert_sampled_with_the_trainer_s_weights(run.metrics)
        listed = httpx2.get(f"{server.url}/v1/models", headers={"Authorization": f"Bearer {real.KEY}"}, trust_env=False)
    assert len(listed.json()["data"]) == 2  # the base, and the last adapter alone


def test_a_killed_server_is_replaced_by_one_with_the_current_weights_and_neither_is_left(
    tmp_path, model, monkeypatch, capsys
):
    def watch_and_kill(step):
        processes.update(*([each, *each.children(True)] for each in real.processes_of(model)))
        if step == 2:
            real.processes_of(model)[0].kill()

    processes = set()
    before_training(monkeypatch, watch_and_kill)
    run = tidemill.train(project.make(tmp_path, model), overrides=real.overrides("vllm"))
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert outcomes(run) == ["trained"] * 8
    assert sorted(each.name for each in run.folder.glob("servers/*")) == ["engine-1.log", "engine-2.log"]
    assert "servers/engine-1.log" in "".join(capsys.readouterr())
    assert len(processes) > 2
    until(lambda: all(is_gone(each.pid) for each in processes), timeout_s=30)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "flags"), [("vllm", []), ("sglang", ["--max-total-tokens", "600"])])
def test_a_context_that_the_server_has_no_memory_for_is_refused_with_one_that_works(tmp_path, kind, flags):
    config = project.make(tmp_path, real.save_model(tmp_path / "model", context=2**20, num_hidden_layers=4))
    with pytest.raises(tidemill.TidemillError, match=r"1048576\. Set model\.context_length to \d+, or less") as raised:
        tidemill.train(config, overrides=real.overrides(kind, *flags))
    (most,) = re.findall(r"to (\d+), or less", str(raised.value))
    run = tidemill.train(config, overrides=[*real.overrides(kind, *flags), f"model.context_length={most}"])
    assert_sampled_with_the_trainer_s_weights(run.metrics)


@pytest.mark.parametrize("kind", real.KINDS)
def test_a_teacher_on_a_server_scores_each_turn_as_one_in_the_run_does(tmp_path, model_folder, monkeypatch, kind):
    teacher = real.save_model(tmp_path / "teacher", initializer_range=0.02)
    options = ["workflow.environment=twice.py:Twice", "workflow.max_turns=2", "train.steps=2", "data.eval="]
    embedded = distil(tmp_path / "embedded", model_folder, teacher, *options)
    monkeypatch.setenv("TIDEMILL_SERVER_KEY", real.KEY)
    with real.started(kind, teacher, tmp_path) as server:
        options += [f"teacher.url={server.url}", f"teacher.kind={kind}"]
        run = distil(tmp_path / "served", model_folder, teacher, *options)
    for name in ("distill/kl", "distill/kl/turn_1", "distill/kl/turn_2"):
        expected = [line[name] for line in embedded.metrics]
        assert min(expected) > 0.1 and [line[name] for line in run.metrics] == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # the copies for the text-only class
def test_the_adapter_of_a_model_that_ships_with_a_vision_tower_takes_effect(tmp_path):
    """Qwen3.5, with full attention in every layer: this build of vLLM lacks the operators of the linear kind."""
    from peft import PeftModel
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    words, model = tiny.tokenizer(), tmp_path / "model"
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
    text = tiny.FAST["llama"] | {"head_dim": 64, "vocab_size": len(words), "eos_token_id": tiny.END}
    text |= {"layer_types": ["full_attention"] * 2, "initializer_range": 0.2}
    text |= {"rope_parameters": rope | {"mrope_interleaved": True}}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision)).save_pretrained(model)
    words.save_pretrained(model)

    overrides = [*real.overrides("vllm", "--language-model-only", "--no-enable-prefix-caching"), *LORA]
    run = tidemill.train(project.make(tmp_path, model), overrides=overrides)
    assert_sampled_with_the_trainer_s_weights(run.metrics)
    assert any(".language_model." in name for name in load_file(run.model / "adapter_model.safetensors"))
    base, tokens = Qwen3_5ForConditionalGeneration.from_pretrained(model), range(3, 20)
    before = tiny.plain_logprobs(base, tokens)
    # Far more than the gap, so a server that ignored the adapter would have shown.
    assert (tiny.plain_logprobs(PeftModel.from_pretrained(base, run.model), tokens) - before).abs().mean() > 0.01
