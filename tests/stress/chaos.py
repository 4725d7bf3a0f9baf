"""Kills a run's processes at random moments, and checks what the run has recorded. Linux only.

    python -m tests.stress.chaos [--kills 50] [--seed 0] [--set KEY=VALUE] [--json]

The run is asynchronous, with a tiny model, two ranks, two engines and two storage units. The kinds of process take
turns in a random order. A kill comes at any moment of a step, while a checkpoint is written, or while the run is still
recovering from the last one. A killed driver is started again with the same command.

It fails unless the run finishes, each step and task is recorded once, every row has had its turns, no trained token is
older than the bound, and no process is left.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from tests import project, tiny
from tidemill.cluster.runtime.environment import adopt_orphans, kill_descendants
from tidemill.run.folder.durable import is_partial

TITLES = {"runner": "Runner", "engine": "Replica", "unit": "Unit", "controller": "Controller", "rank": "Learner"}
KINDS = [*TITLES, "driver"]
MOMENTS = ["in a step", "in a checkpoint", "in a recovery"]
STEPS_PER_KILL, TASKS_PER_STEP, ROWS, GROUP_SIZE, MAX_STALENESS = 6, 3, 18, 4, 2
TIMEOUT_S = 300

WORKFLOW = """
import asyncio, pathlib, random
from tidemill import Workflow

class TwoTurns(Workflow):
    is_async = True

    async def run_async(self):
        while self.model.model_version >= int(pathlib.Path(__file__).with_name("gate").read_text()):
            await asyncio.sleep(0.05)
        (first,) = await self.model.chat_async(self.task.messages)
        await asyncio.sleep(random.expovariate(20))
        turn = [{"role": "assistant", "content": first.response_text}, {"role": "user", "content": "Go on."}]
        (second,) = await self.model.chat_async(self.task.messages + turn)
        second.eid.step = 1
        # The whole part tells the checker the oldest version, by a way that doesn't pass through the trainer.
        second.reward = int(first.versions.min()) + random.random() / 2
        return [first, second]
