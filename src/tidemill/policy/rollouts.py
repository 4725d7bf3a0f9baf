"""From a user's experiences to the trainer's samples, joined and checked by the code that does so in a run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tidemill.core.errors import InputError, first_line, shown
from tidemill.core.experience import EID, Experience
from tidemill.model.attention.spans import Indices
from tidemill.policy.prompts import errors_at
from tidemill.rollout.runner.rows import to_columns
from tidemill.run.actors.collate import FIELDS, positions_of
from tidemill.trainer.samples import PerToken, Sample

Turns = Experience | Sequence[Experience]
"""One rollout: an experience, or an episode's in their order."""


@dataclass(frozen=True)
class Rollout:
    """A value for each token is, for the user, in the order of the turns, and for the trainer by sequence."""

    samples: list[Sample]
    """Its sequences that have a trained token."""
    versions: list[Indices]
    """For each of those, the policy version of each trained token."""
    order: Indices
    """Where each of the samples' trained tokens is, among those of the turns."""
    is_sampled: bool
    """Whether it has a sampler's log-probabilities."""

    def by_turn(self, values: Sequence[PerToken]) -> Tensor:
        return torch.from_numpy(np.concatenate([np.empty(0, np.float32), *values])[np.argsort(self.order)])

    def with_advantage(self, advantage: PerToken, version: int) -> list[Sample]:
        """A token from earlier weights has its ratio taken against those, so that further epochs are clipped."""
        ends = np.cumsum([each.trained_tokens for each in self.samples], dtype=np.int64)
        parts = np.split(np.broadcast_to(advantage, self.order.shape)[self.order], ends[:-1])
        return [
            replace(each, advantage=part, old_logprobs=np.where(versions == version, np.nan, each.sampling_logprobs))
            for each, versions, part in zip(self.samples, self.versions, parts, strict=False)
        ]


def as_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"{name} must be a list, with an entry for each rollout, and is a {type(values).__name__}.")
    return list(values)


def read_rollouts(experiences: Sequence[Any], vocab_size: int, context_length: int) -> list[Rollout]:
    rollouts = []
    for index, given in enumerate(experiences):
        turns = given if isinstance(given, list | tuple) else [given]
        if not turns or not all(isinstance(each, Experience) for each in turns):
            raise InputError(f"experiences[{index}] is {given!r:.80}. It must be an Experience, or a list of them.")
        with errors_at(f"experiences[{index}]"):
            rollouts.append(rollout := _read(turns, index))
            for each in rollout.samples:
                _check(each, vocab_size, context_length)
    return rollouts


def read_advantages(advantages: Any, rollouts: Sequence[Rollout]) -> list[PerToken | None]:
    """Each is one number, one for each trained token, or None to leave its rollout out."""
    if len(given := as_list("advantages", advantages)) != len(rollouts):
        raise InputError(
            f"There are {len(given)} advantages for {len(rollouts)} rollouts. Give one for each entry of experiences."
        )
    pairs = enumerate(zip(given, rollouts, strict=True))
    return [None if each is None else _advantage(each, len(its.order), index) for index, (each, its) in pairs]


def _advantage(given: Any, tokens: int, index: int) -> PerToken:
    try:
        values = torch.as_tensor(given, dtype=torch.float32, device="cpu").detach().numpy().copy()
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InputError(f"advantages[{index}] is {shown(given)}. It must be a number, or a list of them.") from None
    if values.shape not in ((), (tokens,)):
        raise InputError(
            f"advantages[{index}] has the shape {list(values.shape)}. It must be one number, or one for each of the "
            f"rollout's {tokens} trained tokens."
        )
    if not np.isfinite(values).all():
        raise InputError(f"advantages[{index}] is not finite. Give None to leave its rollout out.")
    return values


def _read(turns: Sequence[Experience], index: int) -> Rollout:
    try:
        columns = to_columns([_bare(turn, number) for number, turn in enumerate(turns)])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Its tokens, log-probabilities and mask must be numbers: {first_line(error)}") from None
    samples, versions, numbers = [], [], [np.empty(0, np.int32)]
    rows = zip(*(columns[name] for name in (*FIELDS, "turns")), strict=True)
    for tokens, logprobs, its_versions, mask, temperature, allowed, its_turns in rows:
        if mask.any():
            sequence = tokens.long().numpy(), positions_of(tokens, mask), temperature
            samples.append(Sample(*sequence, logprobs[mask].numpy(), 1.0, index, allowed=allowed))
            versions.append(its_versions[mask].numpy())
            numbers.append(its_turns[mask].numpy())
    order = np.argsort(np.argsort(np.concatenate(numbers), kind="stable"))
    return Rollout(samples, versions, order, all(turn.logprobs is not None for turn in turns))


def _bare(turn: Experience, number: int) -> Experience:
    """With only what the trainer reads, and numbered by its place."""
    fields = {name: getattr(turn, name) for name in FIELDS if name != "allowed"}
    fields |= {name: value.detach().cpu() for name, value in fields.items() if isinstance(value, Tensor)}
    if turn.logprobs is None:
        fields["logprobs"] = torch.zeros(max(0, len(turn.tokens) - turn.prompt_length))
    return Experience(**fields, prompt_length=turn.prompt_length, eid=EID(step=number), _allowed=turn._allowed)


def _check(sample: Sample, vocab_size: int, context_length: int) -> None:
    if sample.tokens.min() < 0 or sample.tokens.max() >= vocab_size:
        raise InputError(f"Its tokens must be ids from 0 to {vocab_size - 1}.")
    if len(sample.tokens) > context_length:
        raise InputError(f"It has {len(sample.tokens)} tokens, and the context holds {context_length}.")
    if not 0 <= sample.temperature < math.inf:
        raise InputError(f"Its temperature is {sample.temperature}. It must be 0 or more.")
