"""One rollout of an agent, as the endpoint sees it: its requests become the turns of an episode."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from tidemill.core.errors import InputError, TaskDropped
from tidemill.core.experience import Message
from tidemill.workflows.api.openai_format import ApiError, ChatRequest, completion
from tidemill.workflows.episode import Episode, LimitReached
from tidemill.workflows.tool_calls import ParsedReply, ParserName, read_reply


class AgentSession:
    def __init__(self, episode: Episode, parser: ParserName, stop: Sequence[str] = ()) -> None:
        self._episode, self._parser, self._stop = episode, parser, stop
        self._as_sampled: dict[str, str] = {}
        self.fault: Exception | None = None
        """An error on Tidemill's side, which must fail the attempt even if the agent catches it."""
        self.ended: Future[None] = Future()
        """Completes when the rollout has ended."""
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it

    async def answer(self, request: ChatRequest) -> dict[str, Any]:
        messages = [self._restore(position, each.for_template()) for position, each in enumerate(request.messages)]
        tools = request.schemas
        options: dict[str, Any] = {"n": request.n or 1, "stop": [*self._stop, *(request.stop or [])]}
        options |= ({"tools": tools} if tools else {}) | ({"pieces": True} if request.logprobs else {})
        try:
            answers = await self._episode.ask(messages, request.max_completion_tokens or request.max_tokens, **options)
        except LimitReached as error:
            code = "context_length_exceeded" if self._episode.ending == "context" else "episode_limit"
            raise ApiError(400, str(error), code) from None
        except TaskDropped as error:
            self.fault = error
            raise ApiError(400, f"The task is dropped: {error}.", "context_length_exceeded") from None
        except InputError as error:
            raise ApiError(400, str(error)) from None
        except Exception as error:
            self.fault = error
            raise ApiError(500, f"The model has failed: {error}") from None
        texts, may_call = [answer.response_text or "" for answer in answers], tools and request.tool_choice != "none"
        replies = [read_reply(text, self._parser, tools) if may_call else ParsedReply(text, []) for text in texts]
        for text, reply in zip(texts, replies, strict=True):
            self._as_sampled[_key(len(messages), reply.content, reply.calls)] = text
        return completion(request, answers, replies)

    def _restore(self, position: int, message: Message) -> Message:
        """Turns a reply that comes back parsed or stripped into the text that was sampled, so that its ids are kept."""
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
        text = (
            self._as_sampled.get(_key(position, message["content"], calls)) if message["role"] == "assistant" else None
        )
        return message if text is None else {"role": "assistant", "content": text}


def _key(position: int, content: str, calls: Iterable[tuple[str, Any]]) -> str:
    return json.dumps([position, content.strip(), list(calls)], sort_keys=True)
