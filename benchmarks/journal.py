"""What the journal keeps through `kill -9`, and what it costs a step.

    python benchmarks/journal.py [--cases kept_sync ...] [--kills 5] [--seed 0] [--json]

kept_sync, kept_ready: the quickstart's model plays episodes of 15 to 25 s, 4 tasks x 4 a step. The driver is killed at
random moments, and started again. Of the episodes that had finished at a kill and were in no step yet, it gives the
share that never ran again. An episode of an earlier step that runs again counts against that too.

cost: the share of the quickstart's step time that goes to reading groups from the store, which a step waits for, and to
the CPU time of the journal's thread, as if none of that overlapped with other work. That thread's wait for the disk is
given apart, since no step waits for it.

cost_long: the time to read, write and sync a group of 16 episodes of 32,000 tokens.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from parts.harness import BENCHMARKS, MODEL, TIDEMILL, Figures, new_parser, read_lines, require, show

TASKS, GROUP_SIZE, LONGEST_LIFE_S = 4, 4, 60
CONFIG = f"""
model.name = "{MODEL}"
data.train = "train.jsonl"
workflow = {{ environment = "{BENCHMARKS}/parts/journal/slow_environment.py:SlowEnvironment", args.log = "LOG" }}
rollout = {{ group_size = {GROUP_SIZE}, max_new_tokens = 4 }}
train = {{ steps = 1000, tasks_per_step = {TASKS}, learning_rate = 1e-6, keep_checkpoints = 1 }}
"""


def kept(settings: list[str], kills: int, seed: int) -> Figures:
    chance, at_stake, lost = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch), Path(scratch, "finished")
        (folder / "config.toml").write_text(CONFIG.replace("LOG", str(log)))
        (folder / "train.jsonl").write_text("".join(json.dumps({"number": row}) + "\n" for row in range(4000)))
        command = [*TIDEMILL, "train", folder / "config.toml", "--out", folder / "run", *settings]
        finished, trained, unsettled = Counter[int](), set[int](), set[int]()

        def take_stock() -> None:
            finished.update(map(int, log.read_text().split()))
            log.unlink()

        def ledger() -> list[dict[str, Any]]:
            path = folder / "run/ledger.jsonl"
            return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

        for _ in range(kills):
            with subprocess.Popen(command, stdout=sys.stderr) as driver:
                _wait_for(log.exists, driver)
                time.sleep(chance.uniform(20, LONGEST_LIFE_S))
                driver.kill()
            time.sleep(5)  # for its runners to end
            take_stock()
            trained |= {entry["row"] for entry in ledger()}
            at_stake += sum(min(count, GROUP_SIZE) for row, count in finished.items() if row not in trained)
            unsettled |= finished.keys()
        with subprocess.Popen(command, stdout=sys.stderr) as driver:
            _wait_for(lambda: log.exists() and unsettled <= {entry["row"] for entry in ledger()}, driver)
            driver.kill()
        time.sleep(5)
        take_stock()
        lost = sum(finished[row] - GROUP_SIZE for row in unsettled)
        require(all(finished[row] >= GROUP_SIZE for row in unsettled), "a task was trained on too few episodes")
    require(at_stake, "no kill has found a finished, untrained episode")
    return {"finished_and_untrained": at_stake, "run_again": lost, "kept": round(1 - lost / at_stake, 3)}


def cost() -> Figures:
    import tidemill
    from tidemill.run.batches.sampling import GroupSampler
    from tidemill.run.journal.file import JournalFile

    seconds = Counter[str]()

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, cpu_before = time.perf_counter(), time.thread_time()
            try:
                return method(*arguments)
            finally:
                seconds["writer_cpu"] += (cpu := time.thread_time() - cpu_before)
                seconds["writer_waiting"] += time.perf_counter() - started - cpu

        return call

    async def accept(*arguments: Any, original: Callable[..., Any] = GroupSampler._accept) -> Any:
        started = time.perf_counter()
        group = await original(*arguments)
        seconds["read"] += time.perf_counter() - started
        return group

    writes = {name: timed(getattr(JournalFile, name)) for name in ("append", "sync", "keep_only")}
    config = Path(tidemill.__file__).with_name("recipes") / "quickstart/config.toml"
    with (
        mock.patch.multiple(JournalFile, **writes),
        mock.patch.object(GroupSampler, "_accept", accept),
        tempfile.TemporaryDirectory() as folder,
    ):
        tidemill.train(config, out=folder, overrides=["data.eval="])
        steps = [line["time/step"] for line in read_lines(Path(folder, "metrics.jsonl"))]
    by_part = {f"{name}_ms": round(1000 * total / len(steps), 2) for name, total in seconds.items()}
    return by_part | {
        "step_ms": round(1000 * sum(steps) / len(steps)),
        "share": round((seconds["read"] + seconds["writer_cpu"]) / sum(steps), 4),
        "share_with_waiting": round(seconds.total() / sum(steps), 4),
    }


async def cost_long(episodes: int = 16, tokens: int = 32_000) -> Figures:
    import torch

    from tidemill import EID, Experience, store
    from tidemill.rollout.runner.rows import to_columns
    from tidemill.run.journal.journal import Journal
    from tidemill.run.journal.records import GroupRecord

    fields = {"logprobs": torch.rand(tokens - 1), "response_text": "word" * tokens}
    columns = to_columns(
        [Experience(tokens=torch.arange(tokens), eid=EID(run=run), **fields) for run in range(episodes)]
    )
    times = []
    with store.serve() as server, store.connect(server.address) as client, tempfile.TemporaryDirectory() as folder:
        rows = client.put(columns, global_step=1)
        for _ in range(21):
            journal, started = Journal(Path(folder, "journal.bin"), print), time.perf_counter()
            cells = await client._get_cells_async(rows)
            sizes = {name: (each.type, each.sizes) for name, each in cells.items()}
            journal.add_group(GroupRecord("", "train/0", 0, 1, None, 0, {"ok": True}, sizes), cells)
            await journal.close()
            times.append(time.perf_counter() - started)
        size = journal.path.stat().st_size / len(times)
    return {"ms": round(1000 * median(times), 1), "bytes_per_token": round(size / episodes / tokens, 1)}


def _wait_for(condition: Callable[[], object], driver: subprocess.Popen[bytes]) -> None:
    while not condition():
        require(driver.poll() is None, "the run has ended")
        time.sleep(0.2)


def main() -> None:
    parser = new_parser(__doc__, cases=["kept_sync", "kept_ready", "cost", "cost_long"])
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ready = ["--set=train.take_ready=true", "--set=train.max_staleness=4"]
    cases: dict[str, Callable[[], Figures]] = {
        "kept_sync": partial(kept, [], arguments.kills, arguments.seed),
        "kept_ready": partial(kept, ready, arguments.kills, arguments.seed),
        "cost": cost,
        "cost_long": lambda: asyncio.run(cost_long()),
    }
    results = {}
    for case in arguments.cases:
        results[case] = cases[case]()
        show(case, results[case], "g")
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
