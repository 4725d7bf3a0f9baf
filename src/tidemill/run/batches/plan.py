"""Which training tasks a step runs, and how many of them it waits for. No I/O.

With over-rollout, a step leaves its slowest tasks behind. Once they add up to a step's worth, they join a step that
waits for everything, as the last step does too. So each is trained on exactly once, none is left behind twice,
and the slow tasks cost one wait together rather than one each.
"""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from tidemill.run.config import LoopConfig


class TaskCursor:
    """The numbers of the training tasks that have yet to run: those `skipped`, and all from `position` on."""

    def __init__(self, position: int, skipped: Iterable[int]) -> None:
        self.position, self.skipped = position, sorted(skipped)

    def take(self, count: int) -> list[int]:
        """Remove and return the lowest numbers."""
        taken = [*self.skipped, *range(self.position, self.position + count)][:count]
        self.remove(taken)
        return taken

    def remove(self, numbers: Iterable[int]) -> None:
        end = max(self.position, max(gone := set(numbers), default=-1) + 1)
        self.skipped = [number for number in [*self.skipped, *range(self.position, end)] if number not in gone]
        self.position = end


@dataclass(frozen=True)
class StepPlan:
    step: int
    numbers: list[int]
    wait_for: int
    carried_over: Mapping[int, int]
    """The tasks that earlier steps left behind, each with the step that did."""


def plan_step(
    step: int, fresh: list[int], left_behind: Mapping[int, int], config: LoopConfig, ratio: float
) -> StepPlan:
    if not ratio or step == config.steps or len(left_behind) >= config.tasks_per_step:
        return StepPlan(step, [*left_behind, *fresh], len(left_behind) + len(fresh), dict(left_behind))
    optional = math.floor(round(len(fresh) * ratio, 9))  # 0.29 * 100 is just under 29
    return StepPlan(step, fresh, max(1, len(fresh) - optional), {})


def left_behind_after(
    step: int, before: Mapping[int, int], ended: Container[int], left: Iterable[int]
) -> dict[int, int]:
    """The tasks that wait for a later step, each with the step that has left it behind."""
    return {number: since for number, since in before.items() if number not in ended} | dict.fromkeys(left, step)
