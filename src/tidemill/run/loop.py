"""The training loop. Start reading at `Loop._train_step`.

A step is recorded only once its update is in the weights, and a request to stop never comes between the two. So
wherever the loop stops, the weights and the record agree, and can be saved together. Nothing that needs the store comes
between them either, so a step that is run again for lost rows has not been trained on.

The journal has every finished group and every step since the last checkpoint. After a death, the loader gives those
steps' batches again, and the loop trains on them as on any other.

The scheduler shares this event loop, so whatever grows with the batch or waits for a disk runs on a thread.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from tidemill.core.errors import RunError, StepInterrupted, TidemillError, TrainerLost
from tidemill.core.process.waiting import cancel, in_thread
from tidemill.core.seeds import derive_seed
from tidemill.run.batches.advantages import compute_advantages
from tidemill.run.batches.assignment import assign
from tidemill.run.batches.batch import Batch, TrainingRollout
from tidemill.run.batches.loader import RolloutLoader
from tidemill.run.batches.metrics import batch_metrics, prefixed, staleness_metrics
from tidemill.run.batches.recorded import step_record
from tidemill.run.batches.tasks import held_out_rows
from tidemill.run.batches.teacher_contexts import contexts_of, split_rows
from tidemill.run.checkpoints import Checkpointer
from tidemill.run.components import Components
from tidemill.run.folder.best import best_of, has_run_out, held_out_rewards
from tidemill.run.folder.record import record
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.inputs.read import Inputs
from tidemill.run.interrupts import Stopped, unless_stopped
from tidemill.run.journal.journal import Journal
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.timer import Timer
from tidemill.trainer.choice import choose_algorithm
from tidemill.trainer.updates import learning_rate, plan_updates

# Once some tasks have succeeded, a batch that fails whole may be bad luck, until this many tasks have failed in a row.
_FAILURES_IN_A_ROW = 8

_NOT_DISTILLED = "The teacher has scored none of a step's tokens, which distill/unscored counts"
_NO_ROOM = f"{_NOT_DISTILLED}: with teacher.context, no prompt leaves room. Shorten it, or raise model.context_length."
_NO_FEEDBACK = f'{_NOT_DISTILLED}: teacher.context names {{feedback}}, and the reward has returned no "feedback" text.'

OnStep = Callable[[dict[str, Any]], Awaitable[bool]]
"""Gets a step's line of metrics, and returns whether the run is to end there."""


class EveryTaskFailed(RunError):
    def __init__(self, batch: Batch) -> None:
        first = batch.failures[0]
        what = "training" if batch.split == "train" else "evaluation"
        super().__init__(
            f"Every {what} task of step {batch.step} failed, so the run has stopped. "
            f"The first was {first.place}. {first.status.message}"
        )
        self.batch = batch


