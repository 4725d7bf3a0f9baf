"""Whole episodes on every real template: two calls, an answer, a further question and its answer."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from tests.chat import families
from tests.chat.families import ARGUMENTS, THINKING_ON, THOUGHT, codec, family_of, tide
from tests.workflows.local import Parrot, play
from tidemill.chat.messages import ToolCall, assistant_message, calls_of
from tidemill.chat.options import ChatOptions
from tidemill.workflows.tools.toolbox import Toolbox

PAGE = Path(__file__).parents[2] / "docs/reference/chat-formats.md"
TOOLS = Toolbox([tide]).schemas
# The others are trl's own variants of these, for training.
_MARKS = dict.fromkeys(families.ORIGINALS, pytest.mark.slow) | dict.fromkeys(families.QUICK, ())
ALL = [pytest.param(name, marks=_MARKS.get(name, pytest.mark.exhaustive)) for name in families.NAMES]
_episodes = {}


class Harbour:
    def reset(self, row):
        self.steps = 0

    def step(self, action, message):
        self.steps += 1
        return "And tomorrow?", float(message["content"] == "Early."), self.steps == 2


async def episode(name, folders):
    """The model, and its four turns."""
    if name not in _episodes:
        call = lambda prompt: families.reply(name, prompt, calls=True)  # noqa: E731
        model = Parrot(
            families.save(folders.mktemp(name), name), call, call, lambda p: families.reply(name, p, answer="Early.")
        )
        asked = {"chat_template_kwargs": THINKING_ON}
        turns = await play(model, {"prompt": "High tide?"}, environment=Harbour, tools=[tide], tokens=999, asked=asked)
        _episodes[name] = model, turns
    return _episodes[name]


def extends(earlier, later):
    return later.tokens[: len(earlier.tokens)].equal(earlier.tokens)


@pytest.mark.parametrize("name", ALL)
async def test_replies_are_read_and_the_model_sees_its_tools_and_their_results(name, tmp_path_factory):
    model, turns = await episode(name, tmp_path_factory)
    prompts = [model.read(turn.tokens[: turn.prompt_length]) for turn in turns]

    assert [calls_of(turn.message) for turn in turns] == [[ToolCall("tide", ARGUMENTS)]] * 2 + [[], []]
    assert [turn.message["content"] for turn in turns] == ["", "", "Early.", "Early."] and turns[-1].reward == 2
    thoughts = [THOUGHT * families.thinks(name, prompt) for prompt in prompts]
    assert [turn.message["reasoning_content"] for turn in turns] == thoughts
    assert [prompt.count("The tides at a port.") for prompt in prompts] == [1] * 4
    assert [prompt.count("At 06:10.") for prompt in prompts] == [0, 1, 2, 2]
    assert [prompt.count("007") for prompt in prompts] == [0, 1, 2, 2]
    assert prompts[3].index("Early.") < prompts[3].index("And tomorrow?")


def as_the_template_has_it(name, turns):
    """Each turn's prompt, from `apply_chat_template` alone. None for templates that can't show these messages."""
    words, chat, prompts = families.tokenizer(name), [{"role": "user", "content": "High tide?"}], []
    has_field = re.search(r"""reasoning_content|\.thinking|['"]thinking['"]""", families.source(name))
    if not family_of(name).has_tools or re.match(r"deepseek(_r1|v3)|lfm2(_v3|_training|$)|olmo3_think", name):
        return None
    for turn in turns:
        options = {"tools": TOOLS, "tokenize": False, "add_generation_prompt": True}
        prompts.append(words.apply_chat_template(chat, **options, **THINKING_ON))
        message = {key: value for key, value in turn.message.items() if value or key == "content"}
        assert has_field or not turn.message["reasoning_content"] or name.startswith("gemma4")
        results = [
            {"role": "tool", "name": "tide", "tool_call_id": call["id"], "content": "At 06:10."}
            for call in turn.message["tool_calls"]
        ]
        chat += [message, *(results or [{"role": "user", "content": "And tomorrow?"}])]
    return prompts


