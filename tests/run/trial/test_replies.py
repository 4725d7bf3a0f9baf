"""`tidemill try --reply`, which has no weights and no Ray."""

import re
import subprocess
import sys

import pytest

from tests import project
from tests.chat import families
from tests.project import invoke, invoke_for_json
from tidemill.core.errors import InputError, RunError

CODE = """
import asyncio, signal
from tidemill import Workflow

class Paying:
    def reset(self, row):
        self.made = 0
        return "Begin."

    def step(self, action):
        self.made += 1
        if action == "break":
            raise KeyError("as arranged")
        return f"Seen {action}.", [0.375, -0.1, 0.5][self.made - 1], self.made == 3, {"said": action}

class Twice(Workflow):
    def run(self):
        (first,) = self.model.chat(self.task.messages)
        (second,) = self.model.generate(f"After {first.response_text}:")
        second.eid.step = 1
        second.reward, _ = asyncio.run(self.task.reward_fn(second.response_text, self.task.raw_task))
        return [first, second]

def score(response, answer):
    print("grading")
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # which only the main thread may
    return {"right": asyncio.run(asyncio.sleep(0, float(response == answer))), "length": 1 / len(response)}

def of_content(response, message):
    return float(message["content"].strip() == "At ten past six.")

def debugged(response):
    breakpoint()
    return 1
"""


@pytest.fixture
def config(tmp_path):
    return project.make(tmp_path, families.save(tmp_path / "model", "qwen2_5"), CODE)


def replies(*texts):
    return [word for text in texts for word in ("--reply", text)]


def in_environment(config, *texts):
    settings = ["workflow.environment=reward.py:Paying", "reward.name=", "rollout.max_new_tokens=20"]
    return ["try", config, *(word for each in settings for word in ("--set", each)), *replies(*texts)]


def test_each_turn_is_printed_with_its_observation_and_its_own_reward(config):
    printed = invoke(*in_environment(config, "a", "b\x1b[2J\nreward 9", "c")).stdout
    assert "  <|im_start|>user\n  task 0\n\n  Begin.<|im_end|>\n" in printed
    assert printed.partition("assistant\n")[2].splitlines() == [
        *("turn 1, 2 tokens", "content:", "  a", 'turn reward 0.375   info {"said": "a"}', "observation:", "  Seen a."),
        *("turn 2, 15 tokens", "content:", "  b\\x1b[2J", "  reward 9"),
        *(
            'turn reward -0.1   info {"said": "b\\u001b[2J\\nreward 9"}',
            "observation:",
            "  Seen b\\x1b[2J",
            "  reward 9.",
        ),
        *("turn 3, 2 tokens", "content:", "  c", 'turn reward 0.5   info {"said": "c"}', "observation:", "  Seen c."),
        *("reward 0.775", ""),
    ]


def test_too_few_or_too_many_replies_are_named(config):
    short = invoke(*in_environment(config, "a")).stdout
    assert short.endswith("  Seen a.\nThe episode is not over. Add another --reply to go on.\nreward so far 0.375\n\n")
    assert "1 of the 4 replies unused" in invoke(*in_environment(config, *"abcd")).stderr


def test_a_reward_runs_on_the_main_thread_and_what_it_prints_stays_out_of_the_json(config):
    (task,) = invoke_for_json("try", config, "--row", 4, "--reply", "4")["tasks"]
    (rollout,) = task["rollouts"]
    assert (task["row"], rollout["reward"], rollout["reward_parts"]) == (4, 2, {"right": 1, "length": 1})
    assert "reward 0.5   (right 0, length 0.5)" in invoke("try", config, "--reply", "no").stdout


def test_a_reply_is_cut_off_where_a_models_would_be(config):
    (turn,) = invoke_for_json("try", config, "--reply", "too long by far")["tasks"][0]["rollouts"][0]["turns"]
    assert (turn["response"], turn["finish_reason"]) == ("too lo", "length")


