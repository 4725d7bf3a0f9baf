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
_SURE_RATE = 0.4
"""From this rate on, a task is always run. So one that is hard, and has most to teach, is not starved by chance."""
_HALF_LIFE_STEPS = 4


class SpreadRate(NamedTuple):
    """The share of groups that have had a spread, in which a group's weight decays with its age."""

    value: float
    weight: float
    step: int | None = None

    def after(self, step: int, has_spread: bool) -> "SpreadRate":
        age = 0 if self.step is None else step - self.step
        weight = self.weight * 0.5 ** (age / _HALF_LIFE_STEPS) + 1
        return SpreadRate(self.value + (has_spread - self.value) / weight, weight, step)


# Before any group. One says much about its own row, and little about a whole category.
_OF_A_ROW, _OF_A_CATEGORY = SpreadRate(1.0, 0.1), SpreadRate(1.0, 4.0)


class DifficultyFilter:
    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self._sources, self._seed = {source.name: source for source in sources}, seed
        self._rates: dict[tuple[str, int | str], SpreadRate] = {}

    def observe(self, entries: Iterable[Mapping[str, Any]]) -> None:
        """Takes the ledger's entries, in its order."""
        for entry in (each for each in entries if "has_spread" in each):
            keys = self._keys(entry.get("source", ""), entry["row"])
            for key, prior in zip(keys, (_OF_A_ROW, _OF_A_CATEGORY), strict=False):
                self._rates[key] = self._rates.get(key, prior).after(entry["step"], entry["has_spread"])

    def chance(self, source: str, row: int) -> float:
        """Of being run. It follows the row's rate, or its category's until it has one."""
        rates = (self._rates[key].value for key in self._keys(source, row) if key in self._rates)
        return min(1.0, max(LEAST_CHANCE, next(rates, 1.0) / _SURE_RATE))

    def skips(self, number: int) -> bool:
        (task,) = training_rows([*self._sources.values()], [number], self._seed)
        return derive_seed("difficulty", self._seed, number) / 2**63 >= self.chance(task.source.name, task.row)

    def _keys(self, source: str, row: int) -> list[tuple[str, int | str]]:
        categories = self._sources[source].categories
        return [(source, row), (source, categories[row])] if categories else [(source, row)]
