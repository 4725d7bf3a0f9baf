"""Samplers choose which ready rows make a batch. With no sampler, rows go out in the order they became ready."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class WholeGroups:
    """Only whole groups of `size` rows, each group's rows side by side.

    A group is the rows that were put with the same `group` label, or else `size` consecutive rows of one put.
    """

    size: int


@dataclass(frozen=True, kw_only=True)
class EqualTokens:
    """Each of `ranks` consumers gets `batch_size` rows, with nearly the same sum of lengths in `field`.

    All ranks use one task name. The first request splits rows among all the ranks, and the other shares are kept until
    their ranks ask. With a `group_size`, groups are not split up.
    """

    field: str
    rank: int
    ranks: int
    group_size: int = 1


@dataclass(frozen=True, slots=True)
class Candidate:
    """A ready row, as a custom sampler sees it."""

    row: int
    group: str | int | None
    policy_version: int
    lengths: dict[str, int]
    """By field: the length of a tensor's ragged axis, or else of its first. For other values, their size in bytes."""


CustomSampler = Callable[[list[Candidate], int], Sequence[Candidate] | None]
"""Given every ready row and the batch size, returns the batch, or None to wait for more. It runs in the client."""

Sampler = WholeGroups | EqualTokens | CustomSampler
