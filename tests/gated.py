"""A training command whose tasks each wait for a file, so that a test decides when they end."""

import json
import subprocess
from contextlib import contextmanager

from tests import project
from tests.waiting import until
from tidemill.run.monitor import live

WORKFLOW = """
import asyncio, os, pathlib
import ray
from tidemill import Workflow
from gated_names import task_name

class Gated(Workflow):
    is_async = can_repeat = True

    async def run_async(self):
        gates, name = pathlib.Path(self.task.workflow_args["gates"]), task_name(self.task)
        await self.model.set_workflow_state({"task": name})
        with (gates / f"{name}.nodes").open("a") as log:
            print(ray.get_runtime_context().get_node_id(), file=log)
        while not ((gates / name).exists() or (gates / "all").exists()):
            await asyncio.sleep(0.05)
        answers = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        for run, answer in enumerate(answers):
            answer.eid.run = run
            answer.metrics["by_replica"] = all("engine" in name for name in self.model._requests._homes.values())
            answer.reward, _ = await self.task.reward_fn(answer.response_text, self.task.raw_task)
        return answers
"""
SECTIONS = """
[workflow]
name = "workflow.py:Gated"
args = {{ gates = {gates} }}
[scheduler]
max_concurrent_tasks = 1
max_retry_times = 0
[fleet]
poll_s = 0.5
patience = 0
"""


def make(folder, model, gates):
    config = project.make(folder, model)
    gates.mkdir(exist_ok=True)
    (folder / "workflow.py").write_text(WORKFLOW)
    (folder / "gated_names.py").write_text("def task_name(task):\n    return task.raw_task['answer']\n")
    config.write_text(
        config.read_text().replace('eval = "eval.jsonl"\n', "") + SECTIONS.format(gates=json.dumps(str(gates)))
    )
    return config


class Training:
    def __init__(self, process, out, gates, log):
        self.process, self.out, self._gates, self._log = process, out, gates, log

    @property
    def printed(self):
        return self._log.read_text()

    def status(self):
        assert self.process.poll() is None, self.printed
        return live.ask(self.out) or {"blocks": [], "runners": [], "run": {}}

    def blocks(self, *states):
        return [block for block in self.status()["blocks"] if block["state"] in states]

    def until_busy(self, count):
        """Returns the name of the task that each of so many jobs runs."""

        def busy():
            status = self.status()
            jobs = {node: block["id"] for block in status["blocks"] for node in block["nodes"]}
            runners = [each for each in status["runners"] if each["running_tasks"] and "task" in each["state"]]
            found = {jobs[each["node_id"]]: each["state"]["task"] for each in runners if each["node_id"] in jobs}
            return len(found) == count and found

        return until(busy)

    def nodes_of(self, task):
        log = self._gates / f"{task}.nodes"
        return log.read_text().split() if log.exists() else []

    def let_go(self, task="all"):
        (self._gates / task).touch()

    def finish(self):
        """Returns the ledger."""
        self.let_go()
        assert self.process.wait() == 0, self.printed
        return project.lines(self.out / "ledger.jsonl")


@contextmanager
def training(config, gates, *overrides, out=None):
    out, log = out or gates.parent / "run", gates.parent / "printed"
    command = [*project.TIDEMILL, "train", config, "--out", out, *(f"--set={each}" for each in overrides)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield Training(process, out, gates, log)
        finally:
            process.kill()
            print(log.read_text())


def assert_each_trained_once(ledger, tasks):
    assert sorted(entry["task"] for entry in ledger) == sorted(f"train/{number}" for number in range(tasks))
    assert {(entry["outcome"], entry["attempts"]) for entry in ledger} == {("trained", 1)}
