"""A recurrence over a packed batch, as calls of its rule on padded batches of segments.

A call takes a bounded number of tokens, and is computed again in the backward pass. So all that is kept is the inputs,
the state of each segment that has children, and one for every few hundred tokens.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tidemill.model.recurrent.rules import Rule, Tokens
from tidemill.model.recurrent.segments import NONE, Recurrence, Segments, Steps

CALL_SEGMENTS = 16
_CALL_STEPS = 64
# Padding up to this length costs less than another call.
_SHORT = 64
_checked: set[object] = set()


class _Batch(NamedTuple):
    """Segments that run side by side. All have a parent or none has, and likewise children."""

    members: list[int]
    lengths: list[int]
    """Of each call."""
    sources: Tensor
    stored_members: Tensor
    targets: Tensor


class _Schedule(NamedTuple):
    batches: list[_Batch]
    inputs: Tensor
    """The row for each token of each call."""
    is_padding: Tensor
    outputs: Tensor
    """Each row's place among `inputs`."""


def scan(recurrence: Recurrence, rule: Rule, tokens: Tokens) -> Tensor:
    """The outputs, in the shape and type of the values."""
    layout, store, _ = recurrence
    stored = store(tokens.state_shape) if store else None
    if isinstance(layout, Steps):
        assert stored is not None
        output, state = rule.step(tokens, stored.index_select(0, layout.sources))
        stored.index_copy_(0, layout.targets, state)
        return output.to(tokens.value.dtype)

    if rule.is_fused and rule.function not in _checked:
        _check(rule, tokens)
    schedule = layout.plan(_schedule, rule.call_tokens(tokens))
    padded = [each.index_select(0, schedule.inputs) for each in tokens]
    padded[3:] = [each.masked_fill(schedule.is_padding.view(-1, *[1] * (each.ndim - 1)), 0) for each in padded[3:]]
    sizes = [len(batch.members) * length for batch in schedule.batches for length in batch.lengths]
    calls = zip(*(each.split(sizes) for each in padded), strict=True)
    outputs, forks = [], dict[int, Tensor]()
    for batch in schedule.batches:
        first, count = layout.all[batch.members[0]], len(batch.members)
        if first.parent != NONE:
            states = [forks[layout.all[member].parent] for member in batch.members]
        elif stored is not None:
            states = [stored.index_select(0, batch.sources)]
        else:
            states = [tokens.value.new_zeros((), dtype=torch.float32).expand(count, *tokens.state_shape)]
        for length in batch.lengths:
            own = Tokens(*(each.unflatten(0, (count, length)) for each in next(calls)))
            if torch.is_grad_enabled():
                output, state = checkpoint(_call, rule, *own, *states, use_reentrant=False, preserve_rng_state=False)
            else:
                output, state = _call(rule, *own, *states)
            outputs.append(output)
            states = [state]
        if first.fork != NONE:
            forks.update(zip(batch.members, state.split(1), strict=True))
        if stored is not None and len(batch.targets):
            stored.index_copy_(0, batch.targets, state.index_select(0, batch.stored_members))
    return torch.cat(outputs).index_select(0, schedule.outputs)


@torch.no_grad()
def _check(rule: Rule, like: Tokens) -> None:
    """That a GPU kernel continues from its first state. A model's own decays may be too quick to show that."""
    rows = torch.arange(4, device=like.key.device) % len(like.key)
    tokens = Tokens(*(each[rows][None] for each in (*like[:3], like.rate / 100, like.log_decay / 100)))
    state = torch.arange(math.prod(like.state_shape), device=rows.device).sin().view(1, *like.state_shape)
    for own, expected in zip(rule.run(tokens, state.clone()), rule.run_in_steps(tokens, state), strict=True):
        if not (own.reshape(expected.shape) - expected).norm() <= 0.05 * expected.norm():
            raise RuntimeError("the fused kernel of its recurrent layers gives a wrong result here")
    _checked.add(rule.function)


def _call(rule: Rule, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens are followed by the first states, which are joined here so that no copy of them is kept."""
    tokens, state = Tokens(*tensors[: len(Tokens._fields)]), torch.cat(tensors[len(Tokens._fields) :])
    if tokens.key.shape[1] == 1:
        output, state = rule.step(Tokens(*(each[:, 0] for each in tokens)), state)
    else:
        output, state = rule.run(tokens, state)
    return output.reshape(-1, *output.shape[-2:]).to(tokens.value.dtype), state.float()


def _schedule(layout: Segments, call_tokens: int) -> _Schedule:
    batches, inputs, is_padding = [], [], []
    for members in _side_by_side(layout):
        segments = [layout.all[member] for member in members]
        starts, lengths = np.array([(each.start, each.length) for each in segments]).T[..., None]
        longest, most = segments[0].length, max(_SHORT, call_tokens // len(members) // _SHORT * _SHORT)
        calls = np.split(np.arange(longest), range(most, longest, most))
        inputs += [(starts + np.minimum(offsets, lengths - 1)).ravel() for offsets in calls]
        is_padding += [(offsets >= lengths).ravel() for offsets in calls]
        stored = [place for place, each in enumerate(segments) if each.target != NONE]
        indexes = [each.source for each in segments], stored, [segments[place].target for place in stored]
        batches.append(_Batch(members, [*map(len, calls)], *map(layout.tensor, indexes)))
    rows, padding = np.concatenate(inputs), np.concatenate(is_padding)
    outputs = np.flatnonzero(~padding)[np.argsort(rows[~padding])]
    return _Schedule(batches, layout.tensor(rows), layout.tensor(padding).bool(), layout.tensor(outputs))


def _side_by_side(layout: Segments) -> list[list[int]]:
    """Each segment runs as late as it can, so that a group's answers run together however they begin alike."""
    segments, heights = layout.all, [0] * len(layout.all)
    for index in reversed(range(len(segments))):
        if (parent := segments[index].parent) != NONE:
            heights[parent] = max(heights[parent], heights[index] + 1)

    def kind(index: int) -> tuple[int, bool, bool]:
        return -heights[index], segments[index].parent == NONE, segments[index].length == 1

    def fits(index: int, batch: list[int]) -> bool:
        longest = segments[batch[0]].length
        has_room = len(batch) < (CALL_SEGMENTS if longest > 1 else _CALL_STEPS)
        return has_room and kind(index) == kind(batch[0]) and longest <= max(_SHORT, 1.5 * segments[index].length)

    batches: list[list[int]] = []
    for index in sorted(range(len(segments)), key=lambda index: (kind(index), -segments[index].length)):
        if not (batches and fits(index, batches[-1])):
            batches.append([])
        batches[-1].append(index)
    return batches
