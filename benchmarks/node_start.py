"""Seconds from scheduling a task, with no node to run it, to its result: the `local` fleet beside doing it by hand.

    .venv/bin/python benchmarks/node_start.py [--runs 5] [--json]

By hand, a process starts a Ray node with the same settings, and a scheduler then starts one runner there. That skips
the `ray start` command's own start-up. Each run is a fresh process on a fresh Ray, and the sides alternate.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
import torch
from parts.harness import comparison, new_parser, run_part, send_result

from tidemill import Experience, InferenceModel, Scheduler, SchedulerConfig, Task, Workflow
from tidemill.cluster.runtime.environment import LOW_OVERHEAD, OBJECT_STORE_BYTES, new_scratch
from tidemill.cluster.runtime.private import private_ray
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.actors.workload import fleet_for
from tidemill.run.config.file import load_config
from tidemill.serving.engine_pool import EnginePool

CONFIG = """
model.name = "unused"
data.train = "unused"
reward.name = "exact_match"
fleet.provider = "local"
"""
NODE = f"""
import os, shutil, sys
os.environ.update({LOW_OVERHEAD})
from tidemill.cluster.runtime.ray_internals import JoinedNode
resources = {{"CPU": 1, "new": 1, "object_store_memory": {OBJECT_STORE_BYTES}}}
node = JoinedNode(sys.argv[1], "127.0.0.1", "new", sys.argv[2], resources)
print(flush=True)
sys.stdin.read()
shutil.rmtree(sys.argv[2], ignore_errors=True)
"""
SETTLING_S = 3.0


class Locates(Workflow):
    def run(self) -> list[Experience]:
        return [Experience(tokens=torch.zeros(1), info={"node": ray.get_runtime_context().get_node_id()})]


async def first_result(scheduler: Scheduler) -> float:
    """Run one task. Returns the time at which its result arrived."""
    scheduler.schedule([Task(Locates)], 0)
    _, (experience,) = await scheduler.get_results(0)
    came = time.perf_counter()
    if experience.info["node"] == ray.get_runtime_context().get_node_id():
        sys.exit("The task ran on the head.")
    return came


async def fleet(model: Any, folder: Path) -> float:
    (folder / "config.toml").write_text(CONFIG)
    config = load_config(folder / "config.toml", [])
    scheduler = ElasticScheduler(config.scheduler)
    scheduler.use_engines({"dummy": model})
    await scheduler.start()
    run_folder, display = SimpleNamespace(blocks=folder), SimpleNamespace(say=print, warn=print)
    async with fleet_for(config, scheduler, EnginePool(None, print, print, print), run_folder, display):
        await asyncio.sleep(SETTLING_S)
        started = time.perf_counter()
        return await first_result(scheduler) - started


async def by_hand(model: Any, folder: Path) -> float:
    await asyncio.sleep(SETTLING_S)
    started = time.perf_counter()
    command = [sys.executable, "-c", NODE, ray.get_runtime_context().gcs_address, new_scratch()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:
        node.stdout.readline()
        scheduler = Scheduler(SchedulerConfig(runner_per_model=1, runner_resources={"new": 1}), [model])
        await scheduler.start()
        seconds = await first_result(scheduler) - started
        await scheduler.stop()
    return seconds


SIDES = {"fleet": fleet, "by_hand": by_hand}


def measure(side: str) -> None:
    with private_ray(), tempfile.TemporaryDirectory() as folder:
        model = ray.remote(num_cpus=0)(InferenceModel).remote()
        ray.get(model.__ray_ready__.remote())
        send_result(asyncio.run(SIDES[side](model, Path(folder))))


def run(side: str) -> float:
    seconds = run_part("node_start", "--side", side)
    print(f"{side}: {seconds:.2f} s", flush=True)
    return seconds


def main() -> None:
    parser = new_parser(__doc__, runs=5)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure(arguments.side)
        return
    rounds = [[run(side) for side in SIDES] for _ in range(arguments.runs)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    print(f"The fleet takes {ours:.2f} s, and by hand it takes {peer:.2f} s: {ours - peer:+.2f} s.")
    if arguments.json:
        print(json.dumps({"first_result": comparison(ours, peer)}))


if __name__ == "__main__":
    main()
