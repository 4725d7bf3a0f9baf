"""Seconds from the command to its exit, for one step of a model of 5,000 parameters. Nearly all of that is start-up.

    .venv/bin/python benchmarks/startup.py [--runs 5] [--timeline] [--json]

The peer is one process that imports Ray, torch and the model's class and calls `ray.init`. Its clock stops there,
before it exits. The sides alternate, after one run of each that fills the caches.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from parts.harness import TIDEMILL, comparison, new_parser, read_lines, require

from tidemill.cluster.runtime.environment import NO_OUTSIDE_REQUESTS, new_scratch

STORED = Path(__file__).parents[1] / "tests/run/stored"
PEER = """
import ray, torch
from transformers import LlamaForCausalLM
ray.init("local", include_dashboard=False)
print("ready", flush=True)
"""
TARGET_S, TARGET_TIMES_PEER = 10, 1.5
POLL_S = 0.1
MILESTONES = ("Training", "The model", "step")


@contextlib.contextmanager
def tiny_run() -> Iterator[psutil.Popen]:
    """Start the run, and check its output after the block, which must wait for it to exit."""
    with tempfile.TemporaryDirectory() as out:
        command = [*TIDEMILL, "train", STORED / "format-1/config.toml", "--out", out]
        settings = [f"--set=model.name={STORED / 'base'}", "--set=model.device=auto", "--set=train.steps=1"]
        with psutil.Popen([*command, *settings], stdout=subprocess.PIPE, text=True) as process:
            yield process
        if process.returncode or not Path(out, "model/model.safetensors").exists():
            sys.exit("No result: the run has failed.")
        require(read_lines(Path(out, "metrics.jsonl"))[-1]["train/grad_norm"] > 0, "the run has trained nothing.")


def ours() -> float:
    started = time.perf_counter()
    with tiny_run() as process:
        process.communicate()
        return time.perf_counter() - started


def peer() -> float:
    home = new_scratch()
    # Unless it finds this file at home, Ray asks the cloud providers' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    environment, started = (
        os.environ | NO_OUTSIDE_REQUESTS | {"HOME": str(home), "RAY_TMPDIR": str(home)},
        time.perf_counter(),
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", PEER], env=environment, text=True, **pipes) as process:
        is_ready, seconds = "ready\n" in process.stdout, time.perf_counter() - started
        process.communicate()
    shutil.rmtree(home, ignore_errors=True)
    require(is_ready, "the peer has failed.")
    return seconds


@dataclass
class SeenProcess:
    first_seen: float
    name: str = ""
    cpu_s: float = 0.0


def name_of(process: psutil.Process) -> str:
    words = process.cmdline() or [""]
    if words[0].startswith("ray::"):
        return words[0].strip().partition(".")[0]
    if Path(words[0]).name.startswith("python"):
        words = [word for word in words[1:] if not word.startswith("-")] or words
    return Path(words[0]).name


def timeline() -> None:
    """When each process of one run starts, with all the CPU time that it takes, and when each line is printed."""
    seen: dict[int, SeenProcess] = {}
    printed: list[tuple[float, str]] = []
    started = time.perf_counter()
    with tiny_run() as driver:
        lines = ((time.perf_counter() - started, line.strip()) for line in driver.stdout)
        (reader := threading.Thread(target=printed.extend, args=[lines])).start()
        while reader.is_alive():
            with contextlib.suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    record = seen.setdefault(process.pid, SeenProcess(time.perf_counter() - started))
                    record.name, record.cpu_s = name_of(process) or record.name, sum(process.cpu_times()[:2])
            reader.join(POLL_S)
    events = [(record.first_seen, f"starts: {record.name}, {record.cpu_s:.1f} s of CPU") for record in seen.values()]
    events += [(when, f"prints: {line:.60}") for when, line in printed if line.startswith(MILESTONES)]
    for when, event in sorted([*events, (time.perf_counter() - started, "exits")]):
        print(f"{when:5.1f} s  {event}")


def main() -> None:
    parser = new_parser(__doc__, runs=5)
    parser.add_argument("--timeline", action="store_true", help="also show where the time of one run goes")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or both sides might be timed compiling

    rounds = []
    for number in range(arguments.runs + 1):
        rounds.append((ours(), peer()))
        print(f"run {number}: Tidemill {rounds[-1][0]:.1f} s, the peer {rounds[-1][1]:.1f} s", flush=True)
    if arguments.timeline:
        timeline()
    own, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    target = max(TARGET_S, TARGET_TIMES_PEER * theirs)
    print(f"The run takes {own:.1f} s, and the peer {theirs:.1f} s. The target is {target:.1f} s.")
    if arguments.json:
        print(json.dumps({"tiny_run": comparison(own, theirs)}))


if __name__ == "__main__":
    main()
