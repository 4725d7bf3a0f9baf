"""A run's reward, as workflows call it: a weighted sum of functions. A failure is an error, and never a score."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import cloudpickle

from tidemill.chat.turns import SampledTurns
from tidemill.core.errors import UserCodeError
from tidemill.core.scores import TIMED_OUT, Completion, Conversation, Score, sum_of_parts
from tidemill.rewards import pool
from tidemill.rewards.builtin import IN_PROCESS
from tidemill.rewards.builtin.judge import Judge, judge
from tidemill.rewards.config import RewardConfig, RewardPart
from tidemill.rewards.function import NO_RUN, Call, Context, RewardFunction, message_of

if TYPE_CHECKING:
    from tidemill.serving.wrapper import ModelWrapper

Result = TypeVar("Result")
Grade = Callable[[bytes, int, int, Call, float | None], Awaitable[list[Score] | None]]
"""Calls a user's function, as `pool.grade` does."""

# How many calls of an async function one grader overlaps.
_ASYNC_CALLS = 256


@dataclass(frozen=True)
class _Function:
    """One that runs in graders. In place of a score, it gives None for an answer on which it has timed out."""

    pickled: bytes
    takes_lists: bool
    is_async: bool
    processes: int
    timeout_s: float | None

    async def score(self, call: Call, grade: Grade) -> Sequence[Score | None]:
        completions, row, context = call
        groups = [completions] if self.takes_lists else [[completion] for completion in completions]
        results = await _all(self._score_group(grade, (group, row, context)) for group in groups)
        return [score for scores in results for score in scores]

    async def _score_group(self, grade: Grade, call: Call) -> Sequence[Score | None]:
        """An answer has timed out only if it has done so alone, in a grader with no other call."""
        group, row, context = call
        if scores := await self._grade(grade, call, is_shared=self.is_async):
            return scores
        if len(group) == 1:
            return (self.is_async and await self._grade(grade, call)) or [None]
        # A function that compares answers may fail on one alone, and its scores are then of no use.
        alone = await asyncio.gather(
            *(self._grade(grade, ([each], row, context)) for each in group), return_exceptions=True
        )
        rest = [each for each, its in zip(group, alone, strict=True) if its is not None]
        if (scores := await self._grade(grade, (rest, row, context)) if rest else []) is None:
            raise UserCodeError("The reward function has reached reward.timeout_s on a group, but on no answer alone.")
        return [None if its is None else scores.pop(0) for its in alone]

    async def _grade(self, grade: Grade, call: Call, *, is_shared: bool = False) -> list[Score] | None:
        graders = (1, _ASYNC_CALLS) if is_shared else (self.processes, 1)
        try:
            return await grade(self.pickled, *graders, call, self.timeout_s and self.timeout_s * len(call[0]))
        except UserCodeError as error:
            error.responses = [each.text for each in call[0]]
            raise


_Term = _Function | RewardPart | Judge
"""A `RewardPart` is a built-in function that runs in the runner's own process."""


class Reward:
    """It is small and picklable, since it travels with every task."""

    def __init__(self, config: RewardConfig) -> None:
        self._terms = [_term(part, config) for part in config.by_key().values()]
        self._weights = {label: part.weight for label, part in config.parts.items()}
        self._timeout_reward = None if config.timeout_s is None else config.timeout_reward
        self._context = NO_RUN
        self.turns = SampledTurns()
        """The replies that the workflow has had. Text that is one of them is scored with that reply's parts."""
        self.grade: Grade = pool.grade
        self.auxiliary: Sequence[ModelWrapper] = ()
        self.scored: list[tuple[str, Score]] = []
        """The texts that the workflow has called it with."""

    def with_context(self, context: Context) -> "Reward":
        reward = copy.copy(self)
        reward._context = context
        return reward

    async def __call__(self, response: str, row: Mapping[str, Any]) -> Score:
        (score,) = await self.score([Completion(response, message=self.turns.message_of(response))], row)
        self.scored.append((response, score))
        return score

    @property
    def has_judge(self) -> bool:
        """If so, a reward is None only for lack of a verdict."""
        return any(isinstance(term, Judge) for term in self._terms)

    async def score(
        self, completions: list[Completion], row: Mapping[str, Any], conversations: Sequence[Conversation] = ()
    ) -> list[Score]:
        """Scores a group's completions. A function that takes lists gets them all in one call.

        Without their `conversations`, a judge takes each for an answer to the row's prompt.
        """
        if not completions:
            return []
        by_term = await _all(self._score_term(term, completions, dict(row), conversations) for term in self._terms)
        return [self._total(scores) for scores in zip(*by_term, strict=True)]

    async def _score_term(
        self, term: _Term, completions: list[Completion], row: dict[str, Any], conversations: Sequence[Conversation]
    ) -> Sequence[Score | None]:
        if isinstance(term, _Function):
            return await term.score((completions, row, self._context), self.grade)
        if isinstance(term, RewardPart):
            return await RewardFunction(term.name, term.args)(completions, row, self._context)
        model = self.auxiliary[self._context.auxiliary.index(term.model) if term.model else 0]
        prompt = row.get("prompt") or []
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        conversations = conversations or [Conversation(opening, [message_of(each)]) for each in completions]
        return await _all(term(each, row, model) for each in conversations)

    def _total(self, scores: Sequence[Score | None]) -> Score:
        """If any part has timed out, the whole answer has."""
        known = [Score(None, {}) if score is None else score for score in scores]
        total = self._sum(known) if self._weights else known[0]
        if self._timeout_reward is None:
            return total
        is_late = None in scores
        reward = self._timeout_reward if is_late else total.reward
        return Score(reward, total.parts | {TIMED_OUT: float(is_late)}, total.feedback)

    def _sum(self, scores: Sequence[Score]) -> Score:
        """A function that declines to score adds nothing. Without a judge's verdict, there is no sum."""
        weighted, parts, lacks_verdict = [], dict[str, float](), False
        for (label, weight), term, score in zip(self._weights.items(), self._terms, scores, strict=True):
            parts |= {f"{label}/{name}": value for name, value in score.parts.items()}
            lacks_verdict |= score.reward is None and isinstance(term, Judge)
            if score.reward is not None:
                weighted.append(weight * score.reward)
                parts[label] = score.reward
        feedback = "\n\n".join(score.feedback for score in scores if score.feedback)
        return Score(sum_of_parts(weighted) if weighted and not lacks_verdict else None, parts, feedback)


def _term(part: RewardPart, config: RewardConfig) -> _Term:
    if part.name == "judge":
        return cast(Judge, judge(**part.args))
    function = RewardFunction(part.name, part.args)
    if part.name in IN_PROCESS:
        return part
    pickled = cloudpickle.dumps((part.name, part.args))
    return _Function(pickled, function.takes_lists, function.is_async, config.processes, config.timeout_s)


async def _all(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Every call runs to its end before a failure is raised: cancelling one would cost a grader process."""
    results: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
