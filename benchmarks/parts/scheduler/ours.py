"""Tidemill's side of `scheduler.py`. With `noop`, also a task's cost as the queue grows, and a runner's memory."""

import asyncio
import os
import time
from collections.abc import Callable
from itertools import count

import psutil
import ray
import torch
from parts.scheduler.cases import RUNNERS, measure, report, timed

from tidemill import Experience, InferenceModel, Scheduler, SchedulerConfig, Task, Workflow


class Waits(Workflow):
    is_async = True

    async def run_async(self) -> list[Experience]:
        if seconds := self.task.raw_task["seconds"]:
            await asyncio.sleep(seconds)
        return [Experience(tokens=torch.zeros(8, dtype=torch.int32), info={"row": self.task.raw_task["row"]})]


class Hangs(Workflow):
    def run(self) -> list[Experience]:
        time.sleep(3600)
        return []


class Locates(Workflow):
    def run(self) -> list[Experience]:
        return [Experience(tokens=torch.zeros(1), info={"pid": os.getpid()})]


class Tidemill:
    def __init__(self) -> None:
        model = ray.remote(num_cpus=0)(InferenceModel).remote()
        self.scheduler = Scheduler(SchedulerConfig(runner_per_model=RUNNERS), [model])
        self._batches = count()

    def task(self, row: int, *, repeats: int = 1, seconds: float = 0, hangs: bool = False) -> Task:
        return Task(Hangs if hangs else Waits, {"row": row, "seconds": seconds}, repeat_times=repeats)

    async def run(self, tasks: list[Task], timeout: float | None = None) -> Callable[[], list[tuple[int, int]]]:
        self.scheduler.schedule(tasks, batch := next(self._batches))
        _, experiences = await self.scheduler.get_results(batch, timeout=timeout)
        return lambda: [(each.info["row"], each.eid.run) for each in experiences]

    async def largest_runner_mb(self) -> float:
        self.scheduler.schedule([Task(Locates)] * RUNNERS, "memory")
        _, experiences = await self.scheduler.get_results("memory")
        return max(psutil.Process(each.info["pid"]).memory_full_info().uss for each in experiences) / 1e6


async def main(cases: list[str]) -> dict[str, float]:
    side = Tidemill()
    await side.scheduler.start()
    figures = await measure(side, [case for case in cases if case != "recovery"])
    if "noop" in cases:
        for queued in (1000, 10_000, 100_000):
            figures[f"microseconds a task with {queued} queued"] = 1e6 * await timed(side, queued) / queued
        figures["MB of a runner's own"] = await side.largest_runner_mb()
    figures |= await measure(side, [case for case in cases if case == "recovery"])
    await side.scheduler.stop()
    return figures


if __name__ == "__main__":
    report(main)
