"""A run's reward, as workflows call it: a weighted sum of functions. A failure is an error, and never a score."""

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle

from tidemill.chat.turns import SampledTurns
from tidemill.core.errors import UserCodeError
from tidemill.core.scores import Completion, Score
from tidemill.rewards import pool
from tidemill.rewards.builtin import IN_PROCESS
from tidemill.rewards.config import RewardConfig, RewardPart
from tidemill.rewards.function import NO_RUN, Call, Context, RewardFunction

Result = TypeVar("Result")
Grade = Callable[[bytes, int, int, Call], Awaitable[list[Score]]]
"""Calls a user's function, as `pool.grade` does."""

# How many calls of an async function one grader overlaps.
_ASYNC_CALLS = 256


@dataclass(frozen=True)
class _Term:
    weight: float
    pickled: bytes
    takes_lists: bool
    processes: int
    """How many graders it may have, or 0 if the function runs in the runner's own process."""
    calls_per_grader: int

    async def score(
        self, completions: list[Completion], row: dict[str, Any], context: Context, grade: Grade
    ) -> list[Score]:
        if not self.processes:
            return await RewardFunction(*cloudpickle.loads(self.pickled))(completions, row, context)
        groups = [completions] if self.takes_lists else [[completion] for completion in completions]
        results = await _all(self._grade(grade, (group, row, context)) for group in groups)
        return [score for scores in results for score in scores]

    async def _grade(self, grade: Grade, call: Call) -> list[Score]:
        try:
            return await grade(self.pickled, self.processes, self.calls_per_grader, call)
        except UserCodeError as error:
            error.responses = [each.text for each in call[0]]
            raise


class Reward:
    """It is small and picklable, since it travels with every task."""

    def __init__(self, config: RewardConfig) -> None:
        self._terms = [_term(part, config.processes) for part in config.by_key().values()]
        self._labels = list(config.parts)
        self._context = NO_RUN
        self.turns = SampledTurns()
        """The replies that the workflow has had. Text that is one of them is scored with that reply's parts."""
        self.grade: Grade = pool.grade

    def with_context(self, context: Context) -> "Reward":
        reward = copy.copy(self)
        reward._context = context
        return reward

    async def __call__(self, response: str, row: Mapping[str, Any]) -> Score:
        return (await self.score([Completion(response, message=self.turns.message_of(response))], row))[0]

    async def score(self, completions: list[Completion], row: Mapping[str, Any]) -> list[Score]:
        """Scores a group's completions. A function that takes lists gets them all in one call."""
        if not completions:
            return []
        by_term = await _all(term.score(completions, dict(row), self._context, self.grade) for term in self._terms)
        return [self._sum(scores) for scores in zip(*by_term, strict=True)] if self._labels else by_term[0]

    def _sum(self, scores: Sequence[Score]) -> Score:
        """A part that declines to judge adds nothing."""
        weighted, parts = [], dict[str, float]()
        for label, term, score in zip(self._labels, self._terms, scores, strict=True):
            parts |= {f"{label}/{name}": value for name, value in score.parts.items()}
            if score.reward is not None:
                weighted.append(term.weight * score.reward)
                parts[label] = score.reward
        return Score(math.fsum(weighted) if weighted else None, parts)


def _term(part: RewardPart, processes: int) -> _Term:
    function = RewardFunction(part.name, part.args)
    graders = (0, 0) if part.name in IN_PROCESS else (1, _ASYNC_CALLS) if function.is_async else (processes, 1)
    return _Term(part.weight, cloudpickle.dumps((part.name, part.args)), function.takes_lists, *graders)


async def _all(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Every call runs to its end before a failure is raised: cancelling one would cost a grader process."""
    results: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
