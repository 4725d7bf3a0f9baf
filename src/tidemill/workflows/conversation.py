"""The workflow of environments and tools: Tidemill runs the conversation.

A reply that calls tools gets their results. Any other is the environment's action, or with no environment the answer.
"""

from contextlib import AsyncExitStack
from typing import Any

from tidemill.core.errors import InputError, TaskDropped
from tidemill.core.experience import Message
from tidemill.core.scores import Score
from tidemill.workflows.api.openai_format import call_id
from tidemill.workflows.environment import Environment
from tidemill.workflows.episode import Episode, LimitReached
from tidemill.workflows.episodic import EpisodeResult, EpisodeWorkflow
from tidemill.workflows.tool_calls import read_reply
from tidemill.workflows.tools import Toolbox


class ConversationWorkflow(EpisodeWorkflow):
    async def play(self, episode: Episode, result: EpisodeResult, replayed: list[str]) -> None:
        settings, task = self.settings, self.task
        async with AsyncExitStack() as stack:
            environment, observed = None, []
            if settings.config.environment:
                opened = Environment.open(settings.config, self.auxiliary_models or [])
                environment = await stack.enter_async_context(opened)
                observed, result.score = await environment.reset(task.raw_task, task.seed), Score(0.0, {})
            tools = Toolbox([*settings.config.tools, *(environment.tools if environment else [])])
            chat = opening(task.messages or settings.messages, observed)
            options: dict[str, Any] = {"tools": tools.schemas} if tools.schemas else {}
            script = task.raw_task["expert"] if settings.demonstrates else replayed

            while not (settings.demonstrates and episode.turn == len(script)):
                if episode.turn >= len(script):
                    text = (await episode.ask(chat, **options))[0].response_text or ""
                    if episode.ending:
                        raise LimitReached
                elif settings.demonstrates:
                    await episode.demonstrate(chat, text := script[episode.turn], **options)
                else:
                    text, episode.turn = script[episode.turn], episode.turn + 1
                chat.append({"role": "assistant", "content": text})
                if not (following := await self._react(text, episode.turn - 1, tools, environment, result)):
                    break
                chat += map(_encodable, following)

            if not episode.turns:
                raise TaskDropped(
                    f"the episode has ended after {episode.turn} of the expert's actions, in their replay"
                )
            result.score = result.score if environment else Score(None, {})
            result.answer = None if settings.demonstrates else text

    async def _react(
        self, text: str, turn: int, tools: Toolbox, environment: Environment | None, result: EpisodeResult
    ) -> list[Message]:
        """Returns the messages that follow the model's reply, or none if the episode is over."""
        if tools.schemas:
            reply = read_reply(text, self.settings.config.tool_parser, tools.schemas)
            if reply.error:
                return [_tool_message(turn, 0, "", f"Error: {reply.error}")]
            if reply.calls:  # in order, since a call may depend on the one before
                return [_tool_message(turn, i, call.name, await tools.use(call)) for i, call in enumerate(reply.calls)]
        if not environment:
            return []
        step = await environment.step(text)
        result.score = Score((result.score.reward or 0.0) + step.reward, result.score.parts | step.metrics)
        if step.is_truncated and not step.is_done:
            result.ending = "turns"
        return step.messages


def opening(before: list[Message], observed: list[Message]) -> list[Message]:
    """A prompt and the first observation become one message, since many templates refuse two of the user's in a row."""
    chat = [*before, *map(_encodable, observed)]
    if before and observed and before[-1]["role"] == observed[0]["role"] == "user":
        first, second = chat[len(before) - 1 : len(before) + 1]
        chat[len(before) - 1 : len(before) + 1] = [first | {"content": f"{first['content']}\n\n{second['content']}"}]
    if not chat:
        raise InputError("There is nothing to ask: the row has no prompt, and reset has returned no observation.")
    return chat


def _tool_message(turn: int, index: int, name: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id(turn, index), "name": name, "content": content}


def _encodable(message: Message) -> Message:
    """Python's text can hold what UTF-8 can't, as from a file's name, and a tokenizer refuses that."""
    return message | {"content": message["content"].encode(errors="replace").decode()}
