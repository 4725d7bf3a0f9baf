import asyncio
import json
import random
from typing import Literal

import pytest

from tests import tiny
from tests.workflows.local import Parrot, extend_one_another, outcome, play
from tidemill import TidemillError, recipes
from tidemill.chat.messages import ToolCall
from tidemill.core.errors import TaskDropped
from tidemill.run.inputs.read import read_inputs
from tidemill.workflows.builtin.text_arena import TextArena
from tidemill.workflows.builtin.treasure import Treasure
from tidemill.workflows.tools.toolbox import Toolbox


class Counting:
    """Each move earns 1, until so many have been made. The action "break" raises, and "wait" never returns."""

    closed = 0

    def __init__(self, moves=3, padding=0):
        self.moves, self.made, self.padding = moves, 0, padding

    def reset(self, row):
        return "Count.", {}

    async def step(self, action):
        self.made += 1
        if action == "break":
            raise KeyError("as arranged")
        if action == "wait":
            await asyncio.Event().wait()
        return f"That is {self.made}." + " " * self.padding, 1, self.made == self.moves, False, {"made": self.made}

    def close(self):
        Counting.closed += 1


def divide(a: int, b: int = 1, rounding: Literal["down", "none"] = "none") -> float:
    """Divides two numbers.

    Args:
        a: What is
            divided.
        b (int): What by.

    Returns:
        a: The quotient.
    """
    return a / b


def call(name="divide", **arguments):
    return f'<tool_call>{{"name":"{name}", "arguments":{json.dumps(arguments)}}}</tool_call>'


length = lambda response: len(response)  # noqa: E731 (a grader would import this module for a named function)


async def test_an_episode_is_one_chat_on_the_sampled_ids_and_earns_its_steps_sum(folder):
    closed = Counting.closed
    turns = await play(model := Parrot(folder, "hello"), {"prompt": "Go."}, environment=Counting)
    assert outcome(turns) == (3, 3.0, "done") and turns[-1].metrics == {"made": 3}
    assert extend_one_another(turns) and Counting.closed == closed + 1
    assert model.read(turns[1].tokens) == (
        "<s>user\nGo.\n\nCount.</s>\n<s>assistant\nhello</s>\n<s>user\nThat is 1.</s>\n<s>assistant\nhello</s>"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_turns": 2}, (2, 2.0, "turns")),
        ({"max_episode_tokens": 8}, (2, 1.0, "tokens")),
        ({"args": {"moves": 9, "padding": 1500}}, (2, 2.0, "context")),
        ({"max_episode_s": 2.0}, (3, 2.0, "time")),
    ],
)
async def test_a_limit_ends_the_episode_with_what_it_has_earned(folder, options, expected):
    turns = await play(Parrot(folder, "hello", "hello", "wait"), environment=Counting, **options)
    assert outcome(turns) == expected
    assert sum(len(turn.logprobs) for turn in turns) <= options.get("max_episode_tokens", 17)


async def test_an_error_costs_its_rollout_the_reward_and_fails_the_task_only_if_it_ends_every_rollout(folder):
    turns = await play(Parrot(folder, "break", "go"), environment=Counting, rollouts=2)
    broken, whole = sorted(([turn for turn in turns if turn.eid.run == run] for run in (0, 1)), key=len)
    assert (outcome(broken), outcome(whole)) == ((1, None, "error"), (3, 3.0, "done"))
    assert "KeyError: 'as arranged'" in broken[-1].info["error"]
    with pytest.raises(TidemillError, match=r"(?s)in step.*as arranged"):
        await play(Parrot(folder, "break"), environment=Counting, rollouts=2)
    assert outcome(await play(Parrot(folder, "break"), environment=Counting, error_reward=-1.0)) == (1, -1, "error")


@pytest.mark.parametrize(
    ("result", "message"),
    [("text", "It must return"), (("", None, False), "must be a number"), ((7, 0, False), "must be text")],
)
async def test_a_step_in_another_form_is_named(folder, result, message):
    with pytest.raises(TidemillError, match=message):
        await play(Parrot(folder, "go"), environment=type("Odd", (Counting,), {"step": lambda *_: result}))


def test_a_tool_is_described_by_its_types_and_its_docstring():
    (schema,) = Toolbox([divide]).schemas
    assert schema["function"] == {
        "name": "divide",
        "description": "Divides two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "What is divided."},
                "b": {"type": "integer", "default": 1, "description": "What by."},
                "rounding": {"type": "string", "enum": ["down", "none"], "default": "none"},
            },
            "required": ["a"],
        },
    }


@pytest.mark.parametrize(
    ("reply", "seen"),
    [
        (call(a=6, b="3") + call(a=1), "2.0</tool_response>\n<tool_response>1.0"),
        (call(a=1, b=0), "Error: ZeroDivisionError: division by zero"),
        (call(a="__import__('os')"), "Error: a: Input should be a valid integer"),
        (call(a=1, function=2), "Error: function: Unexpected keyword argument."),
        (call("eval", a=1), 'Error: there is no tool "eval". There are "divide".'),
        ('<tool_call>{"name": "divide", </tool_call>', "Error: The tool call is malformed: "),
    ],
)
async def test_whatever_comes_of_a_call_is_the_next_observation(folder, reply, seen):
    turns = await play(Parrot(folder, reply, "Two"), {"prompt": "6/3?"}, tools=[divide], reward=length)
    assert outcome(turns) == (2, 3.0, "done") and extend_one_another(turns)
    assert turns[0].prompt_text.startswith('<s>system\nYou can use these tools:\n{"name": "divide"')
    assert f"{reply}</s>\n<s>user\n<tool_response>{seen}" in turns[1].prompt_text


