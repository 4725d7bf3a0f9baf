"""The embedded engine: continuous batching in the process that holds the weights.

Requests may be added and cancelled between any two steps, and a finished one leaves the batch at once.
Nothing computed with old weights is used after `publish`.
"""

import math

import torch

from tidemill.core.errors import InputError, RunError
from tidemill.engine.config import EngineConfig
from tidemill.engine.decoders import PackedDecoder, PlainDecoder
from tidemill.engine.request import Request, Vocabulary
from tidemill.model.language_model import LanguageModel


class Engine:
    def __init__(
        self, model: LanguageModel, vocabulary: Vocabulary, config: EngineConfig, *, shares_gpu: bool = False
    ) -> None:
        """By default its cache may fill the GPU, unless it `shares_gpu` with another process."""
        self.version = 0
        self._model = model
        self._vocabulary, self._is_cache_fixed = vocabulary, config.cache_tokens is not None
        self._decoder = (
            PlainDecoder(model, config)
            if model.plain_reason
            else PackedDecoder(model, config, vocabulary.context_length, shares_gpu)
        )
        self._unfinished: set[Request] = set()

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def computed_tokens(self) -> int:
        """How many tokens have gone through the model."""
        return self._decoder.computed_tokens

    def add(self, request: Request) -> None:
        """Queue a request. Its completion ends at the end of the context at the latest; its prompt is never cut."""
        if not request.tokens or min(request.tokens) < 0 or max(request.tokens) >= self._model.vocab_size:
            raise InputError(f"A prompt needs at least one token, and ids from 0 to {self._model.vocab_size - 1}.")
        limit = request.max_length(self._vocabulary.context_length)
        if limit - 1 > self._decoder.cache_tokens:
            if self._is_cache_fixed:
                raise InputError(
                    f"A prompt and answer of up to {limit} tokens don't fit in the cache of "
                    f"{self._decoder.cache_tokens}. Raise engine.cache_tokens."
                )
            self._decoder.enlarge_cache(limit - 1)
        self._unfinished.add(request)
        self._decoder.add(request)

    def cancel(self, request: Request) -> None:
        if request in self._unfinished:
            request.finish_reason = "cancelled"
            self._remove(request)

    def release_cache(self) -> None:
        """Free the KV cache. Requests in progress recompute their tokens."""
        self._decoder.clear_cache()

    def publish(self, version: int) -> None:
        """The weights have changed: tokens sampled from now on have this version."""
        self.version = version
        self.release_cache()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run a forward pass, and sample a token or a burst where it allows. Returns the requests that finished."""
        sampled = self._decoder.step()
        if not all(math.isfinite(logprob) for each in sampled for logprob in each.logprobs):
            raise RunError("The model's logits are not finite. If it has been training, lower train.learning_rate.")
        finished = []
        for request, tokens, logprobs in sampled:
            for token, logprob in zip(tokens, logprobs, strict=True):
                request.add(token, logprob, self.version, self._vocabulary)
                if request.finish_reason:
                    finished.append(request)
                    break
        for request in finished:
            self._remove(request)
        return finished

    def _remove(self, request: Request) -> None:
        self._unfinished.remove(request)
        self._decoder.remove(request)
