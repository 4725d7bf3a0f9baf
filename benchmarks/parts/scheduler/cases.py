"""The cases of `scheduler.py`, written once for both schedulers."""

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from parts.harness import Figures, send_result

from tidemill.cluster.runtime.private import private_ray

RUNNERS = 4
NOOP_TASKS = 2000
LATENCY_TASKS = 50
WAITING = {"tasks": 64, "repeats": 8, "seconds": 0.2}
DEADLINE_S = 1.0


class Side(Protocol):
    async def run(self, tasks: list[Any], timeout: float | None = None) -> Callable[[], list[tuple[int, int]]]:
        """Schedule the tasks as a new batch, and wait. The function returned gives each result's row and rollout."""

    def task(self, row: int, *, repeats: int = 1, seconds: float = 0, hangs: bool = False) -> Any: ...


async def timed(side: Side, count: int, repeats: int = 1, seconds: float = 0) -> float:
    tasks = [side.task(row, repeats=repeats, seconds=seconds) for row in range(count)]
    started = time.perf_counter()
    results = await side.run(tasks)
    elapsed = time.perf_counter() - started
    if sorted(results()) != [(row, rollout) for row in range(count) for rollout in range(repeats)]:
        sys.exit("The results are not those of the tasks.")
    return elapsed


async def noop(side: Side) -> float:
    return NOOP_TASKS / await timed(side, NOOP_TASKS)


async def latency(side: Side) -> float:
    return 1000 * statistics.median([await timed(side, 1) for _ in range(LATENCY_TASKS)])


async def waiting(side: Side) -> float:
    return await timed(side, int(WAITING["tasks"]), int(WAITING["repeats"]), WAITING["seconds"])


async def recovery(side: Side) -> float:
    tasks = [side.task(row, hangs=row == 0) for row in range(RUNNERS)]
    started = time.perf_counter()
    results = await side.run(tasks, DEADLINE_S)
    held = time.perf_counter() - started - DEADLINE_S
    if sorted(results()) != [(row, 0) for row in range(1, RUNNERS)]:
        sys.exit("The tasks beside the hung one did not all come back.")
    return held


async def measure(side: Side, cases: list[str]) -> Figures:
    await timed(side, 100)  # to warm up
    # Recovery is last, since the new runner that it starts would disturb the others.
    return {case.__name__: await case(side) for case in (noop, latency, waiting, recovery) if case.__name__ in cases}


def report(work: Callable[[list[str]], Awaitable[Figures]]) -> None:
    """Run `work` on the cases named in the arguments, on a private Ray, and send its figures."""

    async def run() -> Figures:
        return await work(sys.argv[1:])

    with private_ray():
        figures = asyncio.run(run())
    send_result(figures)
