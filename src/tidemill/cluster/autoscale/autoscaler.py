"""The shell around the roster and its strategy: it asks the provider, and submits and cancels.

The provider is called on a thread, so one that hangs holds up no node's arrival or drain.
"""

import asyncio
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import ray

from tidemill.cluster.autoscale import node_launcher
from tidemill.cluster.autoscale.block_table import BlockTable
from tidemill.cluster.autoscale.event_log import EventLog, Voice
from tidemill.cluster.autoscale.lease import LOOK_S, Workload
from tidemill.cluster.autoscale.nodes import Members
from tidemill.cluster.config import FleetConfig
from tidemill.cluster.provider import Job, Provider
from tidemill.cluster.providers.placement_groups import Reservations
from tidemill.cluster.runtime.port import Contact, listening
from tidemill.cluster.state import own_node
from tidemill.cluster.strategy import Strategy
from tidemill.core.errors import FleetError, TidemillError, first_line
from tidemill.core.user_code import describe
from tidemill.core.waiting import cancel, until_set

Result = TypeVar("Result")

_RELEASE_S, _SLOW_CALL_S = 30.0, 120.0
_FAULTS = 3


class Autoscaler:
    def __init__(
        self, config: FleetConfig, provider: Provider, slots_per_block: int, tenant: Workload, logs: Path, voice: Voice
    ) -> None:
        self._config = config
        self._provider = provider
        self._slots_per_block = slots_per_block
        self._tenant = tenant
        self._voice = voice
        names = ["init_blocks", "min_blocks", "max_blocks", "parallelism", "max_idle_s"]
        strategy = Strategy(slots_per_block=slots_per_block, **{name: getattr(config, name) for name in names})
        self._roster = BlockTable(strategy, drain_s=config.drain_seconds(), start_timeout_s=config.start_timeout_s)
        self._bulletin = EventLog(self._roster, logs / time.strftime("%Y%m%d-%H%M%S"), voice)
        self._news = asyncio.Event()
        self._members = Members(self._roster, tenant, self._news.set)
        self._one_call = threading.Lock()
        self._asked_at = -config.poll_s
        self._faults = 0  # in a row
        self._cancelled: set[str] = set()  # since the provider was last asked on schedule

    def wake(self) -> None:
        """The load has changed."""
        self._news.set()

    def blocks(self) -> list[dict[str, Any]]:
        """With the last few that have ended."""
        roster, now = self._roster, time.monotonic()
        return [
            {"name": entry.name, "id": entry.job, "state": roster.state(entry), "reason": roster.reason(entry)}
            | {"age_s": now - entry.submitted_at, "running_tasks": entry.running_tasks, "nodes": sorted(entry.nodes)}
            for entry in roster.entries.values()
        ]

    @contextlib.asynccontextmanager
    async def running(self, on_failure: Callable[[BaseException], None]) -> AsyncIterator[None]:
        """When the block ends, every job is given back."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                on_failure(error)

        try:
            async with listening(own_node().ip, self._members.hold_tether) as contact:
                tasks = [asyncio.create_task(each) for each in (self._members.watch(), self._steer(contact))]
                for task in tasks:
                    task.add_done_callback(ended)
                try:
                    yield
                finally:
                    await cancel(tasks)
        finally:
            await self._release()

    async def _steer(self, contact: Contact) -> None:
        roster = self._roster
        while True:
            await self._follow_provider()
            self._members.note_load()
            waits_s, now = roster.waits_s(), time.monotonic()
            held_slots = int(len(waits_s) * self._slots_per_block / self._config.parallelism)
            wanted = roster.plan(self._tenant.outstanding(held_slots, waits_s, now), now, self._tenant.longest_task_s)
            self._members.give_notice()
            self._bulletin.check_failures()
            for _ in range(wanted):
                if not await self._submit(contact):
                    self._news.set()
                    break
            self._bulletin.tell()
            await until_set(self._news, min(LOOK_S, self._config.poll_s))

    async def _follow_provider(self) -> None:
        """Cancel what is due, and ask after the jobs: on schedule, and right after a cancellation."""
        roster, provider = self._roster, self._provider
        if is_time := time.monotonic() - self._asked_at >= self._config.poll_s:
            self._cancelled.clear()
        due = [job for job in roster.to_cancel(time.monotonic()) if job not in self._cancelled]
        is_quick = isinstance(provider, Reservations)
        if not (due or ((is_time or is_quick) and (roster.jobs or roster.silence))):
            return
        self._cancelled.update(due)
        try:
            if due:
                await self._call(lambda: provider.cancel(due))
            roster.heard(await self._call(lambda: provider.status(roster.jobs)), time.monotonic())
            self._faults = 0
        except (OSError, TidemillError) as error:
            roster.silence = f"the provider doesn't answer: {first_line(error)}"
        except Exception as error:
            self._note_fault(error)
        self._asked_at = time.monotonic()
        if isinstance(provider, Reservations):
            for entry in roster.entries.values():
                if entry.job in provider.places and not entry.nodes and entry.leave_by is None:
                    for place in provider.places[entry.job]:
                        self._members.admit(entry, *place)

    def _note_fault(self, error: Exception) -> None:
        """In a user's provider. The jobs that run are none the worse for it, so the run ends only without any."""
        self._faults += 1
        self._roster.silence = f"the provider fails: {type(error).__name__}: {first_line(error)}"
        if self._faults >= _FAULTS and not self._roster.has_running:
            raise FleetError(f"fleet.provider fails again and again:\n{describe(error)}") from None

    async def _submit(self, contact: Contact) -> bool:
        entry, config = self._roster.open(time.monotonic()), self._config
        arguments = [ray.get_runtime_context().gcs_address, json.dumps(config.node_resources()), config.drain_seconds()]
        job = Job(
            command=[
                config.python or sys.executable,
                "-P",
                "-m",
                node_launcher.__name__,
                entry.name,
                *map(str, arguments),
            ],
            environment={name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH_")}
            | {node_launcher.CONTACT: contact.text()},
            nodes=config.nodes_per_block,
            cpus=config.cpus,
            gpus=config.gpus,
            log=self._bulletin.log_of(entry),
        )
        self._bulletin.secrets = [contact.token, *filter(None, [os.environ.get("RAY_AUTH_TOKEN")])]

        def submit() -> None:
            # For the owner alone, since a set-up line may print the environment.
            job.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.job = str(self._provider.submit(job))  # on this thread, so that a stop meanwhile finds it

        try:
            await self._call(submit)
        except (ConnectionError, TimeoutError) as error:
            self._roster.unanswered(entry, f"the provider doesn't answer: {first_line(error)}")
            self._asked_at = time.monotonic()
        except Exception as error:
            self._roster.refused(entry, describe(error), time.monotonic())
        return entry.job is not None

    async def _release(self) -> None:
        try:
            async with asyncio.timeout(_RELEASE_S):
                await self._call(lambda: self._provider.cancel(jobs) if (jobs := self._roster.jobs) else None)
        except Exception as error:
            jobs = ", ".join(self._roster.jobs)
            self._voice.warn(f"Jobs {jobs} could not be cancelled, and will end themselves: {first_line(error)}")

    async def _call(self, function: Callable[[], Result]) -> Result:
        """On a daemon thread, so that a call that hangs doesn't keep the program from ending."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            with self._one_call:
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                except SystemExit as error:  # in a task, it would end the event loop
                    future.set_exception(RuntimeError(f"exit({error.code!r})").with_traceback(error.__traceback__))

        threading.Thread(target=run, name="provider", daemon=True).start()
        warning = f"A call of the provider has taken {_SLOW_CALL_S:g} s. No block is asked for until it returns."
        timer = asyncio.get_running_loop().call_later(_SLOW_CALL_S, self._voice.warn, warning)
        try:
            return await asyncio.wrap_future(future)
        finally:
            timer.cancel()
