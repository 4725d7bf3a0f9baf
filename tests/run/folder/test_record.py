"""What one run, with an environment, an agent and tasks that fail, leaves in its rollouts."""

import json

import pyarrow.parquet as pq
import pytest

import tidemill
from tests import project

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

CODE = """
import numpy, openai

class Paying:
    def reset(self, row):
        if row["answer"] == "1":
            raise OSError("no database")
        self.info = {"rows": []}
        return "Begin."

    def step(self, action):
        self.info["rows"].append(made := len(self.info["rows"]))
        self.info |= {"share": numpy.float32(0.5), "nan": float("nan"), "long": "x" * 20_000}
        return f"Seen {made}." if made < 2 else {"board": 3}, [0.375, -0.1, 0.5][made], made == 2, self.info

def agent(base_url, api_key, prompt):
    client, chat = openai.OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": prompt}]
    while True:
        reply = client.chat.completions.create(model="any", messages=chat).choices[0].message.content
        chat += [{"role": "assistant", "content": reply}, {"role": "user", "content": f"Again, {len(chat)}."}]

def score(response, answer, broken=[]):
    if answer == "1" and response == (broken or broken.append(response) or broken)[0]:
        raise ValueError(f"can't read {response!r}")
    return {"length": len(response), "one": 1}
"""


@pytest.fixture(scope="module")
def turns_of(tmp_path_factory, model_folder, ray_cluster):
    config = project.make(tmp_path_factory.mktemp("project"), model_folder, reward=CODE, rows=2)
    code, data = config.with_name("reward.py"), {"train": config.with_name("train.jsonl")}
    mixture = {
        "environment": {"data": data, "workflow": {"environment": f"{code}:Paying"}},
        "agent": {"data": data, "workflow": {"agent": f"{code}:agent", "max_turns": 2}},
        "reward": {"data": data, "reward": {"name": f"{code}:score", "processes": 1}},
    }
    sections = {
        "model": {"name": model_folder, "device": "cpu", "threads": 1},
        "rollout": {"group_size": 3, "max_new_tokens": 6},
        "train": {"steps": 1, "tasks_per_step": 6},
        "scheduler": {"max_retry_times": 0, "runner_per_model": 1},
    }
    result = tidemill.train(sections | {"mixture": mixture}, out=config.with_name("run"))
    turns = pq.read_table(result.folder / "rollouts").to_pylist()
    return lambda source, row: [turn for turn in turns if (turn["source"], turn["row"]) == (source, row)]


def contents(messages):
    return [message["content"] for message in json.loads(messages or "[]")]


def test_each_turn_of_an_environment_has_its_own_reward_and_info_and_the_last_its_observation(turns_of):
    turns = [turn for turn in turns_of("environment", 0) if turn["run"] == 1]
    assert [turn["turn_reward"] for turn in turns] == [0.375, -0.1, 0.5]
    assert [turn["reward"] for turn in turns] == [None, None, pytest.approx(0.775)]
    assert [contents(turn["messages"]) for turn in turns] == [["task 0\n\nBegin."], ["Seen 0."], ["Seen 1."]]
    assert [contents(turn["final_observation"]) for turn in turns] == [[], [], ["{'board': 3}"]]
    assert json.loads(turns[1]["info"]) == {"rows": [0, 1], "share": 0.5, "nan": "nan", "long": "x" * 10_000 + "..."}


def test_what_an_agent_would_have_asked_beyond_its_limit_is_its_final_observation(turns_of):
    turns = [turn for turn in turns_of("agent", 0) if turn["run"] == 2]
    assert [contents(turn["messages"]) for turn in turns] == [["task 0"], ["Again, 1."]]
    assert [contents(turn["final_observation"]) for turn in turns] == [[], ["Again, 3."]]


def test_a_reward_has_its_parts(turns_of):
    turns = turns_of("reward", 0)
    assert [json.loads(turn["reward_parts"]) for turn in turns] == [
        {"length": len(turn["response"]), "one": 1} for turn in turns
    ]
    assert len(turns) == 3


def test_a_task_whose_reward_fails_has_its_answers_and_the_error_on_the_one_at_fault(turns_of):
    turns = turns_of("reward", 1)
    assert [(turn["run"], turn["ending"], turn["reward"]) for turn in turns] == [(n, "failed", None) for n in range(3)]
    (broken,) = [turn for turn in turns if turn["error"]]
    assert broken["error"].endswith(f"can't read {broken['response']!r}")
    assert contents(broken["messages"]) == ["task 1"]


def test_a_task_that_fails_before_its_first_turn_has_its_prompt(turns_of):
    (turn,) = turns_of("environment", 1)
    assert (contents(turn["messages"]), turn["response"], turn["ending"]) == (["task 1"], "", "failed")
    assert turn["error"].endswith("OSError: no database")
