"""OpenAI's chat completions: reading a request, and writing a reply, its stream or an error. No I/O."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError

from tidemill.core.experience import Experience, Message
from tidemill.workflows.tool_calls import ParsedReply, Schema


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of text are taken")
    return "".join(part["text"] for part in content)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _CalledFunction(_Strict):
    name: str
    arguments: Json[dict[str, Any]] | str = Field(union_mode="left_to_right")


class _ToolCall(_Strict):
    id: str = ""
    function: _CalledFunction


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)] = ""
    name: str | None = None
    tool_calls: list[_ToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        calls = [{"type": "function"} | call.model_dump() for call in self.tool_calls or []]
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role} | ({"tool_calls": calls} if calls else {})


class _Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Strict):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class ChatRequest(_Strict):
    """Other fields are ignored, the temperature among them."""

    model: str = "policy"
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    tools: list[_Tool] | None = Field(None, fail_fast=True)
    tool_choice: str | dict[str, Any] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stop: Annotated[
        Annotated[list[_Stop], Field(max_length=16)] | None, BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
    ] = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=0)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def schemas(self) -> list[Schema]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools or []]


def read_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        param = ".".join(map(str, error["loc"]))[:200]
        raise ApiError(400, f"{param or 'The body'}: {error['msg']}.", param=param or None) from None


def completion(request: ChatRequest, answers: Sequence[Experience], replies: Sequence[ParsedReply]) -> dict[str, Any]:
    prompt, sampled = answers[0].prompt_length, sum(len(each.tokens) - each.prompt_length for each in answers)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(index, *each) for index, each in enumerate(zip(answers, replies, strict=True))],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def events(request: ChatRequest, finished: dict[str, Any]) -> Iterator[str]:
    """A finished completion as server-sent events."""

    def event(*choices: dict[str, Any], usage: dict[str, int] | None = None) -> str:
        chunk = finished | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in finished["choices"]:
        message, unfinished = choice["message"], {"index": choice["index"], "finish_reason": None}
        yield event(unfinished | {"delta": {"role": "assistant"}})
        yield event(unfinished | {"delta": {"content": message["content"]}, "logprobs": choice["logprobs"]})
        for index, call in enumerate(message.get("tool_calls", [])):
            yield event(unfinished | {"delta": {"tool_calls": [{"index": index} | call]}})
        yield event(unfinished | {"delta": {}, "finish_reason": choice["finish_reason"]})
    if request.stream_options and request.stream_options.include_usage:
        yield event(usage=finished["usage"])
    yield "data: [DONE]\n\n"


def call_id(turn: int, index: int) -> str:
    """Nine letters and digits, as the strictest templates want, and the same in every rollout of a task."""
    return f"c{turn:05d}{index:03d}"


def _choice(index: int, answer: Experience, reply: ParsedReply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    finish_reason = "length" if answer.finish_reason == "length" else "stop"
    if reply.calls:
        functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in reply.calls]
        calls = [
            {"id": call_id(answer.eid.step, i), "type": "function", "function": f} for i, f in enumerate(functions)
        ]
        message, finish_reason = message | {"content": reply.content or None, "tool_calls": calls}, "tool_calls"
    logprobs = None
    if (pieces := answer.info.pop("pieces", None)) is not None and answer.logprobs is not None:
        logprobs = {
            "content": [
                {"token": piece, "logprob": logprob, "bytes": list(piece.encode()), "top_logprobs": []}
                for piece, logprob in zip(pieces, answer.logprobs.tolist(), strict=True)
            ]
        }
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}
