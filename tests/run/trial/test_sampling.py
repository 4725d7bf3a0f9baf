"""`tidemill try` on a model in this process, and on one behind a URL."""

import json
import statistics

import pyarrow.parquet as pq
import pytest

from tests import project
from tests.project import invoke, invoke_for_json
from tests.serving.fake_server import Refused, serving
from tidemill.core.errors import InputError, RunError

CODE = '''
import openai

def look_up(number: int) -> str:
    """The answer."""
    return str(number)

def agent(base_url, api_key, prompt, answer):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": prompt}])
    return float(reply.choices[0].message.content == "Hm.")

def score(response, answer):
    if answer == "5":
        raise ValueError("as arranged")
    return 0
'''


def answers(report):
    return [(task["row"], each["response"], each["reward"]) for task in report["tasks"] for each in task["rollouts"]]


def recorded(run, step):
    turns = pq.read_table(run.folder / f"rollouts/{step:06d}-train.parquet").to_pylist()
    return [(turn["row"], turn["response"], turn["reward"]) for turn in turns]


def test_it_plays_what_a_run_would_begin_with_and_writes_nothing(unbroken):
    project_folder = unbroken.folder.parents[1]
    before = project.contents(unbroken.folder)
    report, step = invoke_for_json("try", project_folder, "--tasks", 2, "--pass-mark", 0.3), unbroken.metrics[1]
    assert sorted(answers(report)) == sorted(recorded(unbroken, 1))
    assert (report["reward"], report["truncated"]) == pytest.approx((step["reward/mean"], step["rollout/truncated"]))
    assert report["groups_with_spread"] == 2 - step["rollout/groups_without_spread"]
    assert 0 < report["pass_rate"]["value"] == statistics.fmean(reward >= 0.3 for *_, reward in answers(report)) < 1
    assert project.contents(unbroken.folder) == before


@pytest.mark.slow
def test_the_model_may_be_a_checkpoint(unbroken):
    checkpoint = unbroken.folder / "checkpoints/step-000002"
    report = invoke_for_json("try", unbroken.folder.parents[1], "--tasks", 6, "--model", checkpoint)
    assert sorted(answers(report)[-8:]) == sorted(recorded(unbroken, 3))


@pytest.mark.slow
def test_a_task_that_cannot_be_learnt_gets_a_runs_advice_and_failures_are_counted_apart(tmp_path, model_folder):
    finished = invoke("try", project.make(tmp_path, model_folder, CODE), "--show", 1)
    assert finished.stdout.count("--- ") == 1
    for line in ("pass rate          0.0%", "with a spread      0.0%   0 of 5 groups", "1 of 6 tasks, which are not"):
        assert line in finished.stdout
    for warning in ("No group has any spread in this trial", "Most answers are cut off", "ValueError: as arranged"):
        assert warning in finished.stderr


class Server:
    """Calls the tool, and then repeats its result. For an even number, with every other seed it gets that wrong."""

    def __init__(self, *models):
        self.models, self.bodies = models, []

    def answer(self, path, body, key, has_hung_up):
        if key != "sesame":
            raise Refused(401, "Who is that?")
        if path == "/v1/models":
            return {"data": [{"id": name} for name in self.models]}
        self.bodies.append(body)
        last = body["messages"][-1]
        if last["content"] == "task 5":
            raise Refused(400, "This model's maximum context length is 4 tokens.")
        if last["role"] == "tool":
            message = {"content": "no" if int(last["content"]) % 2 == 0 == body["seed"] % 2 else last["content"]}
        elif "tools" in body:
            function = {"name": "look_up", "arguments": json.dumps({"number": int(last["content"][-1])})}
            message = {"content": None, "reasoning": "Ask.", "tool_calls": [{"id": "x", "function": function}]}
        else:
            message = {"content": "Hm."}
        usage = {"prompt_tokens": 20 * len(body["messages"]), "completion_tokens": 5}
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEMILL_SERVER_KEY", "sesame")
    return project.make(tmp_path, "nobody/nothing", CODE)


def test_a_server_plays_with_tools_and_gets_its_own_calls_back(config):
    settings = ['workflow.tools=["reward.py:look_up"]', "reward.name=exact_match", "data.chat_template_kwargs.a=1"]
    with serving(server := Server("served")) as url:
        report = invoke_for_json("try", config, "--url", url, *(word for each in settings for word in ("--set", each)))
    assert (report["model"], report["unfinished_tasks"], report["rollouts"]) == (f"served at {url}", 1, 20)
    wrong = sum(response == "no" for _, response, _ in answers(report))
    assert wrong and report["pass_rate"]["value"] == pytest.approx(1 - wrong / 20)
    assert (report["turns"]["max"], report["response_tokens"]["max"], report["sequence_tokens"]["max"]) == (2, 5, 65)

    body = next(each for each in server.bodies if each["messages"][-1]["content"] == "3")
    _, reply, result = body["messages"]
    call = {
        "id": result["tool_call_id"],
        "type": "function",
        "function": {"name": "look_up", "arguments": '{"number": 3}'},
    }
    assert reply == {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]}
    assert (body["model"], body["max_tokens"], body["chat_template_kwargs"]) == ("served", 6, {"a": 1})


@pytest.mark.slow
def test_an_agent_plays_through_a_server(config):
    settings = ["--set", "workflow.agent=reward.py:agent", "--set", "reward.name="]
    with serving(Server()) as url:
        report = invoke_for_json("try", config, "--url", f"{url}/v1", "--model", "big", "--row", 1, *settings)
    assert answers(report) == [(1, "Hm.", 1)] * 4


def test_a_servers_faults_are_named(config, monkeypatch):
    with serving(Server("a", "b")) as url:
        with pytest.raises(InputError, match='Name one with --model: "a" and "b"'):
            invoke("try", config, "--url", url)
        with pytest.raises(RunError, match="maximum context length"):
            invoke("try", config, "--url", url, "--model", "a", "--row", 5)
        monkeypatch.delenv("TIDEMILL_SERVER_KEY")
        with pytest.raises(InputError, match=r"refuses the key\. Put yours into TIDEMILL_SERVER_KEY"):
            invoke("try", config, "--url", url)
    with pytest.raises(InputError, match="can't be reached"):
        invoke("try", config, "--url", url)
