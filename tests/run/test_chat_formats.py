"""Whole runs on real templates: a random model learns logged conversations, and then uses the tool by itself."""

import json
from unittest.mock import ANY

import pyarrow.parquet as pq
import pytest

import tidemill
from tests import project, tiny
from tests.chat import families

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

CODE = """
import openai
from tidemill import Workflow

def tide(exact: bool) -> str:
    return "06:10" if exact is False else "?"

def solve(base_url, api_key, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    client.chat.completions.create(model="x", messages=prompt, max_tokens=2, extra_body={"thinking": {"type": "off"}})
    return {"score": 1.0}

class Mine(Workflow):
    is_async = True

    async def run_async(self):
        (turn,) = await self.model.chat_async(self.task.messages, max_new_tokens=2, temperature=0.1)
        turn.reward, _ = await self.task.reward_fn(turn.response_text, {"answer": turn.response_text})
        return [turn]
"""
CHAT = [
    {"role": "user", "content": "Tide?"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Not 5.",
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"exact": false}'}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "06:10"},
    {"role": "assistant", "content": "6", "reasoning_content": "Or 7?"},
]


def prepare(folder, name, **sections):
    words = families.tokenizer(name)
    words.save_pretrained(folder / "model")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 2048, "initializer_range": 0.02}
    tiny.module(vocab_size=len(words), eos_token_id=words.eos_token_id, **sizes).save_pretrained(folder / "model")
    project.write_lines(folder / "train.jsonl", [{"messages": CHAT}])
    (folder / "mine.py").write_text(CODE)
    data = {"train": str(folder / "train.jsonl"), "chat_template_kwargs": {"enable_thinking": True}}
    return {"model": {"name": str(folder / "model"), "threads": 1}, "data": data, **sections}


@pytest.mark.parametrize(
    "name", ["qwen3_8", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("gemma4_v5", "gptoss"))]
)
def test_a_model_that_has_learnt_logged_conversations_calls_the_tool_in_reinforcement_learning(tmp_path, name):
    config = prepare(tmp_path, name, workflow={"tools": [f"{tmp_path}/mine.py:tide"]}, reward={"name": "number"})
    sft = {"algorithm": "sft", "steps": 150, "tasks_per_step": 1, "learning_rate": 5e-3}
    warm = tidemill.train(config | {"train": sft}, out=tmp_path / "warm")

    project.write_lines(tmp_path / "train.jsonl", [{"prompt": "Tide?", "answer": "6"}])
    config["model"]["name"], rollout = str(warm.model), {"group_size": 4, "max_new_tokens": 150, "temperature": 0.3}
    run = tidemill.train(config | {"rollout": rollout, "train": {"steps": 1, "tasks_per_step": 1}}, out=tmp_path / "rl")

    assert run.metrics[-1]["reward/mean"] == 1 and run.metrics[-1]["train/logprob_gap"] < 1e-3
    call, answer = (row for row in pq.read_table(run.folder / "rollouts").to_pylist() if row["run"] == 0)
    assert json.loads(call["tool_calls"]) == [{"id": ANY, "name": "tide", "arguments": {"exact": False}}]
    assert (answer["reasoning_content"], answer["content"], answer["continues"]) == ("Or 7?", "6", True)
    assert "06:10" in answer["prompt"]


def test_what_an_agent_asks_for_in_vain_is_named_once(tmp_path, capsys):
    config = prepare(tmp_path, "qwen3_8", workflow={"agent": f"{tmp_path}/mine.py:solve"})
    config["data"]["chat_template_kwargs"]["thinking"] = False
    tidemill.train(config | {"train": {"steps": 2, "tasks_per_step": 1}}, out=tmp_path / "run")
    said = " ".join("".join(capsys.readouterr()).split())
    assert [said.count(each) for each in ('no variable "thinking"', 'request has "thinking"', 'with "score"')] == [
        1
    ] * 3


def test_a_workflow_s_reward_knows_that_the_prompt_had_opened_the_thinking(tmp_path):
    config = prepare(tmp_path, "qwen3_8", workflow={"name": f"{tmp_path}/mine.py:Mine"}, reward={"name": "exact_match"})
    run = tidemill.train(config | {"train": {"steps": 1, "tasks_per_step": 1}}, out=tmp_path / "run")
    rows = [row for row in pq.read_table(run.folder / "rollouts").to_pylist() if row["response"].strip()]
    assert rows and {row["reward"] for row in rows} == {0}


def test_tools_in_an_unknown_format_are_refused_before_anything_is_written(tmp_path):
    config = prepare(tmp_path, "qwen3", workflow={"tools": [f"{tmp_path}/mine.py:tide"]}, reward={"name": "number"})
    (tmp_path / "model/chat_template.jinja").write_text(families.UNKNOWN)
    with pytest.raises(tidemill.TidemillError, match="a format that Tidemill can't read"):
        tidemill.train(config, out=tmp_path / "run")
    assert not (tmp_path / "run/ledger.jsonl").exists()
