import asyncio
import math
import os
import signal
import threading

import numpy as np
import pytest

from tests.waiting import is_gone, until_async
from tidemill import TidemillError
from tidemill.core.scores import Completion
from tidemill.rewards.config import RewardConfig, RewardPart
from tidemill.rewards.function import RewardFunction
from tidemill.rewards.reward import Reward


def reward_of(name, **options):
    return Reward(RewardConfig(name=name, **{"processes": 1} | options))


async def call(function, response, row):
    return (await RewardFunction(function)([Completion(response)], row))[0]


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [(" hotel(Rome)\n", "hotel(Rome)", 1), ("Hotel(Rome)", "hotel(Rome)", 0), ("42", 42, 1), ("7", "007", 0)],
)
async def test_exact_match_ignores_only_the_space_around(response, answer, reward):
    assert await reward_of("exact_match")(response, {"prompt": "?", "answer": answer}) == (reward, {})


def thought(reasoning, content):
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": []}
    return Completion(f"<think>{reasoning}" + (f"</think>{content}" if content else ""), message=message)


@pytest.mark.parametrize("name", ["exact_match", "number", "math"])
async def test_a_reward_for_the_answer_does_not_read_the_thinking(name):
    group = [thought(r"\boxed{5}, no", "4"), thought(r"\boxed{4}", "5"), thought(r"\boxed{4}", "")]
    assert [score.reward for score in await RewardFunction(name)(group, {"answer": "4"})] == [1, 0, 0]


async def test_other_functions_get_the_whole_text_and_the_parsed_message_if_they_name_it():
    async def reward(function, row, args=None):
        return (await RewardFunction(function, args)([thought("hm", "four")], row))[0].reward

    assert await reward("regex", {}, {"pattern": "^<think>hm</think>four$"}) == 1
    assert await reward(lambda response, **row: response == "<think>hm</think>four" and not row, {}) == 1
    assert await reward(lambda response, message: len(message["reasoning_content"]), {}) == 2
    assert await reward(lambda completions, message: [len(message[0]["content"])], {}) == 4
    assert await reward(lambda response, message: message, {"message": 7}) == 7
    assert await reward(lambda response, message: message, {}, {"message": 8}) == 8
    assert (await call(lambda response, message: len(message["content"]), "abc", {})).reward == 3


async def test_a_function_gets_the_columns_that_it_names_or_else_all():
    row = {"prompt": "?", "answer": 2, "response": "a column of that name"}
    assert (await call(lambda text, answer, weight=3: answer * weight, "x", row)).reward == 6
    assert (await call(lambda response, **columns: len(response) + len(columns), "x", row)).reward == 3
    assert (await call(lambda response, /, **columns: len(columns["response"]), "x", row)).reward == 21
    assert RewardFunction(lambda response, answer, *, level, weight=1, **_: 0).required_columns == ["answer", "level"]


@pytest.mark.parametrize(
    ("result", "score"),
    [
        (True, (1, {})),
        (np.float32(0.5), (0.5, {})),
        (None, (None, {})),
        ({"a": 1, "b": 0.5, "c": None}, (1.5, {"a": 1, "b": 0.5})),
        ({"reward": 1, "length": 40}, (1, {"length": 40})),
    ],
)
async def test_what_a_function_returns_becomes_a_reward_and_its_parts(result, score):
    assert await call(lambda response: result, "", {}) == score


@pytest.mark.parametrize("result", ["1", math.nan, [1.0], {"a": math.inf}])
async def test_anything_else_is_an_error(result):
    with pytest.raises(TidemillError, match="finite number"):
        await call(lambda response: result, "", {})


def timed_by_signal(response, answer):
    """As some maths graders do, it gives 0 for any error of its own."""
    try:
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        return float(response == answer)
    except ValueError:
        return 0.0


async def timed_by_signal_async(response, answer):
    return timed_by_signal(response, answer)


@pytest.mark.parametrize("function", [timed_by_signal, timed_by_signal_async])
async def test_a_grader_that_uses_signals_scores_a_right_answer_from_any_thread(function):
    assert await asyncio.to_thread(timed_by_signal, "4", "4") == 0
    score = await asyncio.to_thread(asyncio.run, reward_of(function)("4", {"answer": "4"}))
    assert score.reward == 1


