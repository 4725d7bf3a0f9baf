"""How soon the dashboard answers for a run with a million rollouts, written here from random words.

    python benchmarks/dashboard.py [--steps 2000] [--tasks 64] [--json]

A step has so many tasks of 8 answers. Each view is asked for as the page asks, page by page until it has ten groups or
there are no more, first of a server that has just started and then once more.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx2
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.data.config import DataConfig
from tidemill.model.config import ModelConfig
from tidemill.run.config import RunConfig, TrainConfig
from tidemill.run.folder.record import ROLLOUTS
from tidemill.run.folder.run_folder import RunFolder

GROUP_SIZE, ROWS, METRICS = 8, 10_000, 40
VIEWS = {
    "runs": ("runs", {}),
    "curves": ("curves", {}),
    "latest groups": ("groups", {}),
    "one step": ("groups", {"step": 1}),
    "a common word": ("groups", {"search": "w17 "}),
    "one task": ("groups", {"source": "", "row": 7}),
    "failures": ("failures", {}),
    "a word of the first step alone": ("groups", {"search": "needle"}),
}


def write_run(folder: RunFolder, steps: int, tasks: int) -> None:
    chance = random.Random(0)
    texts = [" ".join(f"w{chance.randrange(5000)}" for _ in range(80)) for _ in range(ROWS)]
    config = RunConfig(model=ModelConfig(name="a/model"), data=DataConfig(), train=TrainConfig(steps=steps))
    (folder.path / "rollouts").mkdir()
    (folder.path / "run.json").write_text(json.dumps({"format_version": 1, "config": asdict(config)}))
    for step in range(1, steps + 1):
        numbers = range((step - 1) * tasks, step * tasks)
        entries = [{"task": f"train/{number}", "row": number % ROWS, "step": step} for number in numbers]
        turns = [
            entry
            | {"split": "train", "source": "", "run": run, "turn": 0, "reward": chance.random(), "response_tokens": 80}
            | {"prompt": texts[entry["row"]], "response": chance.choice(texts) + " needle" * (step == 1)}
            for entry in entries
            for run in range(GROUP_SIZE)
        ]
        pq.write_table(pa.Table.from_pylist(turns, ROLLOUTS), folder.rollouts(step, "train"), compression="zstd")
        folder.ledger.append(entry | {"outcome": "trained", "attempts": 1} for entry in entries)
        folder.metrics.append([{"step": step} | {f"metric/{name}": chance.random() for name in range(METRICS)}])


def view(client: httpx2.Client, path: str, query: dict[str, Any]) -> tuple[float, float]:
    """The seconds in all, and those of the slowest request."""
    waits, found, cursor = [], 0, {}
    while cursor is not None and found < 10:
        started = time.monotonic()
        answer = client.get(path, params=query | cursor).raise_for_status().json()
        waits.append(time.monotonic() - started)
        found, cursor = (found + len(answer["groups"]), answer["next"]) if path == "groups" else (10, None)
    if not found:
        sys.exit(f"No result: nothing was found for {query}.")
    return sum(waits), max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--tasks", type=int, default=64)
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        write_run(RunFolder(folder := Path(scratch)), arguments.steps, arguments.tasks)
        command = [sys.executable, "-m", "tidemill", "dashboard", scratch, "--port", "0"]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.search(r"http\S+", server.stdout.readline())[0]
                client = httpx2.Client(base_url=f"{url}internal", trust_env=False)
                for name, (path, query) in VIEWS.items():
                    (first, slowest), (again, _) = (view(client, path, {"run": folder.name} | query) for _ in range(2))
                    results[name] = {"first": first, "again": again, "slowest_request": slowest}
                    print(f"{name}: {first:.3f} s, then {again:.3f} s. The slowest request took {slowest:.3f} s")
                print(f"The server has {server.memory_info().rss / 1e6:.0f} MB")
            finally:
                server.terminate()
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