class Loop:
    """The learners and the engines must have the weights of `progress.step`."""

    def __init__(
        self,
        inputs: Inputs,
        components: Components,
        folder: RunFolder,
        progress: Progress,
        display: Display,
        stop: asyncio.Event,
        on_step: OnStep | None,
    ) -> None:
        self._config, self._algorithm = inputs.config, choose_algorithm(inputs.config.train)
        self._collector, self._store = components.collector, components.store
        self._learners, self._engines = components.learners, components.engines
        self._journal = self._collector.sampler.journal = Journal(folder.journal, display.warn_once)
        self._loader = RolloutLoader(components.collector, self._journal, progress, inputs.config)
        self._folder, self._progress, self._display, self._stop = folder, progress, display, stop
        self._held_out = [source for source in inputs.sources if source.eval]
        self._rows = {source.name: source.train.rows for source in inputs.sources}
        self._on_step = on_step
        self._checkpoints = Checkpointer(inputs.config.train, components, folder, progress, display, self._journal.trim)
        self._first_step = progress.step
        self._last_step = inputs.config.train.steps  # which an early stop lowers
        self._rewards: dict[int, float] = {}  # the held-out ones, by step
        self._failures_left = 0  # none is tolerated until a task has succeeded

    async def run(self) -> None:
        """Train to the last step and write the model. If the run is stopped or can't go on, save and raise."""
        self._display.begin(self._progress.step, self._config.train.steps)
        lines = [*await in_thread(self._folder.metrics.read), self._line]
        self._rewards = await in_thread(self._folder.held_out_rewards, lines)
        self._checkpoints.remember(lines)
        async with AsyncExitStack() as stack:  # each even if this is cancelled, since a roll-back may follow
            stack.push_async_callback(self._journal.close)
            stack.push_async_callback(self._checkpoints.until_written)
            stack.push_async_callback(self._loader.cancel)
            await self._open_journal()
            await self._train()
        self._journal.check()
        await self._checkpoints.save_model(self._config.model.lora.merge)

    async def _open_journal(self) -> None:
        counts = await self._journal.open(self._progress, self._config.train.steps)
        if kept := [f"{count:,} {what}{'s' * (count > 1)}" for what, count in counts.items() if count]:
            self._display.say(f"From the journal, with no new sampling: {', '.join(kept)}.")

    async def _train(self) -> None:
        config, progress = self._config.train, self._progress
        try:
            await self._finish_step()
            while progress.step < self._last_step:
                await self._store.retry_if_lost(progress.step + 1, self._train_step, self._loader.cancel)
                await self._finish_step()
                if self._is_due(config.checkpoint_every) or await in_thread(self._is_new_best):
                    await self._checkpoint()
                elif self._checkpoints.is_interim_due(self._journal.is_large):
                    await self._checkpoint(is_interim=True)
        except (Stopped, TidemillError) as error:
            await self._loader.cancel()
            if not isinstance(error, TrainerLost):
                await self._checkpoint()
            if isinstance(error, EveryTaskFailed):
                # After the checkpoint, so that the user can read the errors, and a resume rolls them back.
                await in_thread(record, self._folder, error.batch)
            raise

    async def _train_step(self) -> None:
        await self._engines.wake_up()
        timer, work_before = Timer(), await self._work_done()
        with timer.phase("rollout"):
            batch = await self._collect("sampling", self._loader.next())
        with timer.phase("train"):
            if context := self._config.teacher.context:
                await self._score_as_teacher(batch, context)
            rollouts = await in_thread(compute_advantages, batch, self._algorithm, self._config)
            report = await self._update(batch, rollouts)
        with timer.phase("publish"):
            await self._engines.publish()
        await self._record(batch, report, timer, work_before)

    async def _score_as_teacher(self, batch: Batch, context: str) -> None:
        """Self-distillation's teacher is on the trainer's ranks. So unlike another, it scores in the trainer's turn."""
        self._display.doing("scoring")
        groups = batch.kept
        contexts = await in_thread(
            lambda: [each for its in groups for each in contexts_of(its, self._rows[its.source][its.row], context)]
        )
        shares = await in_thread(split_rows, groups, contexts, self._config.train.ranks)
        await self._engines.sleep()
        scores = await self._store.use(lambda _: self._learners.score_rows(self._store.address, shares))
        if scores and not any(each.divergences for each in scores):
            self._display.warn_once(_NO_ROOM if any(contexts) else _NO_FEEDBACK)
        remaining = iter(scores)
        for group in groups:
            group.teacher_scores = [next(remaining) for _ in group.turns]

    async def _update(self, batch: Batch, rollouts: list[TrainingRollout]) -> dict[str, float]:
        """Hand each rank its rollouts, and train on them. Returns the trainer's metrics."""
        config, step = self._config.train, batch.step
        # A step that is replayed keeps the options that it had, or it would give other weights.
        recorded = self._journal.step(step) or step_record(batch, config, learning_rate(config, step, config.steps))
        self._display.doing("training")
        seed = derive_seed(config.seed, "updates", step)
        updates = await in_thread(plan_updates, rollouts, config, self._config.rollout.max_new_tokens, seed)
        assignments = await in_thread(assign, rollouts, updates, config.ranks)
        versions = await self._store.use(lambda _: self._learners.read_rows(self._store.address, assignments))
        staleness = staleness_metrics(rollouts, versions, step, recorded.max_staleness)
        self._journal.check()
        self._checkpoints.may_save = False
        async with self._engines.weights_changing(step):
            report = await self._train_unless_stopped(step, recorded.learning_rate)
            self._checkpoints.check_update(step, report)
            if not self._journal.step(step):
                self._journal.add_step(recorded)
        return staleness | report

    async def _train_unless_stopped(self, step: int, rate: float) -> dict[str, float]:
        """A stop ends the update if the weights have not changed yet. Its groups are in the journal."""

        async def interrupt() -> None:
            await self._stop.wait()
            self._learners.interrupt_step()

        interrupting = asyncio.create_task(interrupt())
        try:
            return await self._learners.train(step, rate)
        except StepInterrupted:
            self._checkpoints.may_save = True
            raise Stopped from None
        finally:
            await cancel([interrupting])

    async def _record(self, batch: Batch, report: dict[str, float], timer: Timer, before: tuple[int, float]) -> None:
        """Write the rollouts and the ledger, free the rows, and move the progress past the step."""
        progress, (tokens, seconds) = self._progress, await self._work_done()
        await self._checkpoints.before_record()
        await in_thread(record, self._folder, batch)
        metrics = await in_thread(batch_metrics, batch) | {"rollout/computed_tokens": tokens - before[0]}
        await self._loader.clear(batch)
        self._loader.advance(batch)
        progress.metrics_bytes = self._folder.metrics.size
        times = {"model": seconds - before[1], **timer.phases, "step": timer.elapsed}
        progress.metrics = metrics | prefixed("train", report) | prefixed("time", times)
        self._checkpoints.may_save = True

    async def _work_done(self) -> tuple[int, float]:
        """The tokens that the engines have computed so far, and the seconds that the first rank's model has worked."""
        return await asyncio.gather(self._engines.computed_tokens(), self._learners.model_seconds())

    async def _finish_step(self) -> None:
        """Evaluate, see whether the run ends here, and write the step's line of metrics."""
        progress = self._progress
        try:
            await self._evaluate_if_due()
            if (reason := await self._reason_to_stop()) and progress.step < self._last_step:
                self._last_step = progress.step
                await self._evaluate_if_due()
        finally:
            if progress.metrics:
                await in_thread(self._log_metrics)
        if self._last_step < self._config.train.steps:
            self._display.say(f"Stopping after step {progress.step}: {reason}.")

    async def _evaluate_if_due(self) -> None:
        progress = self._progress
        if self._held_out and self._is_due(self._config.train.eval_every) and "eval/reward" not in progress.metrics:
            await self._store.retry_if_lost(progress.step, self._evaluate, self._loader.cancel)
            self._rewards |= held_out_rewards([self._line])

    async def _reason_to_stop(self) -> str | None:
        if self._on_step and self._progress.step > self._first_step and await self._on_step(self._line):
            return "the callback has returned True"
        if has_run_out(patience := self._config.train.patience, self._rewards) and not self._checkpoints.is_skipping:
            best = best_of(self._rewards)
            return f"the held-out reward has not risen since step {best}, and train.patience is {patience}"
        return None

    def _is_new_best(self) -> bool:
        if not (self._config.train.keep_best and (step := self._progress.step) in self._rewards):
            return False
        return best_of(self._rewards, [step, *filter(None, [self._folder.best_step()])]) == step

    @property
    def _line(self) -> dict[str, Any]:
        return {"step": self._progress.step} | self._progress.metrics

    def _log_metrics(self) -> None:
        self._folder.metrics.append([self._line])
        self._display.step(self._progress.step, self._progress.metrics)

    async def _evaluate(self) -> None:
        step, collector, timer = self._progress.step, self._collector, Timer()
        greedy = collector.evaluation_batch(step, held_out_rows(self._held_out, "eval", step))
        batches = [await self._collect("evaluating", greedy)]
        if self._config.teacher.name:  # a context is never shown with held-out tasks
            sampled = collector.sampled_batch(step, held_out_rows(self._held_out, "sampled", step))
            batches.append(await self._collect("evaluating", sampled))
        for batch in batches:
            await in_thread(record, self._folder, batch)
            self._progress.metrics |= await in_thread(batch_metrics, batch)
            await self._loader.clear(batch)
        self._progress.metrics["time/eval"] = timer.elapsed

    async def _collect(self, activity: str, collecting: Awaitable[Batch]) -> Batch:
        """Wait for a batch, and report its failures. Raises if there are too many."""
        self._display.doing(activity)
        batch = await unless_stopped(collecting, self._stop)
        if any(group.status.ok for group in batch.groups):
            if batch.split == "train":
                self._failures_left = _FAILURES_IN_A_ROW
        elif batch.failures and not (batch.split == "train" and self._journal.step(batch.step)):  # a replay is past
            await self._learners.check_alive()  # a dead rank may be the cause
            self._failures_left -= len(batch.failures)
            if self._failures_left <= 0 or batch.split != "train":
                raise EveryTaskFailed(batch)
        self._display.failures([(group.place, str(group.status.message)) for group in batch.failures])
        errors = [(group.place, turn["error"]) for group in batch.groups for turn in group.turns if turn["error"]]
        self._display.rollout_errors(errors)
        return batch

    async def _checkpoint(self, *, is_interim: bool = False) -> None:
        await self._checkpoints.save(is_interim=is_interim)

    def _is_due(self, every: int) -> bool:
        step = self._progress.step
        return step in (0, self._last_step) or (every > 0 and step % every == 0)
