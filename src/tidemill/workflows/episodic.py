"""What environments and agents have in common: a task's rollouts as concurrent episodes, each with its ending.

An error in the user's code is never scored. Its rollout has no reward, and keeps the traceback. If every rollout has an
error, or one comes before the first turn, the attempt fails. With `error_reward`, errors count as the model's doing.
"""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tidemill.chat.messages import split_thinking
from tidemill.core.errors import RunError, TidemillError
from tidemill.core.experience import Experience, Message
from tidemill.core.process import clock
from tidemill.core.process.waiting import cancel
from tidemill.core.scores import Completion, Conversation, Score
from tidemill.core.user_code import user_traceback
from tidemill.workflows.config import WorkflowConfig
from tidemill.workflows.episode import Ending, Episode, EpisodeLimits, LimitReached
from tidemill.workflows.finished import Played
from tidemill.workflows.workflow import Workflow


@dataclass(frozen=True)
class EpisodeSettings:
    """The one argument of these workflows, in `workflow_args`."""

    config: WorkflowConfig
    messages: list[Message]
    """The messages that come before every prompt."""
    steps_done: int | None
    """The training steps so far, or None in an evaluation."""
    demonstrates: bool = False
    """Whether the expert's turns are to be learnt, in which case the policy plays none."""

    def curriculum(self, expert_turns: int) -> tuple[int, int]:
        """How many of the expert's actions to replay first, and the turn limit with those (TCOD, arXiv 2604.24005)."""
        config = self.config
        if self.steps_done is None or config.curriculum == "none":
            return 0, config.max_turns
        stage = self.steps_done // config.stage_steps
        if config.curriculum == "forward":
            return 0, min(config.max_turns, 1 + stage)
        return max(0, expert_turns - 1 - stage), config.max_turns


@dataclass
class EpisodeResult:
    """An episode's score and ending, if it ends now."""

    score: Score
    ending: Ending = "done"
    answer: Completion | None = None
    """The final answer. The config's reward scores it, and that is added to `score`."""


class EpisodeWorkflow(Workflow, ABC):
    is_async = can_repeat = True

    @property
    def settings(self) -> EpisodeSettings:
        return self.task.workflow_args["settings"]

    @abstractmethod
    async def play(self, episode: Episode, result: EpisodeResult, replayed: list[str]) -> None:
        """Play one episode after the `replayed` actions. A limit may end it at any turn, so keep `result` current."""

    async def run_async(self) -> list[Experience]:
        numbers = range(self.run_id_base, self.run_id_base + self.repeat_times)
        playing = [asyncio.create_task(self._rollout_once(number)) for number in numbers]
        try:
            played = await asyncio.gather(*playing)
        finally:
            await cancel(playing)
        await self._score([(turns, answer) for turns, answer in played if answer])
        if not (rollouts := [turns for turns, _ in played if turns]):
            raise RunError("No turn has ended within workflow.max_episode_s.")
        if self.settings.config.error_reward is None and all("error" in turns[-1].info for turns in rollouts):
            raise RunError(rollouts[0][-1].info["error"])
        return [turn for turns in rollouts for turn in turns]

    async def _score(self, answered: list[tuple[list[Experience], Completion]]) -> None:
        """Add the config's reward to each episode's own. This doesn't count towards `max_episode_s`."""
        reward: Any = self.task.reward_fn  # a `Reward`, which can score a whole group at once
        if not (reward and answered):
            return
        group = [answer._replace(tokens=_after_first_prompt(turns)) for turns, answer in answered]
        scores = await reward.score(group, self.task.raw_task, [_conversation(*each) for each in answered])
        for (turns, _), score in zip(answered, scores, strict=True):
            last = turns[-1]
            last.reward = None if score.reward is None else score.reward + (last.reward or 0.0)
            last.metrics = last.metrics | score.parts
            _add_feedback(last, score)

    async def _rollout_once(self, number: int) -> Played:
        """Across the deaths of a run, where its journal can hold the episode."""
        if self._finished and (played := self._finished.earlier(number)):
            return played
        started, played = clock.now(), await self._rollout(number)
        if self._finished:
            self._finished.keep(number, played, clock.now() - started)
        return played

    async def _rollout(self, number: int) -> Played:
        config, expert = self.settings.config, self.task.raw_task.get("expert")
        expert = expert if isinstance(expert, list) else []
        replayed, turns = self.settings.curriculum(len(expert))
        limits = EpisodeLimits(turns, self.task.rollout_args.get("max_new_tokens", 256), config.max_episode_tokens)
        episode = Episode(self.model._for_rollout(number), limits)
        result, info = EpisodeResult(Score(config.unfinished_reward, {})), {}
        try:
            async with asyncio.timeout(config.max_episode_s) as limit:
                await self.play(episode, result, expert[:replayed])
        except LimitReached:
            pass
        except TidemillError:
            raise
        except Exception as error:
            if not episode.turns and limit.expired():
                return [], None
            if not episode.turns:
                raise
            if limit.expired():
                result.ending = "time"
            else:
                result, episode.ending = EpisodeResult(Score(config.error_reward, {}), "error"), None
                info["error"] = user_traceback(error)
        if not (played := sorted(episode.turns, key=lambda turn: turn.eid.step)):
            raise RunError("The episode has ended without asking the model anything.")
        for turn in played:
            turn.eid.run = number
        last = played[-1]
        last.reward, last.metrics = result.score.reward, last.metrics | result.score.parts
        last.info |= info | {"ending": episode.ending or result.ending}
        _add_feedback(last, result.score)
        return played, result.answer


def _add_feedback(turn: Experience, score: Score) -> None:
    if score.feedback:
        turn.info["feedback"] = "\n\n".join(filter(None, [turn.info.get("feedback"), score.feedback]))


def _conversation(turns: list[Experience], answer: Completion) -> Conversation:
    """It ends with the answer, which an agent may have put together from its turns."""
    rest: list[Message] = []
    for earlier, turn in zip([turns[0], *turns], turns, strict=False):
        rest += (turn._added_messages or []) if turn.eid.step != earlier.eid.step else []
        rest.append(turn.message or {"role": "assistant", "content": turn.response_text or ""})
    if answer.text.strip() not in ("", rest[-1]["content"].strip(), (turns[-1].response_text or "").strip()):
        rest.append({"role": "assistant", "content": split_thinking(answer.text)[1]})
    return Conversation(turns[0]._added_messages or [], rest)


def _after_first_prompt(turns: list[Experience]) -> list[int]:
    """As in TRL, with what lies between the turns. Where the template has rewritten a turn, only what was sampled."""
    first, last = turns[0].tokens, turns[-1].tokens
    if last[: len(first)].equal(first):
        return last[turns[0].prompt_length :].tolist()
    return [token for turn in turns for token in turn.tokens[turn.prompt_length :].tolist()]
