"""The workflow of environments and tools: Tidemill runs the conversation.

A reply that calls tools gets their results. Any other is the environment's action, or else the answer.
"""

import asyncio
import copy
from contextvars import ContextVar
from typing import Any, NamedTuple

from tidemill.chat.messages import call_id, calls_of
from tidemill.core.errors import TaskDropped
from tidemill.core.experience import Experience, Message
from tidemill.core.scores import Completion, Score
from tidemill.workflows.calling import on_one_thread
from tidemill.workflows.environments.base import Environment, StepResult, encodable_message
from tidemill.workflows.environments.loading import new_environment
from tidemill.workflows.environments.trl import TrlEnvironment
from tidemill.workflows.episode import Episode, LimitReached, recorded_observation
from tidemill.workflows.episodic import EpisodeResult, EpisodeWorkflow
from tidemill.workflows.tools.configured import configured_tools
from tidemill.workflows.tools.toolbox import Tool, Toolbox

_PREPARED = ContextVar[tuple[Environment, list[Tool]]]("prepared")


class _Reply(NamedTuple):
    text: str
    message: Message
    call_error: str | None
    info: dict[str, Any]
    """Its turn's, for the record."""


class ConversationWorkflow(EpisodeWorkflow):
    async def _rollout(self, number: int) -> tuple[list[Experience], Completion | None]:
        """Waiting for a server takes none of the episode's time, or a busy machine would lower the rewards."""
        async with configured_tools(self.settings.config) as tools:
            environment = new_environment(self.settings.config, self.auxiliary_models or [])
            await environment.prepare()
            _PREPARED.set((environment, tools))  # each rollout is a task, with its own context
            return await super()._rollout(number)

    async def play(self, episode: Episode, result: EpisodeResult, replayed: list[str]) -> None:
        (environment, tools), task = _PREPARED.get(), self.task
        with on_one_thread():
            try:
                chat = await environment.reset(task.messages or self.settings.messages, task.raw_task, task.seed)
                if self.settings.config.environment:
                    result.score = Score(None if isinstance(environment, TrlEnvironment) else 0.0, {})
                await self._converse(episode, result, replayed, chat, environment, await environment.toolbox(tools))
            finally:
                await environment.close()

    async def _converse(
        self,
        episode: Episode,
        result: EpisodeResult,
        replayed: list[str],
        chat: list[Message],
        environment: Environment,
        tools: Toolbox,
    ) -> None:
        settings, transcript = self.settings, list[Message]()
        script = self.task.raw_task["expert"] if settings.demonstrates else replayed
        answer: Completion | None = None
        while not (settings.demonstrates and episode.turn == len(script)):
            reply = await self._reply(episode, chat, script, {"tools": tools.schemas} if tools.schemas else {})
            transcript.append(reply.message)
            if not settings.demonstrates:
                answer = Completion(reply.text, None, reply.message, transcript if tools.schemas else None)
                if isinstance(environment, TrlEnvironment):  # TRL scores an episode however it ends
                    result.answer = answer = answer._replace(environment=environment)
            if episode.ending:
                raise LimitReached
            if not (following := await self._react(reply, tools, environment, result)):
                break
            transcript += following
            chat += [{"role": "assistant", "content": reply.text}, *map(encodable_message, following)]

        if not episode.turns:
            raise TaskDropped(f"the episode has ended after {episode.turn} of the expert's actions, in their replay")
        result.score = result.score if settings.config.environment else Score(None, {})
        result.answer = answer

    async def _reply(self, episode: Episode, chat: list[Message], script: list[str], options: dict[str, Any]) -> _Reply:
        """The script's next action, or after its last the model's."""
        if episode.turn >= len(script):
            (turn,) = await episode.ask(chat, **options)
            text = turn.response_text or ""
        elif self.settings.demonstrates:
            turn = await episode.demonstrate(chat, text := script[episode.turn], **options)
        else:
            return _Reply(text := script[episode.turn], *await episode.replay(chat, text, **options), {})
        assert turn.message
        return _Reply(text, turn.message, turn.info.get("call_error"), turn.info)

    async def _react(
        self, reply: _Reply, tools: Toolbox, environment: Environment, result: EpisodeResult
    ) -> list[Message]:
        """Returns the messages that follow the model's reply, or none if the episode is over."""
        if reply.call_error:
            return [_tool_message(call_id(0, 0), "", f"Error: {reply.call_error}")]
        if not (calls := reply.message["tool_calls"]):
            step = await environment.step(reply.text, reply.message)
            return step.messages if step and _goes_on(step, reply, result) else []
        results = []
        for each, call in zip(calls, calls_of(reply.message), strict=True):  # in order: one may depend on the last
            results.append(_tool_message(each["id"], call.name, await tools.use(copy.deepcopy(call))))
            if (step := environment.step_of_call()) and not _goes_on(step._replace(messages=results), reply, result):
                return []
        return results

    async def _score(self, answered: list[tuple[list[Experience], Completion]]) -> None:
        """A TRL environment is one more reward, after the others. The sum is of those that have given a number.

        Without a judge's verdict, there is none.
        """
        environments: list[TrlEnvironment] = [answer.environment for _, answer in answered if answer.environment]
        if not environments:
            return await super()._score(answered)
        if self.task.reward_fn:
            await super()._score(
                [(turns, each._replace(environment=await each.environment.copy())) for turns, each in answered]
            )
        scores = await asyncio.gather(*(each.score() for each in environments))
        for (turns, _), environment, score in zip(answered, environments, scores, strict=True):
            last = turns[-1]
            lacks_verdict = last.reward is None and getattr(self.task.reward_fn, "has_judge", False)
            if score.reward is not None and not lacks_verdict:
                last.reward, last.metrics = score.reward + (last.reward or 0.0), last.metrics | score.parts
            if last.info["ending"] != "time":  # at which one of its methods may have been cut short
                environment.release()
        return None


def _goes_on(step: StepResult, reply: _Reply, result: EpisodeResult) -> bool:
    """Records the step, and says whether the episode has more."""
    result.score = Score((result.score.reward or 0.0) + step.reward, result.score.parts | step.metrics())
    reply.info.update(turn_reward=reply.info.get("turn_reward", 0.0) + step.reward, step_info=step.recorded_info())
    if step.is_done or step.is_truncated:
        reply.info["final_observation"] = recorded_observation(step.messages)
        result.ending = "done" if step.is_done else "turns"
    return not (step.is_done or step.is_truncated)


def _tool_message(identifier: str, name: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": identifier, "name": name, "content": content}
