"""A soak test of the scheduler: many tasks, some of which misbehave, on runners that are killed at random.

    python -m tests.stress.soak [--tasks 10000] [--seed 0] [--json]

It fails unless every task gets exactly one status, the right one, with each of its rollouts once; the driver's
memory stays flat; and no runner, nor any process that a workflow started, is left.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import ray
import torch

from tidemill import Experience, InferenceModel, Scheduler, SchedulerConfig, Task, Workflow
from tidemill.cluster.runtime.private import private_ray

BATCH_TASKS = 100
REPEATS = 2
LIMIT_S = 2.0
MOST_GROWTH_MB = 20
# Tasks in every 10,000 that have each fault once, and that have it always. There is at least one of each.
FAULTS = {
    "raises": (300, 50),
    "exits": (100, 20),
    "hangs": (50, 5),
    "is late": (50, 5),
    "dies": (8, 2),
    "blocks": (4, 1),
    "leaks a process": (20, 0),
}


class Unreliable(Workflow):
    is_async = True

    async def run_async(self) -> list[Experience]:
        row, fault, is_late = self.task.raw_task, None, False
        folder = Path(row["folder"])
        (folder / "processes" / str(os.getpid())).touch()
        if row["fault"] and (row["always"] or not (folder / str(row["row"])).exists()):
            (folder / str(row["row"])).touch()
            fault = row["fault"]
        match fault:
            case "raises":
                raise ValueError("as planned")
            case "exits":
                sys.exit(1)
            case "hangs":
                await asyncio.Event().wait()
            case "is late":
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
                is_late = True
            case "dies":
                os._exit(1)
            case "blocks":
                time.sleep(3600)
            case "leaks a process":
                child = subprocess.Popen(["sleep", "3600"], start_new_session=row["row"] % 2 == 0)
                (folder / "processes" / str(child.pid)).touch()
        await asyncio.sleep(random.uniform(0, 0.05))
        # Large enough that keeping results would show in the driver's memory.
        return [Experience(tokens=torch.full([1024], row["row"]), info={"is_late": is_late})]


class Soak:
    def __init__(self, tasks: int, seed: int, folder: Path, runners: int, kill_every_s: float) -> None:
        self._tasks, self._folder, self._kill_every_s = tasks, folder, kill_every_s
        self._random = random.Random(seed)
        planned = [
            (fault, always)
            for fault, shares in FAULTS.items()
            for always, share in enumerate(shares)
            for _ in range(share and max(1, share * tasks // 10_000))
        ]
        self._faults = dict(zip(self._random.sample(range(tasks), len(planned)), planned, strict=True))
        config = SchedulerConfig(runner_per_model=runners, max_concurrent_tasks=16, max_timeout=LIMIT_S)
        self._scheduler = Scheduler(config, [ray.remote(num_cpus=0)(InferenceModel).remote()])
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.memory_mb: list[float] = []

    async def run(self) -> None:
        await self._scheduler.start()
        killer = asyncio.create_task(self._kill_at_random())
        firsts = iter(range(0, self._tasks, BATCH_TASKS))

        async def feed() -> None:
            for first in firsts:
                await self._batch(range(first, min(first + BATCH_TASKS, self._tasks)))

        await asyncio.gather(*(feed() for _ in range(4)))
        killer.cancel()
        if self._scheduler.pending_tasks or self._scheduler.running_tasks:
            self.failures.append("work is left in the queue")
        self.counts["replaced runners"] = self._scheduler.replaced_runners
        await self._scheduler.stop()

    async def _batch(self, rows: range) -> None:
        faults = [self._faults.get(row, (None, False)) for row in rows]
        tasks = [
            Task(Unreliable, {"row": row, "fault": fault, "always": always, "folder": self._folder}, {}, REPEATS)
            for row, (fault, always) in zip(rows, faults, strict=True)
        ]
        numbers = self._scheduler.schedule(tasks, rows.start)
        statuses, experiences = await self._scheduler.get_results(rows.start)
        if [status.task for status in statuses] != numbers or self._scheduler.has_step(rows.start):
            self.failures.append(f"rows {rows.start} on: a status is lost or doubled")
            return
        for row, (fault, always), status in zip(rows, faults, statuses, strict=True):
            if status.ok == always:
                self.failures.append(f"row {row}, whose fault is {fault}: ok is {status.ok}. {status.message}")
            self.counts.update({"succeeded" if status.ok else "failed": 1, "retries": status.attempts - 1})
            self.counts.update({"timeouts": status.timeouts, "interruptions": status.interruptions})
        expected = [
            (row, run) for row, status in zip(rows, statuses, strict=True) if status.ok for run in range(REPEATS)
        ]
        if [(int(each.tokens[0]), each.eid.run) for each in experiences] != expected:
            self.failures.append(f"rows {rows.start} on: a rollout is lost or doubled")
        if any(each.info["is_late"] for each in experiences):
            self.failures.append(f"rows {rows.start} on: a late answer was accepted")
        self.memory_mb.append(psutil.Process().memory_info().rss / 1e6)

    async def _kill_at_random(self) -> None:
        hit: set[int] = set()
        while True:
            await asyncio.sleep(self._random.uniform(0, 2 * self._kill_every_s))
            running = self._scheduler.waiting_for(limit=self._tasks)
            # No task is hit twice, so that none runs out of retries by bad luck alone.
            spared = {each["pid"] for each in running if each["task"] in hit}
            if pids := sorted({each["pid"] for each in running} - spared):
                victim = self._random.choice(pids)
                hit.update(each["task"] for each in running if each["pid"] == victim)
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(victim).kill()
                    self.counts["kills"] += 1


def survivors(folder: Path, since: float) -> list[int]:
    """The processes with a pid file in the folder that are still alive after a few seconds."""
    alive = []
    for entry in folder.iterdir():
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(entry.name))
            if since <= process.create_time() <= entry.stat().st_mtime + 1:  # or the pid is another's by now
                alive.append(process)
    for process in psutil.wait_procs(alive, timeout=10)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_ZOMBIE:
                alive.remove(process)
    return [process.pid for process in alive if process.is_running()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runners", type=int, default=4)
    parser.add_argument("--kill-every", type=float, default=5, help="mean seconds between two kills")
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    arguments = parser.parse_args()
    if arguments.tasks < BATCH_TASKS:
        parser.error(f"--tasks must be at least {BATCH_TASKS}")

    with tempfile.TemporaryDirectory() as scratch, private_ray():
        (processes := Path(scratch, "processes")).mkdir()
        soak = Soak(arguments.tasks, arguments.seed, Path(scratch), arguments.runners, arguments.kill_every)
        started = time.monotonic()
        asyncio.run(soak.run())
        seconds = time.monotonic() - started
        # While Ray is still up, since taking that down would hide what the scheduler has left.
        if left := survivors(processes, psutil.Process().create_time()):
            soak.failures.append(f"processes are left: {left}")

    early, late = soak.memory_mb[len(soak.memory_mb) // 5], soak.memory_mb[-1]
    if late - early > MOST_GROWTH_MB:
        soak.failures.append(f"the driver's memory has grown from {early:.0f} to {late:.0f} MB")
    figures: dict[str, Any] = {"tasks": arguments.tasks, **soak.counts, "seconds": round(seconds)}
    figures |= {"driver MB after a fifth": round(early, 1), "driver MB at the end": round(late, 1)}
    print(json.dumps(figures) if arguments.json else "\n".join(f"{name}: {value}" for name, value in figures.items()))
    if soak.failures:
        sys.exit("\n".join(["The soak has failed:", *soak.failures]))


if __name__ == "__main__":
    main()
