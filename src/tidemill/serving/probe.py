"""Whether a server computes with the weights that it was told to load. No I/O."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# On the mean absolute difference. Two implementations in bfloat16 differ by a few hundredths.
_TOLERANCES = {"float32": 2e-3, "bfloat16": 0.2}
_UNMOVED_UPDATES = 3


class ProbeScores(NamedTuple):
    """The trainer's log-probabilities of a few fixed tokens."""

    tokens: list[int]
    logprobs: list[float]
    dtype: str


class Probe:
    """Compares one server's log-probabilities of the same few tokens with the trainer's, update after update.

    A small update moves them by less than the two differ anyway. So it also notices when the server's stay exactly
    the same while the trainer's move.
    """

    def __init__(self) -> None:
        self._last: tuple[Sequence[float], Sequence[float]] | None = None
        self._unmoved = 0

    def fault(self, server: Sequence[float], trainer: Sequence[float], dtype: str) -> str | None:
        gap, last, self._last = _gap(server, trainer), self._last, (server, trainer)
        if not gap <= _TOLERANCES[dtype]:
            return f"its log-probabilities differ from the trainer's by {gap:.2g} a token, in {dtype}"
        if last is None or _gap(server, last[0]):
            self._unmoved = 0
        elif _gap(trainer, last[1]) > 1e-5:
            self._unmoved += 1
        if self._unmoved >= _UNMOVED_UPDATES:
            return (
                f"its log-probabilities have stayed the same through {self._unmoved} updates that moved the trainer's"
            )
        return None


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))
