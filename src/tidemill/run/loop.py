"""The training loop.

A step is recorded only once its update is in the weights, and a request to stop never comes between the two. So
wherever the loop is stopped, weights and record agree, and can be saved together. Nothing that needs the store comes
between them either, so a step that is run again for lost rows has not been trained on.
"""

import asyncio
import time
from collections.abc import Awaitable

from tidemill.core.errors import RunError, TidemillError, TrainerLost
from tidemill.core.seeds import derive_seed
from tidemill.run.batches.batch import Batch
from tidemill.run.batches.loader import Feed
from tidemill.run.batches.metrics import batch_metrics, prefixed
from tidemill.run.batches.tasks import held_out_picks
from tidemill.run.components import Parts
from tidemill.run.folder.record import ledger_entry, record
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.inputs.read import Inputs
from tidemill.run.interrupts import Stopped, unless_stopped
from tidemill.run.monitor.display import Display
from tidemill.trainer.schedule import learning_rate

# Once tasks have succeeded, a batch that fails whole may be bad luck, until this many have failed in a row.
_FAILURES_IN_A_ROW = 8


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
    """The trainer and the engines have the weights of the progress's step."""

    def __init__(
        self, inputs: Inputs, parts: Parts, folder: RunFolder, progress: Progress, display: Display, stop: asyncio.Event
    ) -> None:
        self._config = config = inputs.config.train
        self._rollouts, self._trainers, self._engines, self._store = (
            parts.rollouts,
            parts.trainers,
            parts.engines,
            parts.store,
        )
        self._feed = Feed(parts.rollouts, progress, config, inputs.config.scheduler.over_rollout.ratio)
        self._folder = folder
        self._progress = progress
        self._display = display
        self._stop = stop
        self._held_out = [source for source in inputs.sources if source.eval]
        self._has_teacher = parts.residents.has_teacher
        self._merges = inputs.config.model.lora.merge
        self._saved_step = progress.step
        self._may_save = True  # except between an update and its record, and once saving has failed
        self._failures_left = 0

    async def run(self) -> None:
        """Train to the last step and write the model. If it is stopped or can't go on, save and raise."""
        config, progress = self._config, self._progress
        self._display.begin(progress.step, config.steps)
        try:
            await self._close_step()
            while progress.step < config.steps:
                await self._rollouts.again_if_lost(progress.step + 1, self._train_step, self._feed.cancel)
                await self._close_step()
                if self._is_due(config.checkpoint_every):
                    await self._checkpoint()
        except (Stopped, TidemillError) as ending:
            await self._feed.cancel()
            if self._may_save and not isinstance(ending, TrainerLost):
                await self._checkpoint()
            if isinstance(ending, EveryTaskFailed):
                # After the checkpoint: there for the reader, and rolled back by the resume that tries them again.
                self._folder.ledger.append(ledger_entry(ending.batch, group) for group in ending.batch.groups)
            raise
        finally:
            await self._feed.cancel()
        self._display.doing("saving the model")
        with self._folder.new_model(progress.step, self._merges) as folder:
            await self._trainers.save_model(folder)

    async def _train_step(self) -> None:
        config, progress, step = self._config, self._progress, self._progress.step + 1
        started, (computed, busy) = time.perf_counter(), await self._work_done()
        batch = await self._collect("sampling", self._feed.next())
        sampled = time.perf_counter()

        self._display.doing("training")
        await self._rollouts.add_advantages(batch)
        report = await self._store.use(lambda _: self._trainers.read_rows(self._store.address, step, len(batch.rows)))
        rate, seed = learning_rate(config, step, config.steps), derive_seed(config.seed, "updates", step)
        self._may_save = False
        async with self._engines.updating(step):
            report |= await self._trainers.train(step, rate, seed)
            trained = time.perf_counter()
        published, (computed_now, busy_now) = time.perf_counter(), await self._work_done()

        record(self._folder, batch)
        await self._rollouts.clear(step)
        self._feed.advance(batch)
        progress.metrics_bytes = self._folder.metrics.size
        progress.metrics = batch_metrics(batch) | {"rollout/computed_tokens": computed_now - computed}
        progress.metrics |= prefixed("train", report) | {"time/model": busy_now - busy}
        times = {"rollout": sampled - started, "train": trained - sampled, "publish": published - trained}
        progress.metrics |= prefixed("time", times | {"step": time.perf_counter() - started})
        self._may_save = True

    async def _work_done(self) -> tuple[int, float]:
        return await asyncio.gather(self._engines.computed_tokens(), self._trainers.model_seconds())

    async def _close_step(self) -> None:
        """Evaluate, if that is due and not yet done, and write the step's line of metrics."""
        progress = self._progress
        try:
            if self._held_out and self._is_due(self._config.eval_every) and "eval/reward" not in progress.metrics:
                await self._rollouts.again_if_lost(progress.step, self._evaluate, self._feed.cancel)
        finally:
            if progress.metrics:
                self._folder.metrics.append([{"step": progress.step} | progress.metrics])
                self._display.step(progress.step, progress.metrics)

    async def _evaluate(self) -> None:
        progress, started = self._progress, time.perf_counter()
        step, rollouts, sources = progress.step, self._rollouts, self._held_out
        batches = [
            await self._collect("evaluating", rollouts.evaluation_batch(step, held_out_picks(sources, "eval", step)))
        ]
        if self._has_teacher:
            sampling = rollouts.sampled_batch(step, held_out_picks(sources, "sampled", step))
            batches.append(await self._collect("evaluating", sampling))
        for batch in batches:
            record(self._folder, batch)
            progress.metrics |= batch_metrics(batch)
        await rollouts.clear(step)
        progress.metrics["time/eval"] = time.perf_counter() - started

    async def _collect(self, activity: str, collecting: Awaitable[Batch]) -> Batch:
        self._display.doing(activity)
        batch = await unless_stopped(collecting, self._stop)
        if any(group.status.ok for group in batch.groups):
            if batch.split == "train":
                self._failures_left = _FAILURES_IN_A_ROW
        elif batch.failures:
            await self._trainers.check()  # which may be the cause
            self._failures_left -= len(batch.failures)
            if self._failures_left <= 0 or batch.split != "train":
                raise EveryTaskFailed(batch)
        self._display.failures([(each.place, str(each.status.message)) for each in batch.failures])
        self._display.lost_runs([(g.place, turn["error"]) for g in batch.groups for turn in g.turns if turn["error"]])
        return batch

    async def _checkpoint(self) -> None:
        progress = self._progress
        if progress.step == self._saved_step:
            return
        self._display.doing("saving a checkpoint")
        progress.ledger_bytes, self._may_save = self._folder.ledger.size, False
        with self._folder.new_checkpoint(progress, self._config.keep_checkpoints) as folder:
            await self._trainers.save_checkpoint(folder)
        self._saved_step, self._may_save = progress.step, True

    def _is_due(self, every: int) -> bool:
        step = self._progress.step
        return step in (0, self._config.steps) or (every > 0 and step % every == 0)
