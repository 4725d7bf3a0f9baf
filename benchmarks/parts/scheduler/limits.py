"""The limit for `scheduler.py`: plain calls of async Ray actors, with no workflow, experience, retry or timeout."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Iterable
from typing import Any

import ray
from parts.scheduler.cases import LATENCY_TASKS, NOOP_TASKS, RUNNERS, WAITING, report

BATCH = 64


class Echo:
    async def echo(self, value: Any, seconds: float = 0, repeats: int = 1) -> Any:
        if seconds:
            await asyncio.gather(*(asyncio.sleep(seconds) for _ in range(repeats)))
        return value


async def main(cases: list[str]) -> dict[str, float]:
    actors = [ray.remote(num_cpus=0)(Echo).remote() for _ in range(RUNNERS)]

    async def timed(values: Iterable[Any], *more: Any) -> float:
        values, started = list(values), time.perf_counter()
        calls: list[Awaitable[Any]] = [actors[i % RUNNERS].echo.remote(each, *more) for i, each in enumerate(values)]
        echoed = await asyncio.gather(*calls)
        elapsed = time.perf_counter() - started
        assert echoed == values
        return elapsed

    await timed(range(100))
    batches = [list(range(first, first + BATCH)) for first in range(0, 200 * BATCH, BATCH)]
    figures = {
        "noop": NOOP_TASKS / await timed(range(NOOP_TASKS)),
        "noop_batched": len(batches) * BATCH / await timed(batches),
        "latency": 1000 * statistics.median([await timed([0]) for _ in range(LATENCY_TASKS)]),
        "waiting": await timed(range(int(WAITING["tasks"])), WAITING["seconds"], WAITING["repeats"]),
    }
    return {name: value for name, value in figures.items() if name.partition("_")[0] in cases}


if __name__ == "__main__":
    report(main)
