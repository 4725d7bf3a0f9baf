"""OpenAI's chat completions: reading a request, and writing a reply, its stream or an error. No I/O."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError

from tidemill.core.experience import Experience, Message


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
    reasoning_content: str | None = None
    reasoning: str | None = None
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


# With some server, each of these changes the prompt.
_UNSERVED = ("chat_template", "functions", "thinking", "add_special_tokens", "truncate_prompt_tokens")


class ChatRequest(_Strict):
    """Other fields are ignored, the temperature among them."""

    model_config = ConfigDict(extra="allow")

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
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def chat_options(self) -> dict[str, Any]:
        """As with vLLM and SGLang, a final assistant message is continued only if that is asked for."""
        variables = self.model_dump(include={"enable_thinking", "reasoning_effort", "documents"}, exclude_none=True)
        options = {
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools or []],
            "tool_choice": "none" if self.tool_choice == "none" else None,
            "chat_template_kwargs": variables | (self.chat_template_kwargs or {}),
        }
        given = {name: value for name, value in options.items() if value}
        return given | {"continue_final_message": bool(self.continue_final_message)}

    @property
    def unserved_fields(self) -> list[str]:
        names = [name for name in _UNSERVED if (self.model_extra or {}).get(name)]
        is_open = self.add_generation_prompt is False and not self.continue_final_message
        return [*names, "add_generation_prompt"] if is_open else names


def read_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        param = ".".join(map(str, error["loc"]))[:200]
        raise ApiError(400, f"{param or 'The body'}: {error['msg']}.", param=param or None) from None


def completion(request: ChatRequest, answers: Sequence[Experience]) -> dict[str, Any]:
    prompt, sampled = answers[0].prompt_length, sum(len(each.tokens) - each.prompt_length for each in answers)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(index, each) for index, each in enumerate(answers)],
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
        if "reasoning_content" in message:
            yield event(unfinished | {"delta": {"reasoning_content": message["reasoning_content"]}})
        yield event(unfinished | {"delta": {"content": message["content"]}, "logprobs": choice["logprobs"]})
        for index, call in enumerate(message.get("tool_calls", [])):
            yield event(unfinished | {"delta": {"tool_calls": [{"index": index} | call]}})
        yield event(unfinished | {"delta": {}, "finish_reason": choice["finish_reason"]})
    if request.stream_options and request.stream_options.include_usage:
        yield event(usage=finished["usage"])
    yield "data: [DONE]\n\n"


def _choice(index: int, answer: Experience) -> dict[str, Any]:
    assert answer.message
    message = {name: value for name, value in answer.message.items() if value or name == "content"}
    finish_reason = "length" if answer.finish_reason == "length" else "stop"
    if "tool_calls" in message:
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        message, finish_reason = message | {"content": message["content"] or None, "tool_calls": calls}, "tool_calls"
    logprobs = None
    if (pieces := answer.info.pop("pieces", None)) is not None and answer.logprobs is not None:
        logprobs = {
            "content": [
                {"token": piece, "logprob": logprob, "bytes": list(piece.encode()), "top_logprobs": []}
                for piece, logprob in zip(pieces, answer.logprobs.tolist(), strict=True)
            ]
        }
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}