"""


class Chaos:
    def __init__(self, folder: Path, kills: int, seed: int, overrides: list[str]) -> None:
        self._folder, self._kills, self._random = folder, kills, random.Random(seed)
        self._out, self.log, self._steps = folder / "run", folder / "printed", (kills + 1) * STEPS_PER_KILL
        config = project.make(folder, tiny.save(folder / "model"), rows=ROWS)
        (folder / "flow.py").write_text(WORKFLOW)
        settings = ["workflow.name=flow.py:TwoTurns", "data.eval=", f"rollout.group_size={GROUP_SIZE}"]
        settings += [f"train.steps={self._steps}", f"train.tasks_per_step={TASKS_PER_STEP}"]
        settings += [f"train.max_staleness={MAX_STALENESS}", "train.ranks=2", "engine.replicas=2", "store.units=2"]
        settings += ["scheduler.runner_per_model=1", "scheduler.max_retry_times=3", *overrides]
        self._command = [*project.TIDEMILL, "train", config, "--out", self._out, *(f"--set={s}" for s in settings)]
        self.counts: Counter[str] = Counter()

    def run(self) -> None:
        self._open_gate_to(0)
        self._start()
        kinds = [kind for _ in range(self._kills) for kind in self._random.sample(KINDS, len(KINDS))]
        moments = [moment for _ in range(self._kills) for moment in self._random.sample(MOMENTS, len(MOMENTS))]
        for number, kind, moment in zip(range(1, self._kills + 1), kinds, moments, strict=False):
            self._kill(kind, moment, gate=number * STEPS_PER_KILL)
        self._open_gate_to(self._steps + 1)
        if self._driver.wait(TIMEOUT_S):
            raise RuntimeError(f"the run has exited with {self._driver.returncode}")

    def failures(self) -> Iterator[str]:
        ledger, tasks = project.lines(self._out / "ledger.jsonl"), self._steps * TASKS_PER_STEP
        if sorted(entry["task"] for entry in ledger) != sorted(f"train/{number}" for number in range(tasks)):
            yield "a task is lost or doubled in the ledger"
        if untrained := [entry for entry in ledger if entry["outcome"] != "trained"]:
            yield f"{len(untrained)} tasks were not trained on, such as {untrained[0]}"
        if Counter(entry["row"] for entry in ledger) != dict.fromkeys(range(ROWS), tasks // ROWS):
            yield "a row was skipped"
        if [line["step"] for line in project.lines(self._out / "metrics.jsonl")] != [*range(1, self._steps + 1)]:
            yield "a step is lost or doubled in the metrics"
        ends = [turn for turn in pq.read_table(self._out / "rollouts").to_pylist() if turn["turn"] == 1]
        if Counter(turn["task"] for turn in ends) != {entry["task"]: GROUP_SIZE for entry in ledger}:
            yield "a rollout is lost or doubled in the rollouts"
        ages = Counter(turn["step"] - 1 - int(turn["reward"]) for turn in ends)
        if not 0 <= min(ages) <= max(ages) <= MAX_STALENESS:
            yield f"rollouts by the age of their oldest token: {dict(ages)}"
        self.counts |= {"steps": self._steps, "tasks": len(ledger), "oldest token": max(ages)}
        # Orphans are our children too.
        if left := psutil.wait_procs(psutil.Process().children(recursive=True), timeout=30)[1]:
            yield f"processes are left: {left}"

    def _kill(self, kind: str, moment: str, gate: int) -> None:
        """Episodes wait at the gate's version, so that the run can't finish before the kills have."""
        self._open_gate_to(gate)
        if moment != "in a recovery":
            self._until(lambda: self._step() >= gate - STEPS_PER_KILL + 2, "a further step")
        time.sleep(self._random.uniform(0, {"in a step": 0.5, "in a checkpoint": 0, "in a recovery": 6}[moment]))
        victims = self._until(lambda: self._processes(kind), f"any {kind}")
        if moment == "in a checkpoint":
            self._until(lambda: self._is_saving() or self._step() > gate, "a checkpoint", every_s=0.001)
        was_saving = self._is_saving()
        try:
            self._random.choice(victims).kill()
        except psutil.NoSuchProcess:  # the recovery has ended it first
            self._kill(kind, "in a step", gate)
            return
        self.counts.update({"kills": 1, kind: 1, "during a checkpoint": was_saving})
        print(f"{self.counts['kills']}: {kind}, {moment}, after step {self._step()}", file=sys.stderr, flush=True)
        if kind == "driver":
            self._driver.wait()
            self._start()

    def _start(self) -> None:
        with self.log.open("a") as log:
            self._driver = subprocess.Popen(self._command, stdout=log, stderr=log)

    def _open_gate_to(self, version: int) -> None:
        (written := self._folder / "next-gate").write_text(str(version))
        written.replace(self._folder / "gate")

    def _step(self) -> int:
        return (self._out / "metrics.jsonl").read_bytes().count(b"\n") if (self._out / "metrics.jsonl").exists() else 0

    def _is_saving(self) -> bool:
        return (folder := self._out / "checkpoints").exists() and any(map(is_partial, folder.iterdir()))

    def _processes(self, kind: str) -> list[psutil.Process]:
        driver, found = psutil.Process(self._driver.pid), []
        if kind == "driver":
            return [driver]
        for process in driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith(f"ray::{TITLES[kind]}"):
                    found.append(process)
        return found

    def _until(self, condition: Callable[[], object], what: str, every_s: float = 0.05) -> object:
        deadline = time.monotonic() + TIMEOUT_S
        while not (value := condition()):
            if self._driver.poll() is not None:
                raise RuntimeError(f"the run has exited with {self._driver.returncode}")
            if time.monotonic() > deadline:
                raise RuntimeError(f"{TIMEOUT_S} s have passed without {what}")
            time.sleep(every_s)
        return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], help="for the run, such as engine.replicas=1")
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    arguments = parser.parse_args()

    adopt_orphans()
    with tempfile.TemporaryDirectory() as scratch:
        chaos, started = Chaos(Path(scratch), arguments.kills, arguments.seed, arguments.set), time.monotonic()
        try:
            chaos.run()
            failures = list(chaos.failures())
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            failures = [str(error)]
        finally:
            kill_descendants()
        if failures:
            sys.exit("\n".join([*chaos.log.read_text().splitlines()[-100:], "The chaos test has failed:", *failures]))
    figures = dict(chaos.counts) | {"seconds": round(time.monotonic() - started)}
    print(json.dumps(figures) if arguments.json else "\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
