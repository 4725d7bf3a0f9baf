"""A dummy model, and workflows that do what their task says and log each call."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

import torch

from tests.waiting import is_gone, until_async
from tidemill import WORKFLOWS, Experience, InferenceModel, Scheduler, SchedulerConfig, Task, Workflow


class Dummy(InferenceModel):
    """A prompt that names a file is answered once that file exists."""

    def __init__(self, name="dummy"):
        self.name, self.version, self.in_progress = name, 7, 0

    def get_model_version(self):
        return self.version

    async def set_version(self, version):
        self.version = version

    async def until_in_progress(self, count):
        await wait_for(lambda: self.in_progress == count)

    async def get_in_progress(self):
        return self.in_progress

    async def generate(self, prompt, **options):
        self.in_progress += 1
        try:
            await wait_for(lambda: not prompt or Path(prompt).exists())
        finally:
            self.in_progress -= 1
        return [Experience(tokens=torch.tensor([1, 2]), response_text=self.name)]


async def wait_for(condition):
    while not condition():
        await asyncio.sleep(0.01)


@WORKFLOWS.register_module("scripted")
class Scripted(Workflow):
    """Its first call, or with `always` each, does the task's `action`. With a `gate`, it waits for that file first."""

    is_async = True

    def begin(self):
        row = self.task.raw_task
        if "log" not in row:
            return None
        log = Path(row["log"])
        is_first = not log.exists()
        if is_first and row.get("children"):
            children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
            log.with_suffix(".children").write_text(" ".join(str(child.pid) for child in children))
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return row["action"] if is_first or row.get("always") else None

    def act(self, action):
        match action:
            case "raise":
                raise ValueError("as scripted")
            case "exit":
                sys.exit()
            case "os._exit":
                os._exit(1)
            case "sigkill":  # as the kernel does to a process that takes too much memory
                os.kill(os.getpid(), signal.SIGKILL)
            case "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
                threading.Event().wait()
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "block":
                threading.Event().wait()
            case "hold the GIL":
                re.match("(a*)*b", "a" * 100)
            case "nothing":
                return []
        info = {"pid": os.getpid(), "action": action, "transformers": "transformers" in sys.modules}
        if action == "unpicklable":
            info["lock"] = threading.Lock()
        return [Experience(tokens=torch.tensor([1, 2]), logprobs=torch.zeros(1), info=info, metrics={"n": 2})]

    async def run_async(self):
        action, row = self.begin(), self.task.raw_task
        await asyncio.sleep(row.get("seconds", 0))
        try:
            if "gate" in row:
                await wait_for(Path(row["gate"]).exists)
            if action == "wait":
                await asyncio.Event().wait()
            if action == "ask":
                await self.model.generate_async("/never")
        except asyncio.CancelledError:
            Path(row["log"]).with_suffix(".cancelled").touch()
            raise
        while action in ("answer late", "refuse to end"):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            if action == "answer late":
                break
        if action == "exit in an asyncio task":
            await asyncio.create_task(self.exit())
        return self.act(action)

    async def exit(self):
        sys.exit()


class Plain(Scripted):
    is_async = False

    def run(self):
        action, row = self.begin(), self.task.raw_task
        while "gate" in row and not Path(row["gate"]).exists():
            time.sleep(0.01)
        if action == "ask":
            self.model.generate("/never")
        return self.act(action)


def scripted(log, action=None, workflow=Scripted, repeats=1, **more):
    return Task(workflow, {"log": log, "action": action, **more}, repeat_times=repeats)


def pids(log):
    return [int(word) for word in log.read_text().split()] if log.exists() else []


async def until_called(*logs):
    await until_async(lambda: all(map(pids, logs)))


@asynccontextmanager
async def started(models, auxiliary=None, **options):
    models = models if isinstance(models, list) else [models]
    scheduler = Scheduler(SchedulerConfig(**options), models, auxiliary)
    await scheduler.start()
    try:
        yield scheduler
    finally:
        await scheduler.stop()


async def run(scheduler, *tasks, batch=0):
    scheduler.schedule(tasks, batch)
    return await scheduler.get_results(batch)


def endings(statuses):
    return [(status.ok, status.attempts) for status in statuses]


async def until_gone(*logs):
    await until_async(lambda: all(is_gone(pid) for log in logs for pid in pids(log)))
