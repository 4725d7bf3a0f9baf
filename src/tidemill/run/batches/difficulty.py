"""Difficulty filtering: which tasks to skip, because their groups would probably have equal rewards. No I/O.

Its state is a function of the ledger, so a checkpoint needs nothing more. Whether a task is skipped is a function of
that state and the task's number, so a resume decides as the unbroken run did.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tidemill.core.seeds import derive_seed
from tidemill.run.batches.tasks import training_rows
from tidemill.run.inputs.sources import Source

LEAST_CHANCE = 0.1
"""Of being run, so that a task which the policy has grown into, or has forgotten, is found again."""
_HALF_LIFE_STEPS = 3


class SpreadRate(NamedTuple):
    """The share of groups that have had a spread, in which a group's weight decays with its age."""

    value: float = 1.0
    weight: float = 0.25
    """At first a quarter of a group's, so that one group without a spread leaves a rate of 0.2."""
    step: int | None = None

    def after(self, step: int, has_spread: bool) -> "SpreadRate":
        age = 0 if self.step is None else step - self.step
        weight = self.weight * 0.5 ** (age / _HALF_LIFE_STEPS) + 1
        return SpreadRate(self.value + (has_spread - self.value) / weight, weight, step)


class DifficultyFilter:
    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self._sources, self._seed = {source.name: source for source in sources}, seed
        self._rates: dict[tuple[str, int | str], SpreadRate] = {}

    def observe(self, entries: Iterable[Mapping[str, Any]]) -> None:
        """Takes the ledger's entries, in its order."""
        for entry in (each for each in entries if "has_spread" in each):
            for key in self._keys(entry.get("source", ""), entry["row"]):
                self._rates[key] = self._rates.get(key, SpreadRate()).after(entry["step"], entry["has_spread"])

    def chance(self, source: str, row: int) -> float:
        """Of being run: the row's rate, or its category's until it has one."""
        rates = (self._rates[key] for key in self._keys(source, row) if key in self._rates)
        return max(LEAST_CHANCE, next(rates, SpreadRate()).value)

    def skips(self, number: int) -> bool:
        (task,) = training_rows([*self._sources.values()], [number], self._seed)
        return derive_seed("difficulty", self._seed, number) / 2**63 >= self.chance(task.source.name, task.row)

    def _keys(self, source: str, row: int) -> list[tuple[str, int | str]]:
        categories = self._sources[source].categories
        return [(source, row), (source, categories[row])] if categories else [(source, row)]
