"""A function that hangs on one answer costs that answer, and no other."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.waiting import is_gone, until_async
from tidemill import TidemillError
from tidemill.core.process import clock
from tidemill.core.scores import Completion
from tidemill.rewards import pool
from tidemill.rewards.config import RewardConfig, RewardPart
from tidemill.rewards.reward import Reward

pytestmark = pytest.mark.slow

LIMIT_S = 1.0


async def scores(answers, row=None, **options):
    reward = Reward(RewardConfig(**{"timeout_s": LIMIT_S, "timeout_reward": -1, "processes": 1} | options))
    return await reward.score([*map(Completion, answers)], row or {})


async def rewards(answers, row=None, **options):
    return [score.reward for score in await scores(answers, row, **options)]


async def test_the_process_is_ended_with_its_children_and_those_that_waited_are_scored(tmp_path):
    def score(response, pids):
        if response == "hang":
            sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
            children = [subprocess.Popen(sleep, start_new_session=is_apart) for is_apart in (False, True)]
            pids.write_text(" ".join(str(each) for each in [os.getpid(), *(c.pid for c in children)]))
            children[0].wait()
        return len(response)

    parts = {"own": RewardPart(name=score, weight=2), "same": RewardPart(name="exact_match")}
    found = await scores(["a", "hang", "abc"], {"pids": tmp_path / "pids", "answer": "hang"}, parts=parts)
    assert found == [
        (2, {"own": 1, "same": 0, "reward_timed_out": 0}),
        (-1, {"same": 1, "reward_timed_out": 1}),
        (6, {"own": 3, "same": 0, "reward_timed_out": 0}),
    ]
    await until_async(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


async def test_the_clock_leaves_out_imports_also_those_within_the_function(tmp_path):
    (tmp_path / "reward.py").write_text(
        "import sys, time\n"
        "if sys.argv[0].endswith('grader.py'):\n    time.sleep(1.1)\n"
        "def score(response):\n    for part in range(6):\n        __import__(f'part_{part}')\n    return 1\n"
    )
    for part in range(6):
        (tmp_path / f"part_{part}.py").write_text("import time\ntime.sleep(0.2)\n")
    assert await rewards(["a"], name=f"{tmp_path}/reward.py:score") == [1]


async def test_answers_that_share_an_async_grader_keep_their_rewards():
    async def score(response, ballast):
        await asyncio.sleep(600 if response == "waits" else 0)
        if response == "blocks":
            re.fullmatch("(a+)+", "a" * 60 + "b")  # which holds the GIL, so that the grader reads no further call
        return len(response)

    answers, row = ["a", "waits", "blocks", "abc", "ab"], {"ballast": "x" * 2**20}
    assert await rewards(answers, row, name=score, processes=2) == [1, -1, -1, 3, 2]


async def test_a_function_of_a_whole_group_scores_the_other_answers_together():
    def score(completions, **_):
        time.sleep(600 * ("hang" in completions))
        return [len(each) / (len(completions) - 1) for each in completions]

    assert await rewards(["ab", "hang", "abcd"], name=score, timeout_s=LIMIT_S / 2) == [2, -1, 4]


async def test_an_error_is_still_no_score():
    with pytest.raises(TidemillError, match="ZeroDivisionError"):
        await rewards(["a"], name=lambda response: 1 / 0)


async def test_a_call_that_stops_its_process_costs_its_neighbours_nothing(monkeypatch):
    for module, name in [(clock, "FROZEN_S"), (clock, "WAKING_S"), (pool, "_LOOK_S")]:
        monkeypatch.setattr(module, name, 0.1)
    monkeypatch.setattr(pool, "_MOST_FREEZES", 3)

    async def score(response):
        if response == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        await asyncio.sleep(0.2)
        return 1

    reward = Reward(RewardConfig(name=score, processes=1))
    calls = (reward.score([Completion(each)], {}) for each in ("stop", "fine"))
    culprit, neighbour = await asyncio.gather(*calls, return_exceptions=True)
    assert "freezes again and again" in str(culprit) and neighbour[0].reward == 1


async def test_a_process_that_runs_between_its_stops_has_not_frozen(monkeypatch):
    for module, name in [(clock, "FROZEN_S"), (clock, "WAKING_S"), (pool, "_LOOK_S")]:
        monkeypatch.setattr(module, name, 0.01)
    monkeypatch.setattr(pool, "frozen_cpu_s", lambda _: time.monotonic())  # stopped at every look, with more CPU time
    assert await rewards(["a"], name=lambda response: time.sleep(0.1) or 7, timeout_s=60) == [7]
