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
from tidemill.workflows.episode import Episode, OutOfRoom
from tidemill.workflows.episodic import Episodic, Standing
from tidemill.workflows.tool_calls import read_reply
from tidemill.workflows.tools import Toolbox


class Conversations(Episodic):
    async def play(self, episode: Episode, standing: Standing, replayed: list[str]) -> None:
        rules, task = self.rules, self.task
        async with AsyncExitStack() as stack:
            environment, observed = None, []
            if rules.config.environment:
                opened = Environment.open(rules.config, self.auxiliary_models or [])
                environment = await stack.enter_async_context(opened)
                observed, standing.score = await environment.reset(task.raw_task, task.seed), Score(0.0, {})
            tools = Toolbox([*rules.config.tools, *(environment.tools if environment else [])])
            chat = opening(task.messages or rules.messages, observed)
            offer: dict[str, Any] = {"tools": tools.schemas} if tools.schemas else {}
            script = task.raw_task["expert"] if rules.demonstrates else replayed

            while not (rules.demonstrates and episode.turn == len(script)):
                if episode.turn >= len(script):
                    text = (await episode.ask(chat, **offer))[0].response_text or ""
                    if episode.ending:
                        raise OutOfRoom
                elif rules.demonstrates:
                    await episode.demonstrate(chat, text := script[episode.turn], **offer)
                else:
                    text, episode.turn = script[episode.turn], episode.turn + 1
                chat.append({"role": "assistant", "content": text})
                if not (following := await self._react(text, episode.turn - 1, tools, environment, standing)):
                    break
                chat += map(_encodable, following)

            if not episode.turns:
                raise TaskDropped(
                    f"the episode has ended after {episode.turn} of the expert's actions, in their replay"
                )
            standing.score = standing.score if environment else Score(None, {})
            standing.answer = None if rules.demonstrates else text

    async def _react(
        self, text: str, turn: int, tools: Toolbox, environment: Environment | None, standing: Standing
    ) -> list[Message]:
        """What the model is told next. Nothing if the episode is over."""
        if tools.schemas:
            reply = read_reply(text, self.rules.config.tool_parser, tools.schemas)
            if reply.fault:
                return [_result(turn, 0, "", f"Error: {reply.fault}")]
            if reply.calls:  # in turn, since one may depend on the last
                return [_result(turn, i, each.name, await tools.use(each)) for i, each in enumerate(reply.calls)]
        if not environment:
            return []
        step = await environment.step(text)
        standing.score = Score((standing.score.reward or 0.0) + step.reward, standing.score.parts | step.metrics)
        if step.is_truncated and not step.is_done:
            standing.ending = "turns"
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


def _result(turn: int, index: int, name: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id(turn, index), "name": name, "content": content}


def _encodable(message: Message) -> Message:
    """Python's text can hold what UTF-8 can't, as from a file's name, and a tokenizer refuses that."""
    return message | {"content": message["content"].encode(errors="replace").decode()}
