"""A model behind any OpenAI-compatible URL, as an `InferenceModel`. Its answers are text, with no ids to train on."""

from contextlib import suppress
from functools import partial
from typing import Any

import httpx2
import torch

from tidemill.chat.messages import assistant_message, calls_of, normalized, split_thinking
from tidemill.core.errors import InputError, RunError, first_line
from tidemill.core.experience import Experience, Message
from tidemill.serving.inference_model import InferenceModel
from tidemill.serving.retries import ServerUnavailable, retry

_ATTEMPTS, _MAX_WAIT_S = 7, 16
_RETRYABLE = (408, 409, 429, 500, 502, 503, 504)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class RemoteModel(InferenceModel):
    _key_hint = "Name the variable that has it in key_variable."

    def __init__(self, label: str, name: str, url: str, key: str | None) -> None:
        self._name, self._title = name, f"auxiliary.{label}, at {url},"
        self._http = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=10),  # the attempt's own limit ends a wait
        )

    async def ready(self) -> list[str]:
        """Returns the server's models. Not every server lists them, so only no answer and a refused key count."""
        try:
            response = await self._http.get("models", timeout=30)
        except httpx2.TransportError as error:
            raise InputError(f"{self._title} can't be reached: {first_line(error)}") from None
        if response.status_code == 401:
            raise InputError(f"{self._title} refuses the key. {self._key_hint}")
        with suppress(*_MALFORMED):
            return [str(each["id"]) for each in response.json()["data"]]
        return []

    async def chat(self, messages: list[Message], **options: Any) -> list[Experience]:
        """Options go to the server as they are, except that `max_new_tokens` becomes `max_tokens`."""
        return (await self._completions({"messages": messages} | options))[0]

    async def _completions(self, options: dict[str, Any]) -> tuple[list[Experience], dict[str, Any]]:
        """At least one, and the server's count of their tokens."""
        body = {"max_tokens" if key == "max_new_tokens" else key: value for key, value in options.items()}
        response = await retry(partial(self._post, {"model": self._name} | body), _ATTEMPTS, _MAX_WAIT_S)
        with suppress(*_MALFORMED):
            if choices := [*map(_experience, (answer := response.json())["choices"])]:
                return choices, dict(answer.get("usage") or {})
        raise RunError(f"{self._title} has replied with no chat completion: {response.text:.300}")

    async def _post(self, body: dict[str, Any]) -> httpx2.Response:
        try:
            response = await self._http.post("chat/completions", json=body)
        except httpx2.TransportError as error:
            raise ServerUnavailable(f"{self._title} can't be reached: {first_line(error)}") from None
        if response.is_success:
            return response
        message = f"{self._title} has answered {response.status_code}: {response.text:.500}"
        if response.status_code not in _RETRYABLE:
            raise RunError(message)
        unavailable, seconds = ServerUnavailable(message), response.headers.get("retry-after", "")
        unavailable.retry_after_s = float(seconds) if seconds.isdecimal() else None
        raise unavailable


def _experience(choice: dict[str, Any]) -> Experience:
    reply = normalized({"content": ""} | choice["message"] | {"role": "assistant"})
    reasoning, content = split_thinking(reply["content"])  # a server with no reasoning parser leaves it in
    return Experience(
        tokens=torch.zeros(0, dtype=torch.int32),
        prompt_length=0,
        response_text=reply["content"],
        message=assistant_message(content, reply.get("reasoning_content", reasoning), calls_of(reply)),
        finish_reason="length" if choice.get("finish_reason") == "length" else "end",
    )