def as_told(response, log=None):
    if response == "raise":
        raise KeyError("as told")
    if response == "crash":
        os._exit(3)
    if response == "hang":
        log.write_text(f"{os.getpid()}\n")
        threading.Event().wait()
    return 1


async def test_a_function_that_raises_or_crashes_is_an_error_for_that_answer_alone():
    reward = reward_of(as_told)
    raised, crashed, fine = await asyncio.gather(
        *(reward(r, {}) for r in ("raise", "crash", "")), return_exceptions=True
    )
    assert 'raise KeyError("as told")' in str(raised)
    assert "function.py" not in str(raised)
    assert "exit status 3" in str(crashed)
    assert fine.reward == 1


async def test_a_function_that_hangs_is_killed_when_its_call_is_cancelled(tmp_path):
    reward, log = reward_of(as_told, processes=2), tmp_path / "pid"
    hanging = asyncio.create_task(reward("hang", {"log": log}))
    pid = int(await until_async(lambda: log.exists() and log.read_text()))
    assert (await reward("", {})).reward == 1
    hanging.cancel()
    await until_async(lambda: is_gone(pid))


async def test_calls_of_an_async_function_overlap():
    arrived = []

    async def meet(response):
        arrived.append(response)
        while len(arrived) < 20:
            await asyncio.sleep(0.001)
        return len(arrived)

    reward = reward_of(meet)
    scores = await asyncio.wait_for(asyncio.gather(*(reward("", {}) for _ in range(20))), 60)
    assert {score.reward for score in scores} == {20}


def test_calls_from_different_event_loops_share_their_graders():
    reward = reward_of(lambda response: os.getpid(), processes=2)
    assert len({asyncio.run(reward("", {})).reward for _ in range(3)}) == 1


def answers(*texts):
    return [Completion(text, list(range(1, 1 + len(text)))) for text in texts]


async def test_a_function_in_trls_form_gets_the_whole_group_as_trl_would_give_it():
    def ranks(prompts, completions, completion_ids, level, **kwargs):
        assert (prompts, level, kwargs["answer"], completion_ids) == (["?"] * 2, [3] * 2, ["a"] * 2, [[1], [1, 2]])
        assert set(kwargs) == {"answer", "trainer_state", "log_metric", "log_extra"}
        return np.argsort(completions)

    async def of_chats(completions, **kwargs):
        return [None, len(completions[1][0]["content"])]

    row = {"prompt": "?", "answer": "a", "level": 3}
    assert await reward_of(ranks).score(answers("z", "ab"), row) == [(1, {}), (0, {})]
    chat = {"prompt": [{"role": "user", "content": "?"}]}
    assert await reward_of(of_chats).score(answers("z", "ab"), chat) == [(None, {}), (2, {})]
    assert RewardFunction(ranks).required_columns == ["level"]
    with pytest.raises(TidemillError, match="a reward for each of the 2"):
        await reward_of(lambda completions: [1]).score(answers("z", "ab"), row)


async def test_parts_are_weighed_and_each_is_reported_as_it_was():
    parts = {
        "right": RewardPart(name="number", weight=2),
        "format": RewardPart(name="regex", weight=0.5, args={"pattern": "^So"}),
        "own": RewardPart(name=lambda response: {"a": 1, "b": 2} if "!" in response else None, weight=-1),
    }
    assert await Reward(RewardConfig(parts=parts)).score(answers("So 4", "4!"), {"answer": 4}) == [
        (2.5, {"right": 1, "format": 1}),
        (-1, {"right": 1, "format": 0, "own": 3, "own/a": 1, "own/b": 2}),
    ]
    assert await Reward(RewardConfig(parts={"own": parts["own"]}))("", {}) == (None, {})


async def test_math_verify_scores_a_right_answer_from_any_thread():
    score = await asyncio.to_thread(asyncio.run, reward_of("math")(r"It is $\boxed{0.5}$.", {"answer": r"\frac{1}{2}"}))
    assert score.reward == 1
