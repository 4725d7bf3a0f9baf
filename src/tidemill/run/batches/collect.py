"""Collecting a batch: from rows of a task file to groups whose rows are in the store, with a teacher's scores."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from tidemill.core.errors import RunError
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.actors.auxiliary import AuxiliaryModels
from tidemill.run.actors.run_store import RunStore
from tidemill.run.batches.batch import Batch, Group, Split
from tidemill.run.batches.plan import StepPlan, TaskCursor
from tidemill.run.batches.sampling import GroupSampler, Sampling
from tidemill.run.batches.tasks import TaskRow, training_rows
from tidemill.run.inputs.read import Inputs
from tidemill.run.journal.journal import Journal
from tidemill.run.journal.records import StepRecord
from tidemill.serving.engine_pool import EnginePool
from tidemill.store.client import Client
from tidemill.store.errors import UnavailableError
from tidemill.store.meta import BatchMeta


class RolloutCollector:
    def __init__(
        self,
        inputs: Inputs,
        scheduler: ElasticScheduler,
        store: RunStore,
        engines: EnginePool,
        auxiliary: AuxiliaryModels,
    ) -> None:
        self._config, self._sources = inputs.config, inputs.sources
        self._scheduler, self._store, self._auxiliary = scheduler, store, auxiliary
        self.sampler = GroupSampler(inputs.config, scheduler, store, engines)
        self._steps_with_rows: set[int] = set()
        self._last_cleared: set[int] = set()

    def training_rows(self, numbers: Iterable[int]) -> list[TaskRow]:
        return training_rows(self._sources, numbers, self._config.train.seed)

    def new_batch(self, step: int, split: Split) -> Batch:
        """With no groups yet."""
        is_supervised = split == "train" and self._config.train.algorithm == "sft"
        needs_rewards = not (is_supervised or self._auxiliary.has_teacher or self._config.teacher.context)
        return Batch(step, split, [], needs_rewards, self._scheduler.attempt_timeout, 0)

    @property
    def replaced_runners(self) -> int:
        return self._scheduler.replaced_runners

    async def training_batch(self, plan: StepPlan, cursor: TaskCursor) -> Batch:
        """Run the plan's tasks. With dynamic sampling, the cursor's next ones replace groups with equal rewards."""
        batch = self.new_batch(plan.step, "train")
        latest = await self._add_groups(batch, self.training_rows(plan.numbers), wait_for=plan.wait_for)
        finished = {group.number for group in batch.groups}
        batch.left_behind = [number for number in plan.numbers if number not in finished]
        for group in batch.groups:
            group.left_behind_at = None if group.number is None else plan.carried_over.get(group.number)
        rounds_left = self._config.train.resample_rounds or 0
        while self._config.train.resample_rounds and (equal := [each for each in latest if each.lacks_spread]):
            for group in equal:
                group.is_filtered = True
            await self.free(equal)
            if not rounds_left:
                break
            batch.replacements += (further := cursor.take(len(equal)))
            latest = await self._add_groups(batch, self.training_rows(further))
            rounds_left -= 1
        await self.score(batch.kept)
        return batch

    async def replayed_batch(self, journal: Journal, recorded: StepRecord) -> Batch:
        """The batch that a step has been trained on before."""
        batch = self.new_batch(recorded.step, "train")
        self._steps_with_rows.add(batch.step)
        for member in recorded.members:
            record = journal.group(member.id)
            assert record.number is not None
            (row,) = self.training_rows([record.number])
            if not (group := await self.sampler.restore(row, "train", batch.step, record)):
                raise RunError(f"{journal.path} has just been damaged. The same command resumes the run.")
            group.is_filtered, group.min_version = member.is_filtered, member.min_version
            group.left_behind_at = member.left_behind_at
            await self.free([group] if group.is_filtered else [])
            batch.groups.append(group)
        await self.score(batch.kept)
        as_before = "left_behind", "replacements", "timeout_s", "replaced_runners"
        return replace(batch, **{name: getattr(recorded, name) for name in as_before})

    async def evaluation_batch(self, step: int, rows: Sequence[TaskRow], samples: int | None = None) -> Batch:
        """Each task gets one greedy rollout, or that many `samples` with the options of `[rollout]`."""
        await self._add_groups(batch := self.new_batch(step, "eval"), rows, samples=samples)
        return batch

    async def sampled_batch(self, step: int, rows: Sequence[TaskRow]) -> Batch:
        """Held-out tasks for the teacher to score. Greedy rollouts would not estimate the KL."""
        await self.score(await self._add_groups(batch := self.new_batch(step, "sampled"), rows, samples=1))
        return batch

    async def sample(self, job: Sampling) -> None:
        self._steps_with_rows.add(job.step)
        await self.sampler.sample(job)

    async def score(self, groups: Sequence[Group]) -> None:
        """Give the groups the teacher's scores, if there is one."""
        if self._auxiliary.has_teacher and len(rows := _rows(groups)):
            scores = iter(await self._store.use(lambda _: self._auxiliary.score(self._store.address, rows)))
            for group in groups:
                group.teacher_scores = [next(scores) for _ in group.turns]

    async def free(self, groups: Iterable[Group]) -> None:
        """Clear the groups' rows."""
        if len(rows := _rows(groups)):
            await self._store.use(partial(Client.clear_async, meta=rows))

    async def clear(self, step: int, in_use: Collection[int] = ()) -> None:
        """Clear the rows of the steps up to this one that are not `in_use`, with any that a rejected attempt wrote."""
        # The last ones again, since a cancelled attempt may have written late. After a roll-back, they may lie ahead.
        steps = {each for each in self._steps_with_rows | self._last_cleared if each <= step and each not in in_use}
        self._last_cleared = self._steps_with_rows & steps
        self._steps_with_rows -= steps
        with contextlib.suppress(UnavailableError):  # this step is done, and the next one will find the fault too
            await self._store.use(lambda store: asyncio.gather(*(store.clear_async(global_step=it) for it in steps)))

    async def _add_groups(
        self, batch: Batch, rows: Sequence[TaskRow], *, wait_for: int | None = None, samples: int | None = None
    ) -> list[Group]:
        """Returns those that it has added, in the order of the rows."""
        found: dict[str, Group] = {}
        replaced, oldest = self.replaced_runners, batch.step - 1 - self._config.train.max_staleness

        def on_group(group: Group) -> None:
            found[group.task] = group

        await self.sample(Sampling(rows, batch.split, batch.step, on_group, samples, wait_for, oldest))
        batch.groups += (groups := [found[row.name] for row in rows if row.name in found])
        batch.replaced_runners += self.replaced_runners - replaced
        return groups


def _rows(groups: Iterable[Group]) -> BatchMeta:
    return BatchMeta.concat(group.status.rows for group in groups)
