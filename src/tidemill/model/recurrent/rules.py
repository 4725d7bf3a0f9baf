"""The recurrences of today's layers, in one form. A head's state S is [key width, value width], and a token does

    S = decay * S;  S += outer(key, rate * (value - key @ S));  output = query @ S

under the delta rule. Mamba leaves out `key @ S`. Runs of tokens go through transformers' own functions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tidemill.model.recurrent.call_size import CALL_TOKENS, CALL_TOKENS_BY_CHANNEL

EPSILON = 1e-6
"""Under the root of a query's or a key's length."""
_CHUNKS = 16, 32, 64


class Tokens(NamedTuple):
    """Each starts with [rows] or with [sequences, tokens]. A token with a rate and a log-decay of 0 changes nothing."""

    query: Tensor  # [key heads, key width]
    key: Tensor
    value: Tensor  # [heads, value width]
    rate: Tensor  # [heads]
    log_decay: Tensor  # [heads], or [heads, key width]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[-2], self.key.shape[-1], self.value.shape[-1]


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    is_fused: bool
    """The function is a GPU kernel, and not written in torch."""

    def call_tokens(self, tokens: Tokens) -> int:
        return CALL_TOKENS

    def run(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs [sequences, tokens, heads, value width], and the last states."""
        raise NotImplementedError

    def step(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        """The same for one token of each sequence, in float32 and with no axis for the tokens."""
        raise NotImplementedError

    def run_in_steps(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        """What `run` gives, a token at a time."""
        outputs = []
        for token in zip(*(each.unbind(1) for each in tokens), strict=True):
            output, state = self.step(Tokens(*token), state)
            outputs.append(output)
        return torch.stack(outputs, dim=1), state


class DeltaRule(Rule):
    """Gated DeltaNet, and Kimi's with a decay for each key channel. Queries and keys are scaled to length 1."""

    def call_tokens(self, tokens: Tokens) -> int:
        return CALL_TOKENS if self.is_fused or tokens.log_decay.ndim == tokens.rate.ndim else CALL_TOKENS_BY_CHANNEL

    def run(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        options |= {} if self.is_fused else {"chunk_size": _chunk(tokens)}
        return self.function(tokens.query, tokens.key, tokens.value, g=tokens.log_decay, beta=tokens.rate, **options)

    def step(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        query, key = (each * (each.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for each in _by_head(tokens))
        decay = tokens.log_decay.float().exp().view(*tokens.rate.shape, 1, -1)
        change = (tokens.value[:, :, None] - (key * decay) @ state) * tokens.rate[..., None, None]
        state = (state * decay.mT).addcmul_(key.mT, change)
        return (query @ state)[:, :, 0] * query.shape[-1] ** -0.5, state


@dataclass(frozen=True)
class Mamba2Rule(Rule):
    """The rate is the time step, and a log-decay is that times its head's `slope`."""

    slope: Tensor
    fused_chunk: int

    def run(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.function(
            *(tokens.value, tokens.rate, self.slope, tokens.key, tokens.query),
            chunk_size=self.fused_chunk if self.is_fused else _chunk(tokens),
            initial_states=state.mT.contiguous(),
            return_final_states=True,
        )
        return output, state.mT

    def step(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        query, key = _by_head(tokens)
        change = tokens.value[:, :, None] * tokens.rate[..., None, None]
        state = (state * tokens.log_decay.exp()[..., None, None]).addcmul_(key.mT, change)
        return (query @ state)[:, :, 0], state


@dataclass(frozen=True)
class MambaRule(Rule):
    """One head, whose rate and log-decay are both the time step of each value channel.

    The state's log-decay is that times `slope`, [key width, value width].
    """

    slope: Tensor

    def call_tokens(self, tokens: Tokens) -> int:
        return CALL_TOKENS_BY_CHANNEL

    def run(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_fused:
            return self.run_in_steps(tokens, state)
        # The kernel starts from no state, and its last one has no gradient. The rule is linear, so both can be added.
        query, key, value, rate, _ = (each[:, :, 0] for each in tokens)
        output = self.function(value.mT, rate.to(value.dtype).mT, self.slope.T.contiguous(), key.mT, query.mT).mT
        elapsed, left = tokens.rate.cumsum(1), tokens.rate.flip(1).cumsum(1).flip(1) - tokens.rate
        output = output[:, :, None] + tokens.query.float() @ ((elapsed * self.slope).exp() * state)
        added = (left * self.slope).exp() * tokens.key.mT * (tokens.value * tokens.rate)
        return output, (elapsed[:, -1:] * self.slope).exp() * state + added.sum(1, keepdim=True)

    def step(self, tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
        (query, key), rate = _by_head(tokens), tokens.rate[:, :, None]
        state = (state * (rate * self.slope).exp()).addcmul_(key.mT, tokens.value[:, :, None] * rate)
        return (query @ state)[:, :, 0], state


def _by_head(tokens: Tokens) -> list[Tensor]:
    """Queries and keys as [rows, heads, 1, key width]."""
    rows, key_heads, width = tokens.key.shape
    shape = rows, key_heads, tokens.value.shape[1] // key_heads, width
    return [each.float()[:, :, None].expand(shape).reshape(rows, -1, 1, width) for each in tokens[:2]]


def _chunk(tokens: Tokens) -> int:
    """The torch functions pad a sequence to a whole chunk."""
    return next((size for size in _CHUNKS if size >= tokens.key.shape[1]), _CHUNKS[-1])