async def test_a_result_that_cannot_be_written_is_an_observation_too():
    def power(exponent: int) -> int:
        return 10**exponent

    assert (await Toolbox([power]).use(ToolCall("power", {"exponent": 5000}))).startswith("Error: ValueError")


@pytest.mark.parametrize("content", ["message.content | trim", "' ' + message.content"])
async def test_turns_join_though_the_template_trims_or_pads_them(tmp_path, content):
    model = Parrot(tiny.save(tmp_path, chat_template=tiny.CHAT_TEMPLATE.replace("message.content", content)), "hello\n")
    turns = await play(model, environment=Counting)
    assert extend_one_another(turns) and "</s></s>" not in model.read(turns[-1].tokens)


async def test_calling_tools_for_ever_earns_the_unfinished_reward(folder):
    options = {"tools": [divide], "max_turns": 2, "unfinished_reward": -1.0}
    assert outcome(await play(Parrot(folder, call(a=1)), {"prompt": "?"}, reward=length, **options)) == (2, -1, "turns")


async def test_a_template_that_has_tools_offers_them_itself_and_those_of_an_environment_too(tmp_path):
    class WithTool(Counting):
        def count(self) -> int:
            return self.made

        tools = property(lambda self: [self.count])

    template = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + tiny.CHAT_TEMPLATE
    model = Parrot(tiny.save(tmp_path, chat_template=template), "go", call("count"), "go")
    turns = await play(model, environment=WithTool, tools=[divide], args={"moves": 2})
    assert outcome(turns) == (3, 2.0, "done") and extend_one_another(turns)
    assert turns[2].prompt_text.startswith("[divide][count]<s>user") and "<s>tool\n1</s>" in turns[2].prompt_text


@pytest.mark.parametrize(
    ("curriculum", "played"),
    [
        ("forward", {0: [0], 4: [0], 5: [0, 1], 10: [0, 1, 2], 99: [0, 1, 2], None: [0, 1, 2]}),
        ("backward", {0: [2], 4: [2], 5: [1, 2], 10: [0, 1, 2], 99: [0, 1, 2], None: [0, 1, 2]}),
    ],
)
async def test_a_curriculum_gives_the_policy_one_more_turn_every_five_steps(folder, curriculum, played):
    for steps_done, expected in played.items():
        options = {"environment": Counting, "curriculum": curriculum, "steps_done": steps_done}
        turns = await play(Parrot(folder, "mine"), {"expert": ["one", "two", "three"]}, **options)
        assert [turn.eid.step for turn in turns] == expected
        assert [action in turns[0].prompt_text for action in ("one", "two")] == [expected[0] > 0, expected[0] > 1]


async def test_a_replay_that_ends_the_episode_drops_the_task(folder):
    with pytest.raises(TaskDropped, match="after 3 of the expert's actions"):
        await play(Parrot(folder, ""), {"expert": ["go"] * 5}, environment=Counting, curriculum="backward")


async def test_supervised_training_learns_the_expert_s_turns(folder):
    row = {"expert": ["one", "two"]}
    turns = await play(model := Parrot(folder, ""), row, environment=Counting, demonstrates=True)
    assert [model.read(turn.tokens[turn.prompt_length :]) for turn in turns] == ["one</s>", "two</s>"]
    assert extend_one_another(turns) and not model.requests


def test_the_recipe_s_expert_finds_the_treasure_and_naming_every_room_does_not():
    (source,) = read_inputs(recipes.folder("environment")).sources
    hunts = []
    for row in source.train.rows + source.eval.rows:
        first = (hunt := Treasure(**source.config.workflow.args)).reset(row)
        assert hunt.step(first)[:3] == ("Nothing here.", 0, False)
        steps = [hunt.step(action) for action in row["expert"]]
        assert [step[1:3] for step in steps] == [(0, False), (0, False), (1, True)]
        hunts.append((first, *(step[0] for step in steps)))
    assert len(set(hunts)) == len(hunts)


async def test_a_textarena_game_is_played_to_its_reward_and_leaves_the_global_random_alone(folder):
    secret, before = random.Random(5).randint(1, 20), random.getstate()
    model, args = Parrot(folder, f"[{secret - 1}]", f"[{secret}]"), {"game": "GuessTheNumber-v0"}
    turns = await play(model, {"seed": 5}, environment="textarena", args=args)
    assert outcome(turns) == (2, 1.0, "done") and random.getstate() == before
    assert turns[1].prompt_text.endswith("<s>user\nThe target number is higher.</s>\n<s>assistant\n")
    with pytest.raises(TidemillError, match="Did you mean GuessTheNumber-v0"):
        TextArena("GuessTheNumber").reset({})
