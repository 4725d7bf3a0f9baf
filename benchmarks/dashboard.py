"""How soon the dashboard answers for a run with a million rollouts, written here from random words.

    python benchmarks/dashboard.py [--steps 2000] [--tasks 64] [--json]

A step has so many tasks of 8 rollouts. Each view is asked for as the page asks, page by page until it has ten groups or
there are no more, first of a server that has just started and then once more.
"""

import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx2
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from parts.harness import BENCHMARKS, TIDEMILL, new_parser, require

from tidemill.run.folder.record import ROLLOUTS

MANIFEST = BENCHMARKS.parent / "tests/run/stored/format-1/run/run.json"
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


def write_run(folder: Path, steps: int, tasks: int) -> None:
    chance = random.Random(0)
    texts = [" ".join(f"w{chance.randrange(5000)}" for _ in range(80)) for _ in range(ROWS)]
    manifest = json.loads(MANIFEST.read_text())
    manifest["config"]["train"]["steps"] = steps
    (folder / "rollouts").mkdir()
    (folder / "run.json").write_text(json.dumps(manifest))
    for step in range(1, steps + 1):
        numbers = range((step - 1) * tasks, step * tasks)
        entries = [{"task": f"train/{number}", "row": number % ROWS, "step": step} for number in numbers]
        turns = [
            entry
            | {"split": "train", "source": "", "run": rollout, "turn": 0, "reward": chance.random()}
            | {"prompt": texts[entry["row"]], "response": chance.choice(texts) + " needle" * (step == 1)}
            | {"response_tokens": 80}
            for entry in entries
            for rollout in range(GROUP_SIZE)
        ]
        table = pa.Table.from_pylist(turns, ROLLOUTS)
        pq.write_table(table, folder / f"rollouts/{step:06}-train.parquet", compression="zstd")
        append_lines(folder / "ledger.jsonl", [entry | {"outcome": "trained", "attempts": 1} for entry in entries])
        metrics = {f"metric/{name}": chance.random() for name in range(METRICS)}
        append_lines(folder / "metrics.jsonl", [{"step": step} | metrics])


def append_lines(path: Path, records: list[dict[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def view(client: httpx2.Client, path: str, query: dict[str, Any]) -> tuple[float, float]:
    """The seconds in all, and those of the slowest request."""
    waits, found, cursor = [], 0, {}
    while cursor is not None and found < 10:
        started = time.monotonic()
        answer = client.get(path, params=query | cursor).raise_for_status().json()
        waits.append(time.monotonic() - started)
        found, cursor = (found + len(answer["groups"]), answer["next"]) if path == "groups" else (10, None)
    require(found, f"nothing was found for {query}.")
    return sum(waits), max(waits)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--tasks", type=int, default=64)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        write_run(folder := Path(scratch), arguments.steps, arguments.tasks)
        command = [*TIDEMILL, "dashboard", scratch, "--port", "0"]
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
