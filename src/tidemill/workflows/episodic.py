"""What environments and agents have in common: a task's runs as episodes side by side, each with its ending.

An error in the user's code is never scored. Its run has no reward, and keeps the traceback. If every run has one, or it
comes before the first turn, the attempt fails. With `error_reward`, the user has said that it is the model's doing.
"""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tidemill.core.errors import RunError, TidemillError
from tidemill.core.experience import Experience, Message
from tidemill.core.scores import Score
from tidemill.core.user_code import user_traceback
from tidemill.core.waiting import cancel
from tidemill.workflows.config import WorkflowConfig
from tidemill.workflows.curricula import share_of
from tidemill.workflows.episode import Ending, Episode, Limits, OutOfRoom
from tidemill.workflows.workflow import Workflow


@dataclass(frozen=True)
class Rules:
    """These workflows' one argument, as `rules`."""

    config: WorkflowConfig
    messages: list[Message]
    """Those that come before every prompt."""
    steps_done: int | None
    """None in an evaluation."""
    demonstrates: bool = False
    """The expert's turns are to be learnt, and the policy plays none."""


@dataclass
class Standing:
    """What a run has earned if it ends now."""

    score: Score
    ending: Ending = "done"
    answer: str | None = None
    """For the config's reward to add its score of."""


class Episodic(Workflow, ABC):
    is_async = can_repeat = True

    @property
    def rules(self) -> Rules:
        return self.task.workflow_args["rules"]

    @abstractmethod
    async def play(self, episode: Episode, standing: Standing, replayed: list[str]) -> None:
        """One run, after the `replayed` actions. A limit may end it at any turn, so keep `standing` up to date."""

    async def run_async(self) -> list[Experience]:
        numbers = range(self.run_id_base, self.run_id_base + self.repeat_times)
        playing = [asyncio.create_task(self._run(number)) for number in numbers]
        try:
            runs = await asyncio.gather(*playing)
        finally:
            await cancel(playing)
        if not (runs := [turns for turns in runs if turns]):
            raise RunError("No turn has ended within workflow.max_episode_s.")
        if self.rules.config.error_reward is None and all("error" in turns[-1].info for turns in runs):
            raise RunError(runs[0][-1].info["error"])
        return [turn for turns in runs for turn in turns]

    async def _run(self, number: int) -> list[Experience]:
        config, expert = self.rules.config, self.task.raw_task.get("expert")
        replayed, turns = share_of(config, self.rules.steps_done, len(expert) if isinstance(expert, list) else 0)
        limits = Limits(turns, self.task.rollout_args.get("max_new_tokens", 256), config.max_episode_tokens)
        episode, standing = Episode(self.model._for_run(number), limits), Standing(Score(config.unfinished_reward, {}))
        info = {}
        try:
            async with asyncio.timeout(config.max_episode_s) as clock:
                await self.play(episode, standing, expert[:replayed] if isinstance(expert, list) else [])
        except OutOfRoom:
            pass
        except TidemillError:
            raise
        except Exception as error:
            if not episode.turns and clock.expired():
                return []
            if not episode.turns:
                raise
            if clock.expired():
                standing.ending = "time"
            else:
                standing, episode.ending = Standing(Score(config.error_reward, {}), "error"), None
                info["error"] = user_traceback(error)
        if not (played := sorted(episode.turns, key=lambda turn: turn.eid.step)):
            raise RunError("The episode has ended without asking the model anything.")
        if standing.answer is not None and self.task.reward_fn:  # with the clock stopped
            reward, parts = await self.task.reward_fn(standing.answer, self.task.raw_task)
            total = None if reward is None else reward + (standing.score.reward or 0.0)
            standing.score = Score(total, standing.score.parts | parts)
        for turn in played:
            turn.eid.run = number
        last = played[-1]
        last.reward, last.metrics = standing.score
        last.info |= info | {"ending": episode.ending or standing.ending}
        return played
