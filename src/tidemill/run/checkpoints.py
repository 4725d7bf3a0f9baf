"""When a run saves a checkpoint, and writing it while the run goes on."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from copy import deepcopy
from pathlib import Path

from tidemill.core.waiting import in_thread
from tidemill.run.components import Components
from tidemill.run.config import LoopConfig
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.monitor.display import Display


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
        self._saved_step = progress.step
        self._writing: asyncio.Task[None] | None = None
        self.may_save = True
        """False between an update and its record, and once saving has failed."""

    @property
    def is_due_by_time(self) -> bool:
        return False

    def check_update(self, step: int, report: Mapping[str, float]) -> None:
        """Takes the trainer's metrics of a step, before the step is recorded. Raises if training has diverged."""

    async def save(self) -> None:
        """Begin a checkpoint of the present step, unless there is one."""
        progress = self._progress
        if progress.step == self._saved_step or not self.may_save:
            return
        self._display.doing("saving a checkpoint")
        await self.until_written()
        await self._engines.sleep()
        progress.ledger_bytes, self.may_save = self._folder.ledger.size, False
        saved = deepcopy(progress)
        checkpoint = self._folder.new_checkpoint(saved, self._config.keep_checkpoints)
        self._writing = asyncio.create_task(
            self._finish(await _write(checkpoint, self._learners.save_checkpoint), saved)
        )
        self._saved_step, self.may_save = progress.step, True

    async def before_record(self) -> None:
        await self.until_written()

    async def until_written(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def save_model(self, merges: bool) -> None:
        step = self._progress.step
        if not self._folder.has_model(step, merges):
            self._display.doing("saving the model")
            await self._engines.sleep()
            model = self._folder.new_model(step, merges, self._display.say, is_early=step < self._config.steps)
            await in_thread(await _write(model, self._learners.save_model))

    async def _finish(self, sync: Callable[[], None], saved: Progress) -> None:
        await in_thread(sync)
        self._on_saved(saved)


async def _write(
    new_folder: AbstractContextManager[Path], write: Callable[[Path], Awaitable[None]]
) -> Callable[[], None]:
    """Begin `with new_folder as path: await write(path)`. Returns the end of that block, which waits for the disk."""
    with ExitStack() as stack:
        await write(await in_thread(stack.enter_context, new_folder))
        return stack.pop_all().close
