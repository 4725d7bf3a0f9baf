"""How long `tidemill check` takes on a large task file of each format, and how much memory. Linux only.

    python benchmarks/task_files.py [--rows 1000000] [--json]

That is all that a run does with the file before it starts: reading it, checking every row, and measuring the prompts.
Download the quickstart's model first.
"""

import csv
import gzip
import json
import os
import statistics
import subprocess
import tempfile
import time
from multiprocessing import Process
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from parts.harness import MODEL, TIDEMILL, new_parser, require

CONFIG = f'model.name = "{MODEL}"\nreward.name = "exact_match"\n'
FILES = ["tasks.jsonl", "tasks.jsonl.gz", "tasks.json", "tasks.csv", "tasks.parquet"]


def write_files(folder: Path, count: int) -> None:
    story = "A mill grinds {} sacks on Monday, and twice as many on Tuesday. How many does it grind in all?"
    rows = [{"prompt": story.format(number), "answer": str(3 * number)} for number in range(count)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    (folder / "tasks.jsonl").write_bytes(lines)
    (folder / "tasks.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (folder / "tasks.json").write_text(json.dumps(rows))
    with (folder / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *map(dict.values, rows)])
    pq.write_table(pa.Table.from_pylist(rows), folder / "tasks.parquet")
    (folder / "config.toml").write_text(CONFIG)


def check(file: Path, count: int) -> tuple[float, float]:
    command = [*TIDEMILL, "check", file.parent, "--set", f"data.train={file}"]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        shown, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    require(f"Tasks: {count:,} to train on" in shown, f"{file.name} was not read whole.")
    return time.monotonic() - started, usage.ru_maxrss / 1e6


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        # In another process, since a child's peak memory counts what its parent held when it began.
        (writer := Process(target=write_files, args=(Path(scratch), arguments.rows))).start()
        writer.join()
        for name in FILES:
            seconds, peaks = zip(*(check(Path(scratch, name), arguments.rows) for _ in range(3)), strict=True)
            results[name] = {"seconds": statistics.median(seconds), "peak_gb": max(peaks)}
            print("{}: {seconds:.1f} s, {peak_gb:.2f} GB".format(name, **results[name]), flush=True)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