def test_a_workflow_of_the_users_gets_the_replies_too(config):
    arguments = ["try", config, "--set", "workflow.name=reward.py:Twice", "--reply", "x"]
    (rollout,) = invoke_for_json(*arguments, "--reply", "0")["tasks"][0]["rollouts"]
    assert ([turn["response"] for turn in rollout["turns"]], rollout["reward"]) == (["x", "0"], 2)
    assert "Add another --reply" in invoke(*arguments).stdout


def test_an_error_in_the_users_code_shows_the_turns_so_far_and_its_traceback(config, capsys):
    with pytest.raises(RunError, match=r'(?s)train.jsonl, line 1: .*reward.py", line 13, in step.*as arranged'):
        invoke(*in_environment(config, "a", "break"))
    with pytest.raises(RunError, match=r"(?s)The reward function failed:.*in score.*ZeroDivisionError"):
        invoke("try", config, "--reply", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--reply", "a", "--row", 6], "has the rows 0 to 5"),
        (["--reply", "a", "--tasks", 2], "--reply plays one task"),
        (["--reply", "a", "--url", "http://127.0.0.1:1"], "Leave one out"),
        (["--reply", "a", "--source", "maths"], "no mixture"),
        (["--reply", "a", "--pass-mark", "nan"], "finite"),
        (["--model", "http://127.0.0.1:1/v1"], "with --url"),
        (["--url", "127.0.0.1:1"], 'Write it as "http://host:8000/v1"'),
        ([], "lacks its weights"),
    ],
)
def test_bad_input_gets_one_message(config, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        invoke("try", config, *arguments)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=() if each == "gptoss" else pytest.mark.slow)
        for each in [
            *{families.family_of(name).format: name for name in families.QUICK}.values(),
            "qwen3_thinking_2507",
        ]
    ],
)
def test_a_typed_call_and_a_bare_answer_are_read_in_every_chat_format(name, tmp_path):
    config = project.make(tmp_path, families.save(tmp_path / "model", name), CODE)
    settings = ['workflow.tools=["tests.chat.families:tide"]', "reward.name=reward.py:of_content"]
    arguments = [word for each in [*settings, "rollout.max_new_tokens=900"] for word in ("--set", each)]
    call = families.CALLS[families.family_of(name).format]
    (rollout,) = invoke_for_json("try", config, *arguments, *replies(call, "At ten past six."))["tasks"][0]["rollouts"]
    asking, answering = rollout["turns"]
    assert [(each["name"], each["arguments"]) for each in asking["tool_calls"]] == [("tide", families.ARGUMENTS)]
    assert [(each["tool_call_id"], each["content"]) for each in answering["messages"]] == [
        (asking["tool_calls"][0]["id"], "At 06:10.")
    ]
    assert rollout["reward"] == 1


@pytest.mark.slow
def test_what_a_template_adds_to_a_reply_is_shown(config, tmp_path):
    thinking = families.save(tmp_path / "thinking", "qwen3")
    arguments = ["try", config, "--set", "rollout.max_new_tokens=50", "--reply", "0"]
    assert not invoke_for_json(*arguments)["advice"]
    (advice,) = invoke_for_json(*arguments, "--model", thinking)["advice"]
    assert r'would write "<think>\n\n</think>\n\n0" for "0"' in advice


@pytest.mark.slow
def test_a_breakpoint_has_the_terminal_and_no_other_process_is_started(config, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # which Ray sets, if this process has started it
    questions = "p response.upper()\np __import__('psutil').Process().children()\ncontinue\n"
    arguments = ["try", config, "--set", "reward.name=reward.py:debugged", "--reply", "hello"]
    ended = subprocess.run(
        [sys.executable, "-m", "tidemill", *arguments], input=questions, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert "(Pdb) 'HELLO'\n(Pdb) []\n" in ended.stdout and ended.stdout.endswith("reward 1\n\n")
