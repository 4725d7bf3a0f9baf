"""Next-token logits for the requests in progress: on the fast path, and on the plain one."""

import inspect
import math
from typing import Any, Protocol

import torch
from torch import Tensor

from tidemill.engine.batcher import Batcher
from tidemill.engine.config import EngineConfig
from tidemill.engine.request import Request
from tidemill.model.attention import Pass
from tidemill.model.language_model import LanguageModel
from tidemill.model.layout import Layout

_CACHE_BYTES = 2**31
_CACHE_SHARE_OF_GPU = 0.15
# The plain path can't tell what a token costs to keep, so it can't size its cache from the memory.
_PLAIN_CACHE_TOKENS = 32_768


class Decoder(Protocol):
    cache_tokens: int
    computed_tokens: int

    def add(self, request: Request) -> None: ...

    def remove(self, request: Request) -> None: ...

    def forget(self) -> None:
        """Drop all that was computed so far, and its memory."""

    def step(self) -> tuple[list[Request], Tensor | None]:
        """Some of the requests, and their logits [requests, vocabulary] if there are any."""


class SharedDecoder:
    """All requests in one packed batch, over one cache in which equal prefixes are the same slots.

    A slot keeps its final hidden state too. A request whose tokens are all in the cache therefore needs no row,
    which is how a whole group starts from one pass over its prompt.
    """

    def __init__(self, model: LanguageModel, config: EngineConfig) -> None:
        self._model = model
        self.cache_tokens = config.cache_tokens or self._tokens_that_fit()
        self.computed_tokens = 0
        self._batcher = Batcher(self.cache_tokens, config.max_sequences, config.max_step_tokens)
        self._pools: list[Tensor] = []

    def add(self, request: Request) -> None:
        self._batcher.add(request)

    def remove(self, request: Request) -> None:
        self._batcher.remove(request)

    def forget(self) -> None:
        self._batcher.forget()
        self._pools = []

    def step(self) -> tuple[list[Request], Tensor | None]:
        model, plan = self._model, self._batcher.plan()
        if plan.tokens:
            layout = Layout(plan.spans, model.device)
            self._reserve(max(int(span.path.max()) for span in plan.spans) + 1)
            pools = iter(self._pools)

            def keep(rows: Tensor) -> Tensor:
                pool = next(pools)
                return pool.index_copy_(0, layout.row_slots, rows.to(pool.dtype))

            forward = Pass(layout, lambda keys, values: (keep(keys), keep(values)))
            keep(model.hidden(torch.tensor(plan.tokens, device=model.device), forward))
            self.computed_tokens += len(plan.tokens)
        if not plan.ready:
            return [], None
        slots, rows = torch.tensor([request.path[-1] for request in plan.ready]).unique(return_inverse=True)
        return plan.ready, model.logits(self._pools[-1][slots.to(model.device)])[rows.to(model.device)]

    def _reserve(self, slots: int) -> None:
        """Grow the pools by doubling, so that a small job never pays for the whole bound."""
        model, held = self._model, len(self._pools[0]) if self._pools else 0
        if slots <= held:
            return
        size = min(self.cache_tokens, max(slots, 2 * held, 1024))
        if not self._pools:
            self._pools = [
                torch.empty(0, *shape, dtype=model.dtype, device=model.device) for shape in model.slot_shapes
            ]
        for index, pool in enumerate(self._pools):
            self._pools[index] = pool.new_empty(size, *pool.shape[1:])
            self._pools[index][:held] = pool

    def _tokens_that_fit(self) -> int:
        model, budget = self._model, _CACHE_BYTES
        if model.device.type == "cuda":
            budget = int(torch.cuda.get_device_properties(model.device).total_memory * _CACHE_SHARE_OF_GPU)
        return budget // (sum(math.prod(shape) for shape in model.slot_shapes) * model.dtype.itemsize)


class PlainDecoder:
    """Each request on its own, through the model's own forward pass and cache. Right for any causal model."""

    def __init__(self, model: LanguageModel, config: EngineConfig) -> None:
        self._model = model
        self._max_sequences = config.max_sequences
        self.cache_tokens = config.cache_tokens or _PLAIN_CACHE_TOKENS
        self.computed_tokens = 0
        self._caches: dict[Request, dict[str, Any]] = {}
        accepted = inspect.signature(model.module.forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})

    def add(self, request: Request) -> None:
        self._caches[request] = {}

    def remove(self, request: Request) -> None:
        del self._caches[request]

    def forget(self) -> None:
        self._caches = {request: {} for request in self._caches}

    def step(self) -> tuple[list[Request], Tensor | None]:
        ready: list[Request] = []
        reserved = 0
        for request in self._caches:
            reserved += request.prompt_length + request.sampling.max_new_tokens
            if ready and (reserved > self.cache_tokens or len(ready) == self._max_sequences):
                break
            ready.append(request)
        return ready, torch.stack([self._logits(request) for request in ready]) if ready else None

    def _logits(self, request: Request) -> Tensor:
        cache = self._caches[request]
        tokens = request.tokens[-1:] if cache else request.tokens
        output = self._model.module(torch.tensor([tokens], device=self._model.device), **cache, **self._options)
        # A model takes its cache back under the name that it gave it.
        names = {"cache", "past_key_values", "cache_params", "state"} & set(output.keys())
        self._caches[request] = {name: output[name] for name in sorted(names)[:1]}
        self.computed_tokens += len(tokens)
        return output.logits[0, -1].float()
