"""One run of an agent, as the endpoint sees it: its requests become the turns of an episode."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from tidemill.core.errors import InputError, TaskDropped
from tidemill.core.experience import Message
from tidemill.workflows.api.openai_format import ChatRequest, Refusal, completion
from tidemill.workflows.episode import Episode, OutOfRoom
from tidemill.workflows.tool_calls import ParserName, Reply, read_reply


class Caller:
    def __init__(self, episode: Episode, parser: ParserName, stop: Sequence[str] = ()) -> None:
        self._episode, self._parser, self._stop = episode, parser, stop
        self._as_sampled: dict[str, str] = {}
        self.fault: Exception | None = None
        """One of ours, which must fail the attempt whatever the agent makes of it."""
        self.gone: Future[None] = Future()
        """Done once the run has ended."""
        self.gone.set_running_or_notify_cancel()  # so that no waiter can cancel it

    async def answer(self, request: ChatRequest) -> dict[str, Any]:
        messages = [self._restore(place, each.for_template()) for place, each in enumerate(request.messages)]
        tools = request.schemas
        options: dict[str, Any] = {"n": request.n or 1, "stop": [*self._stop, *(request.stop or [])]}
        options |= ({"tools": tools} if tools else {}) | ({"pieces": True} if request.logprobs else {})
        try:
            answers = await self._episode.ask(messages, request.max_completion_tokens or request.max_tokens, **options)
        except OutOfRoom as error:
            code = "context_length_exceeded" if self._episode.ending == "context" else "episode_limit"
            raise Refusal(400, str(error), code) from None
        except TaskDropped as error:
            self.fault = error
            raise Refusal(400, f"The task is dropped: {error}.", "context_length_exceeded") from None
        except InputError as error:
            raise Refusal(400, str(error)) from None
        except Exception as error:
            self.fault = error
            raise Refusal(500, f"The model has failed: {error}") from None
        texts, may_call = [answer.response_text or "" for answer in answers], tools and request.tool_choice != "none"
        replies = [read_reply(text, self._parser, tools) if may_call else Reply(text, []) for text in texts]
        for text, reply in zip(texts, replies, strict=True):
            self._as_sampled[_key(len(messages), reply.content, reply.calls)] = text
        return completion(request, answers, replies)

    def _restore(self, place: int, message: Message) -> Message:
        """A reply that comes back parsed or stripped would be written in another way than the model wrote it."""
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
        text = self._as_sampled.get(_key(place, message["content"], calls)) if message["role"] == "assistant" else None
        return message if text is None else {"role": "assistant", "content": text}


def _key(place: int, content: str, calls: Iterable[tuple[str, Any]]) -> str:
    return json.dumps([place, content.strip(), list(calls)], sort_keys=True)
