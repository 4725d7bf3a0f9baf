"""Kills and freezes a run's processes, and damages its files, at random moments. Then it checks the record. Linux only.

    python -m tests.stress.chaos [--faults 50] [--seed 0] [--only FAULT ...] [--set KEY=VALUE] [--fork] [--json]

The run is asynchronous, with a tiny model, two ranks, two engines and two storage units. Add
`--set train.take_ready=true` for the other mode. A fault comes at any moment of a step, while a checkpoint is written,
or while the run is still recovering from the last one. A killed driver is started again with the same command. A frozen
process is never continued, and a paused one is. A file is damaged just before a death that makes the run read it.

It fails unless the run finishes, every frozen process is replaced, no process is left, and the record passes `checks`.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tests import project, tiny
from tests.forking import fork_server
from tests.stress import checks
from tests.stress.checks import GROUP_SIZE, MAX_STALENESS, ROWS, TASKS_PER_STEP
from tidemill.cluster.runtime.environment import adopt_orphans, kill_descendants
from tidemill.run.folder.durable import is_partial

TITLES = {"runner": "Runner", "engine": "Replica", "unit": "Unit", "controller": "Controller", "rank": "Learner"}
# How many of each hundred faults. Those with a long recovery are rarer.
FAULTS = {
    "kill runner": 20,
    "kill unit": 16,
    "kill controller": 12,
    "kill engine": 10,
    "kill rank": 6,
    "kill driver": 3,
    "freeze runner": 5,
    "freeze unit": 5,
    "freeze controller": 4,
    "freeze engine": 3,
    "freeze rank": 2,
    "pause driver": 3,
    "pause all": 3,
    "damage journal": 4,
    "damage checkpoint": 3,
    "damage ledger": 1,
}
MOMENTS = ["in a step", "in a checkpoint", "in a recovery"]
STEPS_PER_FAULT, TIMEOUT_S = 3, 300

WORKFLOW = """
import asyncio, pathlib, random
from tidemill import Workflow

class TwoTurns(Workflow):
    is_async = True

    async def run_async(self):
        version = self.model.model_version
        while version >= int(pathlib.Path(__file__).with_name("gate").read_text()):
            await asyncio.sleep(0.1)
        (first,) = await self.model.chat_async(self.task.messages)
        await asyncio.sleep(random.expovariate(1 if random.random() < 0.02 else 50))  # a tool
        turn = [{"role": "assistant", "content": first.response_text}, {"role": "user", "content": "Go on."}]
        (second,) = await self.model.chat_async(self.task.messages + turn)
        await asyncio.sleep(random.expovariate(1) if random.random() < 0.01 else 0)  # a grader
        second.eid.step, second.reward = 1, random.random()
        for each in (first, second):  # for the checks, by a way that doesn't pass through the trainer
            each.info["step_info"] = {"versions": each.versions.tolist()}
        return [first, second]