@pytest.mark.parametrize("name", ALL)
async def test_a_prompt_is_the_template_s_and_extends_the_sampled_ids_wherever_that_allows(name, tmp_path_factory):
    model, turns = await episode(name, tmp_path_factory)
    prompts = [model.read(turn.tokens[: turn.prompt_length]) for turn in turns]
    for prompt in prompts if (tags := family_of(name).thinking) == ("<think>", "</think>") else ():
        # No thinking lies within other thinking, or has lost its opening tag. Some templates write a lone closing one.
        history = prompt.partition("High tide?")[2]
        assert len(re.findall(rf"<think>\s*{THOUGHT}\s*</think>", history)) == history.count(THOUGHT), tags
        assert not re.search(r"</think>\s*<think>", history)
    if not (expected := as_the_template_has_it(name, turns)):
        return
    assert prompts[0] == expected[0]
    for (earlier, later), prompt, (before, wanted) in zip(
        pairwise(turns), prompts[1:], pairwise(expected), strict=True
    ):
        end, added = model.read(earlier.tokens[-1:]), wanted.removeprefix(before)
        is_allowed = wanted.startswith(before) and earlier.message["reasoning_content"] in added and end in added
        is_allowed &= bool(tags) or "<think>" not in added  # one of trl's patches adds empty thinking
        assert extends(earlier, later) == is_allowed
        if is_allowed:
            assert model.read(later.tokens[len(earlier.tokens) : later.prompt_length]) == added.partition(end)[2]
        else:
            # Where only the end token differs, the ids before it are kept.
            assert prompt == wanted or later.tokens[: len(earlier.tokens) - 1].equal(earlier.tokens[:-1])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("thought", ["", THOUGHT], ids=["plain", "thinking"])
def test_what_supervised_training_teaches_is_read_back_as_the_same_message(name, thought):
    if thought and not family_of(name).thinking:
        thought = THOUGHT * (family_of(name).format != "json")  # whose template writes nothing beside a call
    chat, options = [{"role": "user", "content": "High tide?"}], ChatOptions(tools=TOOLS)
    arguments = ARGUMENTS | {"port": "Île de Ré,\n{2}"}
    for content, calls in [("", [ToolCall("tide", arguments)]), ("Early.", [])]:
        message = assistant_message(content, thought, calls, len(chat))
        prompt, tokens = codec(name).demonstration(chat, message, options)
        read = codec(name).response(tokens, options, prompt.opening, position=len(chat)).message
        assert json.dumps(read | {"content": read["content"].strip()}, sort_keys=True) == json.dumps(
            message, sort_keys=True
        )
        assert [token in codec(name).end_ids for token in tokens] == [False] * (len(tokens) - 1) + [True]
        chat += [message, {"role": "tool", "content": "At 06:10."}]


@pytest.mark.slow
async def test_the_docs_have_the_table_of_families(tmp_path_factory):
    def share(answers):
        return "yes" if all(answers) else "some" if any(answers) else "no"

    rows = []
    for family in families.FAMILIES:
        names = [name for name in families.ORIGINALS if family_of(name) is family]
        episodes = [(await episode(name, tmp_path_factory))[1] for name in names]
        assert {codec(name).renderer(ChatOptions()).format.name for name in names} == {family.format}
        thinking = f"`{family.thinking[0].strip()}`".replace("|", "\\|") if family.thinking else ""
        after_result = share([extends(*turns[at : at + 2]) for turns in episodes for at in (0, 1)])
        after_question = share([extends(*turns[2:]) for turns in episodes])
        calls = f"`{family.format}`" + ("" if family.has_tools else " *")
        rows.append(
            f"| {family.title} | {calls} | {thinking} | {after_result} | {after_question} |".replace("|  |", "| |")
        )
    assert "\n".join(rows) in PAGE.read_text(), "\n" + "\n".join(rows)
