"""The autoscaler's loop: poll the provider, let the block table plan, and submit and cancel jobs.

The provider is called on a thread, so a call that hangs doesn't delay a node that is joining or draining.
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
from tidemill.cluster.autoscale.event_log import EventLog, FleetDisplay
from tidemill.cluster.autoscale.lease import DRAIN_POLL_S, Workload
from tidemill.cluster.autoscale.nodes import NodeTracker
from tidemill.cluster.config import FleetConfig
from tidemill.cluster.provider import Job, Provider
from tidemill.cluster.providers.placement_groups import PlacementGroupProvider
from tidemill.cluster.runtime.port import DriverAddress, listening
from tidemill.cluster.state import own_node
from tidemill.cluster.strategy import Strategy
from tidemill.core.errors import FleetError, TidemillError, first_line
from tidemill.core.process import clock
from tidemill.core.process.waiting import cancel, until_set
from tidemill.core.user_code import describe

Result = TypeVar("Result")

_CANCEL_TIMEOUT_S, _SLOW_CALL_S = 30.0, 120.0
_MAX_PROVIDER_ERRORS = 3


class Autoscaler:
    def __init__(
        self,
        config: FleetConfig,
        provider: Provider,
        slots_per_block: int,
        workload: Workload,
        logs: Path,
        display: FleetDisplay,
    ) -> None:
        self._config = config
        self._provider = provider
        self._slots_per_block = slots_per_block
        self._workload = workload
        self._display = display
        names = ["init_blocks", "min_blocks", "max_blocks", "parallelism", "max_idle_s"]
        strategy = Strategy(slots_per_block=slots_per_block, **{name: getattr(config, name) for name in names})
        self._table = BlockTable(strategy, drain_s=config.drain_seconds(), start_timeout_s=config.start_timeout_s)
        self._events = EventLog(self._table, logs / time.strftime("%Y%m%d-%H%M%S"), display)
        self._wake = asyncio.Event()
        self._nodes = NodeTracker(self._table, workload, self.wake)
        self._provider_lock = threading.Lock()
        self._polled_at = -config.poll_s
        self._provider_errors = 0  # in a row
        self._cancelled: set[str] = set()  # since the last scheduled poll

    def wake(self) -> None:
        """Plan again at once, because the load or a node has changed."""
        self._wake.set()

    def blocks(self) -> list[dict[str, Any]]:
        """The status of every block, including the last few that have ended."""
        table, now = self._table, clock.now()
        return [
            {"name": block.name, "id": block.job, "state": table.state(block), "reason": table.reason(block)}
            | {"age_s": now - block.submitted_at, "running_tasks": block.running_tasks, "nodes": sorted(block.nodes)}
            for block in table.blocks.values()
        ]

    @contextlib.asynccontextmanager
    async def running(self, on_failure: Callable[[BaseException], None]) -> AsyncIterator[None]:
        """Scale the fleet in the background. On exit, every job is cancelled."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                on_failure(error)

        try:
            async with listening(own_node().ip, self._nodes.handle_connection) as driver:
                tasks = [asyncio.create_task(each) for each in (self._nodes.watch(), self._scale(driver))]
                for task in tasks:
                    task.add_done_callback(ended)
                try:
                    yield
                finally:
                    await cancel(tasks)
        finally:
            await self._cancel_all()

    async def _scale(self, driver: DriverAddress) -> None:
        while True:
            await self._poll_provider()
            self._nodes.update_loads()
            waits_s, now = self._table.waits_s(), clock.now()
            held_slots = int(len(waits_s) * self._slots_per_block / self._config.parallelism)
            outstanding = self._workload.outstanding(held_slots, waits_s, now)
            new_blocks = self._table.plan(outstanding, now, self._workload.longest_task_s)
            self._nodes.give_notices()
            self._events.check_failures()
            for _ in range(new_blocks):
                if not await self._submit(driver):
                    self.wake()
                    break
            self._events.report_changes()
            await until_set(self._wake, min(DRAIN_POLL_S, self._config.poll_s))

    async def _poll_provider(self) -> None:
        """Cancel the jobs that are due, and fetch every job's status: each `poll_s`, and right after a cancellation."""
        table, provider = self._table, self._provider
        if is_scheduled := clock.now() - self._polled_at >= self._config.poll_s:
            self._cancelled.clear()
        due = [job for job in table.jobs_to_cancel(clock.now()) if job not in self._cancelled]
        is_cheap_to_poll = isinstance(provider, PlacementGroupProvider)
        if not (due or ((is_scheduled or is_cheap_to_poll) and (table.jobs or table.outage))):
            return
        self._cancelled.update(due)
        try:
            if due:
                await self._call_provider(lambda: provider.cancel(due))
            table.update(await self._call_provider(lambda: provider.status(table.jobs)), clock.now())
            self._provider_errors = 0
        except (OSError, TidemillError) as error:
            table.outage = f"the provider doesn't answer: {first_line(error)}"
        except Exception as error:  # a bug in a user's provider, which does no harm to the blocks that are running
            self._provider_errors += 1
            table.outage = f"the provider fails: {type(error).__name__}: {first_line(error)}"
            if self._provider_errors >= _MAX_PROVIDER_ERRORS and not table.has_running:
                raise FleetError(f"fleet.provider fails again and again:\n{describe(error)}") from None
        self._polled_at = clock.now()
        if isinstance(provider, PlacementGroupProvider):  # its nodes run no launcher, so they never connect
            for block in table.blocks.values():
                if block.job in provider.placements and not block.nodes and block.drain_deadline is None:
                    for node_id, placement in provider.placements[block.job]:
                        self._nodes.add(block, node_id, placement)

    async def _submit(self, driver: DriverAddress) -> bool:
        """Submit one block's job. Returns whether the provider accepted it."""
        block, config = self._table.add(clock.now()), self._config
        launcher = [config.python or sys.executable, "-P", "-m", node_launcher.__name__]
        head = ray.get_runtime_context().gcs_address
        ray_auth = {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH_")}
        job = Job(
            command=[*launcher, block.name, head, json.dumps(config.node_resources()), str(config.drain_seconds())],
            environment=ray_auth | {node_launcher.DRIVER_VARIABLE: driver.text()},
            nodes=config.nodes_per_block,
            cpus=config.cpus,
            gpus=config.gpus,
            log=self._events.log_path(block),
        )
        self._events.secrets = [driver.token, *filter(None, [os.environ.get("RAY_AUTH_TOKEN")])]

        def submit() -> None:
            # Only the owner may read the logs, since a set-up line may print the environment.
            job.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Set on this thread, so that `_cancel_all` finds the job even if the run stops during the call.
            block.job = str(self._provider.submit(job))

        try:
            await self._call_provider(submit)
        except (ConnectionError, TimeoutError) as error:
            self._table.submission_unanswered(block, f"the provider doesn't answer: {first_line(error)}")
            self._polled_at = clock.now()
        except Exception as error:
            self._table.submission_refused(block, describe(error), clock.now())
        return block.job is not None

    async def _cancel_all(self) -> None:
        try:
            async with asyncio.timeout(_CANCEL_TIMEOUT_S):
                await self._call_provider(lambda: self._provider.cancel(jobs) if (jobs := self._table.jobs) else None)
        except Exception as error:
            jobs = ", ".join(self._table.jobs)
            self._display.warn(f"Jobs {jobs} could not be cancelled, and will end themselves: {first_line(error)}")

    async def _call_provider(self, function: Callable[[], Result]) -> Result:
        """Run `function` on a daemon thread. In an executor, a call that hangs would keep the program from exiting."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            with self._provider_lock:
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                except SystemExit as error:  # raised in a task, it would end the event loop
                    future.set_exception(RuntimeError(f"exit({error.code!r})").with_traceback(error.__traceback__))

        threading.Thread(target=call, name="provider", daemon=True).start()
        warning = f"A call of the provider has taken {_SLOW_CALL_S:g} s. No block is asked for until it returns."
        timer = asyncio.get_running_loop().call_later(_SLOW_CALL_S, self._display.warn, warning)
        try:
            return await asyncio.wrap_future(future)
        finally:
            timer.cancel()