"""


class Chaos:
    def __init__(self, folder: Path, faults: list[str], seed: int, overrides: list[str]) -> None:
        self._folder, self._faults, self._random = folder, faults, random.Random(seed)
        self._out, self.log, self._steps = folder / "run", folder / "printed", (len(faults) + 1) * STEPS_PER_FAULT
        config = project.make(folder, tiny.save(folder / "model"), rows=ROWS)
        (folder / "flow.py").write_text(WORKFLOW)
        settings = ["workflow.name=flow.py:TwoTurns", "data.eval=", f"rollout.group_size={GROUP_SIZE}"]
        settings += [f"train.steps={self._steps}", f"train.tasks_per_step={TASKS_PER_STEP}", "rollout.max_new_tokens=2"]
        settings += [f"train.max_staleness={MAX_STALENESS}", "train.ranks=2", "engine.replicas=2", "store.units=2"]
        settings += ["train.checkpoint_every=4", "train.keep_checkpoints=3"]
        settings += ["scheduler.runner_per_model=1", "scheduler.max_retry_times=3", *overrides]
        self._command = [*project.TIDEMILL, "train", config, "--out", self._out, *(f"--set={s}" for s in settings)]
        self._frozen: list[psutil.Process] = []
        self._of_dead_drivers: set[psutil.Process] = set()
        self._damaged: set[Path] = set()
        self._seen: dict[int, dict] = {}  # the first line of metrics of each step
        self._may_differ: set[int] = set()  # the steps that damage may have had sampled again
        self.counts: Counter[str] = Counter()

    def run(self) -> None:
        self._open_gate_to(0)
        self._start()
        moments = [moment for _ in self._faults for moment in self._random.sample(MOMENTS, len(MOMENTS))]
        for number, (fault, moment) in enumerate(zip(self._faults, moments, strict=False), 1):
            self._open_gate_to(gate := number * STEPS_PER_FAULT)  # so that the run can't end before the faults have
            while not self._strike(*fault.split(), moment, gate):
                moment = "in a step"
            self.counts.update(["faults", fault])
            print(f"{number}: {fault}, {moment}, after step {self._step()}", file=sys.stderr, flush=True)
        self._until(lambda: not any(map(_is_alive, self._frozen)), "the end of every frozen process")
        self._open_gate_to(self._steps + 1)
        if self._driver.wait(TIMEOUT_S):
            raise RuntimeError(f"the run has exited with {self._driver.returncode}")

    def failures(self) -> Iterator[str]:
        seen = {step: line for step, line in self._seen.items() if step not in self._may_differ}
        yield from checks.failures(self._out, self._steps, seen, retries=self.counts["kill runner"])
        self.counts.update(checks.figures(self._out, seen))
        if "Traceback" in self.log.read_text():
            yield "the run has printed a traceback"
        # Orphans are our children too.
        if left := psutil.wait_procs(psutil.Process().children(recursive=True), timeout=30)[1]:
            yield f"processes are left: {left}"

    def _strike(self, action: str, target: str, moment: str, gate: int) -> bool:
        """Returns False if the victim has ended first."""
        if moment != "in a recovery" or action == "damage":
            first = gate - STEPS_PER_FAULT + MAX_STALENESS + 1  # the first step that had to wait for the gate
            self._until(lambda: self._step() >= first, "a further step")
        time.sleep(self._random.uniform(0, {"in a step": 0.3, "in a checkpoint": 0, "in a recovery": 3}[moment]))
        kind = self._random.choice(["rank", "rank", "driver"]) if action == "damage" else target
        victims = self._until(lambda: self._processes(kind), f"any {kind}")
        if moment == "in a checkpoint":
            deadline = time.monotonic() + 2
            self._until(lambda: self._is_saving() or time.monotonic() > deadline, "a checkpoint", every_s=0.005)
        was_saving = self._is_saving()
        # The last line may be of a step whose record is still on its way into the journal.
        self._seen = {line["step"]: line for line in self._metrics()[:-1]} | self._seen
        try:
            if action == "pause":
                self._pause(victims)
            elif action == "freeze":
                (victim := self._random.choice(victims)).suspend()
                self._frozen.append(victim)
            elif action == "kill":
                self._random.choice(victims).kill()
            else:
                self._damage_and_kill(target, victims[0])
        except psutil.NoSuchProcess:
            return False
        self.counts["during a checkpoint"] += was_saving
        if kind == "driver" and action != "pause":
            self._driver.wait()
            self._of_dead_drivers = {each for kind in TITLES for each in self._processes(kind)} | self._of_dead_drivers
            self._start()
        return True

    def _pause(self, victims: list[psutil.Process]) -> None:
        for send, wait_s in ((psutil.Process.suspend, self._random.uniform(1, 15)), (psutil.Process.resume, 0)):
            for victim in self._random.sample(victims, len(victims)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    send(victim)
            time.sleep(wait_s)

    def _damage_and_kill(self, target: str, victim: psutil.Process) -> None:
        (driver := psutil.Process(self._driver.pid)).suspend()  # or it might replace the file meanwhile
        try:
            checkpoints = sorted(self._out.glob("checkpoints/step-??????"))
            self._damaged.intersection_update(checkpoints)
            sound = [each for each in checkpoints if each not in self._damaged]
            first = int(sound[0].name[5:]) if target == "checkpoint" and sound else 0
            if target == "ledger":  # whose part before the checkpoint has no second copy
                with (self._out / "ledger.jsonl").open("a") as ledger:
                    ledger.write('{"task": "tra')
            elif target == "journal" and (self._out / "journal.bin").exists():
                first = int(sound[-1].name[5:]) if sound else 0
                self._damage(self._out / "journal.bin")
            elif target == "checkpoint" and len(sound) > 1:
                self._damaged.add(sound[-1])
                self._damage(self._random.choice([*sorted(sound[-1].glob("*.safetensors")), sound[-1] / "state.json"]))
            else:
                self.counts["with no file to damage"] += 1
                target = "ledger"
            if target != "ledger":
                self._may_differ.update(range(first + 1, max(self._seen, default=0) + MAX_STALENESS + 3))
            victim.kill()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                driver.resume()

    def _damage(self, file: Path) -> None:
        """Cut it short, or overwrite some of it."""
        size = file.stat().st_size
        with file.open("r+b") as opened:
            opened.seek(start := self._random.randrange(max(1, size - 2)))
            if (how := self._random.choice(["cut", "zeroes", "noise"])) == "cut":
                opened.truncate()
            else:
                opened.write((bytes if how == "zeroes" else self._random.randbytes)(min(512, size - start)))

    def _start(self) -> None:
        with self.log.open("a") as log:
            self._driver = subprocess.Popen(self._command, stdout=log, stderr=log)

    def _open_gate_to(self, version: int) -> None:
        (written := self._folder / "next-gate").write_text(str(version))
        written.replace(self._folder / "gate")

    def _metrics(self) -> list[dict]:
        return project.lines(self._out / "metrics.jsonl")

    def _step(self) -> int:
        return path.read_bytes().count(b"\n") if (path := self._out / "metrics.jsonl").exists() else 0

    def _is_saving(self) -> bool:
        return (folder := self._out / "checkpoints").exists() and any(map(is_partial, folder.iterdir()))

    def _processes(self, kind: str) -> list[psutil.Process]:
        if kind == "driver":
            return [psutil.Process(self._driver.pid)]
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_of_kind = kind == "all" or " ".join(process.cmdline()).startswith(f"ray::{TITLES[kind]}")
                if is_of_kind and process not in self._frozen and process not in self._of_dead_drivers:
                    found.append(process)
        return found

    def _until(self, condition: Callable[[], object], what: str, every_s: float = 0.1) -> object:
        deadline = time.monotonic() + TIMEOUT_S
        while not (value := condition()):
            if self._driver.poll() is not None:
                raise RuntimeError(f"the run has exited with {self._driver.returncode}")
            if time.monotonic() > deadline:
                raise RuntimeError(f"{TIMEOUT_S} s have passed without {what}")
            time.sleep(every_s)
        return value


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=FAULTS, help="just these faults, in this order")
    parser.add_argument("--set", action="append", default=[], help="for the run, such as engine.replicas=1")
    parser.add_argument("--fork", action="store_true", help="fork Ray's workers, which makes recoveries much quicker")
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    arguments = parser.parse_args()
    shuffler, hundred = random.Random(arguments.seed), [*Counter(FAULTS).elements()]
    faults = [each for _ in range(0, arguments.faults, 100) for each in shuffler.sample(hundred, 100)]

    adopt_orphans()
    with tempfile.TemporaryDirectory() as scratch:
        chaos = Chaos(Path(scratch), arguments.only or faults[: arguments.faults], arguments.seed, arguments.set)
        started = time.monotonic()
        try:
            with fork_server() if arguments.fork else contextlib.nullcontext({}) as environment:
                os.environ.update(environment)
                chaos.run()
            failures = list(chaos.failures())
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            failures = [str(error)]
        finally:
            kill_descendants()
        if failures:
            said = [line for line in chaos.log.read_text().splitlines() if not re.match(r"step |\S*\(raylet", line)]
            sys.exit("\n".join([*said[-200:], "The chaos test has failed:", *failures]))
    figures = dict(sorted(chaos.counts.items())) | {"seconds": round(time.monotonic() - started)}
    print(json.dumps(figures) if arguments.json else "\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
