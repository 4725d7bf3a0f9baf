"""Trinity-RFT's side of `scheduler.py`. Its results stay serialised until they are checked, outside the timing."""

import asyncio
import os
import time
from collections.abc import Callable
from itertools import count

import ray
import torch
from parts.scheduler.cases import RUNNERS, measure, report
from trinity.common.config import Config
from trinity.common.experience import Experience
from trinity.common.models.allocator import Allocator
from trinity.common.workflows import Task, Workflow
from trinity.explorer.scheduler import Scheduler


class Model:
    async def get_model_version(self) -> int:
        return 0


class Waits(Workflow):
    is_async = True

    async def run_async(self) -> list[Experience]:
        if seconds := self.task.raw_task["seconds"]:
            await asyncio.sleep(seconds)
        tokens = torch.zeros(8, dtype=torch.int32)
        return [Experience(tokens=tokens, prompt_length=1, info={"row": self.task.raw_task["row"]})]


class Hangs(Workflow):
    def run(self) -> list[Experience]:
        time.sleep(3600)
        return []


class Trinity:
    def __init__(self) -> None:
        config = Config()
        explorer, model = config.explorer, config.explorer.rollout_model
        config.ray_namespace = model.ray_namespace = ray.get_runtime_context().namespace
        explorer.runner_per_model, explorer.concurrent_mode = RUNNERS, os.environ["CONCURRENT_MODE"]
        model.engine_num, model.model_path = 1, "dummy"
        name = Allocator(explorer).get_actor_name("rollout", 0, 0)
        self._model = ray.remote(Model).options(name=name, num_cpus=0).remote()
        self.scheduler = Scheduler(config)
        self._batches = count()

    def task(self, row: int, *, repeats: int = 1, seconds: float = 0, hangs: bool = False) -> Task:
        return Task(workflow=Hangs if hangs else Waits, raw_task={"row": row, "seconds": seconds}, repeat_times=repeats)

    async def run(self, tasks: list[Task], timeout: float | None = None) -> Callable[[], list[tuple[int, int]]]:
        self.scheduler.schedule(tasks, batch := next(self._batches))
        _, payloads = await self.scheduler.get_payload_results(batch, timeout=timeout)
        return lambda: [(e.info["row"], e.eid.run) for each in payloads for e in Experience.deserialize_many(each)]


async def main(cases: list[str]) -> dict[str, float]:
    side = Trinity()
    await side.scheduler.start()
    figures = await measure(side, cases)
    await side.scheduler.stop()
    return figures


if __name__ == "__main__":
    report(main)
