"""A step's tasks: from rows of a task file, through the scheduler, to a batch of accepted rows in the store."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tidemill.core.errors import RunError
from tidemill.core.restarts import RestartBudget
from tidemill.rollout.results import Status
from tidemill.rollout.runner.rows import SUMMARY_FIELDS
from tidemill.rollout.scheduler.scheduler import Scheduler
from tidemill.run.actors.auxiliary import AuxiliaryModels
from tidemill.run.actors.run_store import RunStore
from tidemill.run.batches.batch import Batch, Group, Split
from tidemill.run.batches.plan import Numbers, Plan
from tidemill.run.batches.tasks import Pick, task_for, training_picks
from tidemill.run.inputs.read import Inputs
from tidemill.serving.engine_pool import Engines
from tidemill.store.client import Client
from tidemill.store.errors import UnavailableError
from tidemill.store.meta import BatchMeta
from tidemill.trainer.choice import choose_algorithm
from tidemill.workflows.workflow import Task


class Rollouts:
    def __init__(
        self,
        inputs: Inputs,
        scheduler: Scheduler,
        store: RunStore,
        engines: Engines,
        residents: AuxiliaryModels,
        warn: Callable[[str], None],
    ) -> None:
        self._inputs = inputs
        self._scheduler = scheduler
        self._store = store
        self._engines = engines
        self._residents = residents
        self._warn = warn
        self._setbacks = RestartBudget()
        self._algorithm = choose_algorithm(inputs.config.train)

    async def training_batch(self, plan: Plan, numbers: Numbers) -> Batch:
        """The plan's tasks, and with resampling the next ones in place of those that have no spread."""
        batch = latest = await self._training_tasks(plan.step, plan.numbers, plan.wait_for)
        for group in batch.groups:
            group.left_behind_at = plan.again.get(int(group.task.removeprefix("train/")))
        rounds = self._inputs.config.train.resample_rounds or 0
        for rounds_left in range(rounds, -1, -1) if rounds else ():
            if not (flat := [group for group in latest.groups if group.lacks_spread]):
                break
            for group in flat:
                group.is_filtered = True
            await self._store.use(partial(Client.clear_async, meta=BatchMeta.concat(each.status.rows for each in flat)))
            if rounds_left:
                latest = await self._training_tasks(plan.step, further := numbers.take(len(flat)), len(flat))
                batch.groups = batch.groups + latest.groups
                batch.replacements += further
                batch.replaced_runners += latest.replaced_runners
        await self._ask_teacher(batch)
        return batch

    async def _training_tasks(self, step: int, numbers: Sequence[int], wait_for: int) -> Batch:
        picks = training_picks(self._inputs.sources, numbers, self._inputs.config.train.seed)
        batch = await self._collect(step, "train", picks, wait_for)
        finished = {group.task for group in batch.groups}
        batch.left_behind = [number for number in numbers if f"train/{number}" not in finished]
        batch.needs_rewards = not (self._algorithm.is_supervised or self._algorithm.distils)
        return batch

    async def evaluation_batch(self, step: int, picks: dict[str, Pick], samples: int | None = None) -> Batch:
        """Each task gets one greedy answer, or so many `samples` as `[rollout]` says."""
        batch = await self._collect(step, "eval", picks, len(picks), samples)
        batch.needs_rewards = not self._residents.has_teacher
        return batch

    async def sampled_batch(self, step: int, picks: dict[str, Pick]) -> Batch:
        """Held-out tasks for the teacher to score. Greedy answers would not estimate the KL."""
        batch = await self._collect(step, "sampled", picks, len(picks), 1)
        batch.needs_rewards = False
        await self._ask_teacher(batch)
        return batch

    async def _ask_teacher(self, batch: Batch) -> None:
        if not (self._residents.has_teacher and len(rows := batch.rows)):
            return
        store, adds_field = self._store, batch.split == "train"
        try:
            by_row = iter(await store.use(lambda _: self._residents.score(store.address, rows, adds_field=adds_field)))
        except TimeoutError:
            raise _too_small(batch.step) from None
        for group in batch.kept:
            group.divergences = [each for _ in group.turns for each in next(by_row).items()]

    async def add_advantages(self, batch: Batch) -> None:
        """This is what makes rows ready for the trainer: all of a group at once, and none of a rejected attempt."""
        config = self._inputs.config
        if config.train.overlong_share:
            batch.penalise_overlong(config.rollout.max_new_tokens, config.train.overlong_share)
        fields = batch.compare_runs(self._algorithm)
        try:
            if len(rows := batch.rows):
                await self._store.use(lambda store: store.put_async(fields, metadata=rows, timeout=0))
        except TimeoutError:
            raise _too_small(batch.step) from None

    async def again_if_lost(
        self, step: int, work: Callable[[], Awaitable[None]], abandon: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Do the work on a step's rows. If the store breaks, `abandon` what else uses it, and do it on a new one."""
        while True:
            try:
                return await work()
            except UnavailableError as error:
                if self._setbacks.is_spent_by(step):
                    raise RunError(f"The store keeps dying at step {step}. {error}") from None
                self._warn(f"{error} The store is being replaced, and its rows are made again.")
            if abandon:
                await abandon()
            await self._store.close()

    async def clear(self, step: int) -> None:
        """Free the step's rows, and with them any that a rejected attempt wrote."""
        # An attempt that the step before had cancelled may have written after that step was cleared.
        with contextlib.suppress(UnavailableError):  # the step is done, and the next one will find that too
            await self._store.use(
                lambda store: asyncio.gather(*(store.clear_async(global_step=s) for s in (step - 1, step)))
            )

    async def _collect(
        self,
        step: int,
        split: Split,
        picks: dict[str, Pick],
        wait_for: int,
        samples: int | None = None,
    ) -> Batch:
        tasks = {name: task_for(self._inputs.config, pick, split, step, samples) for name, pick in picks.items()}
        scheduler = self._scheduler
        timeout_s, replaced = scheduler.attempt_timeout, scheduler.replaced_runners

        async def collect(store: Client) -> list[Group]:
            waited_s = await _waited_for_room(store)
            statuses = await self._run(tasks, f"{step}/{split}", wait_for)
            late = [s for s in statuses.values() if not s.ok and (s.timeouts or "TimeoutError" in str(s.message))]
            if late and await _waited_for_room(store) > waited_s:
                raise _too_small(step)  # going on without the last tasks would leave out the longest answers
            turns = iter(await _summaries(store, statuses.values()))
            groups = []
            for name, status in statuses.items():
                (source, row, _), its = picks[name], [next(turns) for _ in status.rows.rows]
                groups.append(Group(name, source.name, row, source.file(split).place(row), status, its))
            return groups

        groups = await self._store.use(collect)
        return Batch(step, split, groups, timeout_s=timeout_s, replaced_runners=scheduler.replaced_runners - replaced)

    async def _run(self, tasks: dict[str, Task], batch_id: str, wait_for: int) -> dict[str, Status]:
        """Those that have run out of time while no engine could sample are run again."""
        scheduler = self._scheduler
        ended: dict[str, Status] = {}
        while tasks:
            started, names = (
                time.monotonic(),
                dict(zip(scheduler.schedule(tasks.values(), batch_id), tasks, strict=True)),
            )
            try:
                statuses, _ = await scheduler.get_results(batch_id, wait_for, clear_timeout_tasks=False)
                if not any(status.ok for status in statuses):  # failures are quick, and must not crowd out all else
                    statuses += (await scheduler.get_results(batch_id))[0]
            finally:
                scheduler.abort_batch(batch_id)
            ended |= {names[status.task]: status for status in statuses}
            late = [names[status.task] for status in statuses if status.timeouts and not status.ok]
            tasks = {name: tasks[name] for name in late if self._engines.has_lacked_since(started)}
            wait_for = len(tasks)
        return ended


async def _waited_for_room(store: Client) -> float:
    """Also raises if a unit has died, since tasks must not fail for what is the store's fault."""
    stats = await store.stats_async()
    if not all(unit.alive for unit in stats.units):
        raise UnavailableError("A storage unit has died.")
    return stats.put_wait_s


async def _summaries(store: Client, statuses: Iterable[Status]) -> list[dict[str, Any]]:
    rows = BatchMeta.concat(status.rows for status in statuses).select(fields=SUMMARY_FIELDS)
    columns = await store.get_columns_async(rows)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _too_small(step: int) -> RunError:
    return RunError(f"The rows of step {step} don't fit in the store. Raise store.capacity_bytes, and run it again.")
