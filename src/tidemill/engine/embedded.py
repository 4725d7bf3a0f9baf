"""The embedded engine: continuous batching in the process that holds the weights.

Requests may be added and cancelled between any two steps, and a finished one leaves the batch at once.
Nothing computed with old weights is used after `publish`.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch

from tidemill.core.errors import InputError, RunError, TaskDropped
from tidemill.engine.config import EngineConfig
from tidemill.engine.decoders import Decoder, PlainDecoder, SharedDecoder
from tidemill.engine.request import Request
from tidemill.engine.sampling import sample
from tidemill.model.language_model import LanguageModel


class Vocabulary(Protocol):
    """What the engine needs of a tokenizer."""

    context_length: int
    end_ids: frozenset[int]

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str: ...


class Engine:
    def __init__(self, model: LanguageModel, vocabulary: Vocabulary, config: EngineConfig) -> None:
        self.version = 0
        self._model = model
        self._vocabulary = vocabulary
        self._decoder: Decoder = (PlainDecoder if model.plain_reason else SharedDecoder)(model, config)
        self._limits: dict[Request, int] = {}  # the most tokens that each unfinished request may reach

    @property
    def busy(self) -> bool:
        return bool(self._limits)

    @property
    def computed_tokens(self) -> int:
        """How many tokens have gone through the model."""
        return self._decoder.computed_tokens

    def add(self, request: Request) -> None:
        """Queue a request. Its answer ends at the end of the context at the latest; its prompt is never cut."""
        length, context = request.prompt_length, self._vocabulary.context_length
        if not length or min(request.tokens) < 0 or max(request.tokens) >= self._model.vocab_size:
            raise InputError(f"A prompt needs at least one token, and ids from 0 to {self._model.vocab_size - 1}.")
        if length >= context:
            raise TaskDropped(f"the prompt has {length} tokens, which leaves no room in a context of {context}")
        limit = min(length + request.sampling.max_new_tokens, context)
        if limit - 1 > self._decoder.cache_tokens:
            raise InputError(
                f"A prompt and answer of up to {limit} tokens don't fit in the cache of "
                f"{self._decoder.cache_tokens}. Raise engine.cache_tokens."
            )
        self._limits[request] = limit
        self._decoder.add(request)

    def cancel(self, request: Request) -> None:
        if request in self._limits:
            request.finish_reason = "cancelled"
            self._remove(request)

    def release_cache(self) -> None:
        """Give the cache's memory back. Answers in progress rebuild their part."""
        self._decoder.forget()

    def publish(self, version: int) -> None:
        """The weights have changed: tokens sampled from now on have this version."""
        self.version = version
        self.release_cache()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run one forward pass and sample where it allows. Returns the requests that this finished."""
        ready, logits = self._decoder.step()
        if logits is None:
            return []
        tokens, logprobs = sample(logits, ready)
        if not all(map(math.isfinite, logprobs)):
            raise RunError("The model's logits are not finite. If it has been training, lower train.learning_rate.")
        for request, token, logprob in zip(ready, tokens, logprobs, strict=True):
            request.tokens.append(token)
            request.logprobs.append(logprob)
            request.versions.append(self.version)
            if token in self._vocabulary.end_ids:
                request.finish_reason = "end"
            elif self._has_stop_string(request):
                request.finish_reason = "stop"
            elif len(request.tokens) == self._limits[request]:
                request.finish_reason = "length"
        finished = [request for request in ready if request.finish_reason]
        for request in finished:
            self._remove(request)
        return finished

    def _has_stop_string(self, request: Request) -> bool:
        if not (stop := request.sampling.stop):
            return False
        # A token is at least a byte. One more, since decoding may drop the first token's leading space.
        reach = max(len(string.encode()) for string in stop) + 1
        start = max(request.prompt_length, len(request.tokens) - reach)
        tail = self._vocabulary.decode(request.tokens[start:], special=True)
        return any(string in tail for string in stop)

    def _remove(self, request: Request) -> None:
        del self._limits[request]
        self._decoder.remove(request)
