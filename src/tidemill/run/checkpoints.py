"""When a run saves a checkpoint, and writing it while the run goes on.

The ranks write their live tensors, and hold back their next optimiser step until they have. One checkpoint is written
at a time, and gets its name only once all of it is on the disk. Weights that have diverged are never saved.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import NoReturn

from tidemill.core.errors import RunError
from tidemill.core.process.waiting import in_thread
from tidemill.run import divergence
from tidemill.run.batches.metrics import prefixed
from tidemill.run.components import Components
from tidemill.run.config import LoopConfig
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.monitor.display import Display

_EVERY_S = 1800


class Checkpointer:
    def __init__(
        self,
        config: LoopConfig,
        components: Components,
        folder: RunFolder,
        progress: Progress,
        display: Display,
        on_saved: Callable[[Progress], None],
    ) -> None:
        """`on_saved` gets a checkpoint's progress on the event loop, once that checkpoint is on the disk."""
        self._config, self._learners, self._engines = config, components.learners, components.engines
        self._folder, self._progress, self._display, self._on_saved = folder, progress, display, on_saved
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._checked_step = progress.step
        self._history: list[divergence.Line] = []
        self._writing: asyncio.Task[None] | None = None
        self.may_save = True
        """False between an update and its record, and once saving has failed."""

    def is_interim_due(self, is_journal_large: bool) -> bool:
        """Never while another is being written, since the step would wait for that."""
        if (every_s := self._config.checkpoint_every_s) is None:
            every_s = _EVERY_S if self._config.checkpoint_every else 0
        is_writing = bool(self._writing and not self._writing.done())
        return not is_writing and (is_journal_large or 0 < every_s <= time.monotonic() - self._saved_at)

    @property
    def is_skipping(self) -> bool:
        """Whether the latest updates were skipped."""
        return bool(divergence.skipped_steps(self._history))

    def remember(self, lines: Sequence[divergence.Line]) -> None:
        """Takes the metrics of the steps so far."""
        self._history = divergence.still_relevant([*self._history, *lines])

    def check_update(self, step: int, report: Mapping[str, float]) -> None:
        """Takes the trainer's metrics of a step, before the step is recorded. Raises if training has diverged."""
        if "diverged_at_size" in report:
            self._give_up(divergence.blown_up(step, report["diverged_at_size"]))
        self.remember([{"step": step} | prefixed("train", dict(report))])
        is_over = step == self._config.steps
        if (report["nonfinite_gradient"] or is_over) and (
            cause := divergence.too_many_skipped(self._history, is_over=is_over)
        ):
            self._give_up(cause)

    async def save(self, *, is_interim: bool = False) -> None:
        """Begin a checkpoint of the present step, unless there is one."""
        progress = self._progress
        if progress.step == self._saved_step or not self.may_save:
            return
        self._display.doing("saving a checkpoint")
        self.may_save = False
        await self.until_written()
        await self._check_weights()
        progress.ledger_bytes = self._folder.ledger.size
        saved, checksums = replace(deepcopy(progress), is_interim=is_interim), dict[str, tuple[int, int]]()
        # While updates are skipped, the older checkpoints may be the last good ones.
        rotates = not self.is_skipping
        checkpoint = self._folder.new_checkpoint(saved, self._config.keep_checkpoints, checksums, rotates=rotates)
        with ExitStack() as stack:
            await self._learners.save_checkpoint(await in_thread(stack.enter_context, checkpoint))
            self._writing = asyncio.create_task(self._finish(stack.pop_all(), checksums, saved))
        self._saved_step, self._saved_at, self.may_save = progress.step, time.monotonic(), True

    async def before_record(self) -> None:
        """Raises if the last checkpoint has failed. It doesn't wait for one that is being written."""
        if self._writing and self._writing.done():
            await self.until_written()

    async def until_written(self) -> None:
        """A task that has been cancelled gives the checkpoint up instead, unless the ranks have done their part."""
        writing, self._writing = self._writing, None
        if writing:
            if (task := asyncio.current_task()) and task.cancelling():
                writing.cancel()
            await writing

    async def save_model(self, merges: bool) -> None:
        step = self._progress.step
        if await in_thread(self._folder.has_model, step, merges):
            return
        self._display.doing("saving the model")
        if cause := divergence.too_many_skipped(self._history, is_over=True):
            self._give_up(cause)
        await self._check_weights()
        model = self._folder.new_model(step, merges, self._display.say, is_early=step < self._config.steps)
        with ExitStack() as stack:
            await self._learners.save_model(await in_thread(stack.enter_context, model))
            await in_thread(stack.pop_all().close)

    async def _check_weights(self) -> None:
        """It makes it the trainer's turn, too."""
        await self._engines.sleep()
        step = self._progress.step
        if step != self._checked_step and (size := await self._learners.find_divergence()) is not None:
            self._give_up(divergence.blown_up(step, size))
        self._checked_step = step

    async def _finish(self, checkpoint: ExitStack, checksums: dict[str, tuple[int, int]], saved: Progress) -> None:
        with checkpoint:
            checksums |= await self._learners.until_saved()
            await in_thread(checkpoint.pop_all().close)
        self._on_saved(saved)

    def _give_up(self, cause: str) -> NoReturn:
        self.may_save = False
        self._folder.mark_diverged()
        last = self._folder.checkpoint(self._saved_step) if self._saved_step else None
        raise RunError(f"{cause} {divergence.way_on(last)}")
