"""Sampling and scoring held-out tasks outside training: with the same components, and writing nothing."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from tidemill.cluster.runtime.connection import connecting
from tidemill.core.errors import RunError, TrainerLost
from tidemill.core.process.waiting import unless_raised
from tidemill.core.warnings import warnings_among
from tidemill.run.batches.batch import Batch, Group
from tidemill.run.batches.metrics import warning_metrics
from tidemill.run.batches.tasks import held_out_rows
from tidemill.run.evaluation.target import EvalTarget
from tidemill.run.folder.base_model import check_base_of_adapter
from tidemill.run.folder.record import recorded_rollouts
from tidemill.run.inputs.model_folders import ModelFolders, fetch_weights, find_model_folders
from tidemill.run.inputs.sources import Source
from tidemill.run.interrupts import InCaller, run_stoppable, unless_stopped
from tidemill.run.monitor.display import Display

# How many are sampled at a time, so that a file of any size fits in the store.
_ROLLOUTS_AT_ONCE = 1024
_RELEASE_S = 60


@dataclass(frozen=True)
class ScoredTask:
    place: str
    rewards: list[float]
    """Of its rollouts that have one."""
    error: str | None
    """Why it has failed or been dropped."""
    is_dropped: bool
    turns: int
    truncated: int
    rollouts: list[dict[str, Any]]
    """Empty unless the answers are kept."""


Scores = dict[tuple[str, int], ScoredTask]
"""By source and row, in the files' order."""


def score(targets: Sequence[EvalTarget], samples: int | None, display: Display, *, keeps_answers: bool) -> list[Scores]:
    """One model after the other. With no `samples`, each task gets one greedy rollout."""
    scorers = [
        _Scorer(each, find_model_folders(each.inputs.config), samples, keeps_answers, display) for each in targets
    ]
    with connecting(targets[0].inputs.config.cluster, expects_other_machines=False) as connect:
        connect()
        free = _free_gpus()
        for scorer in scorers:
            deadline = time.monotonic() + _RELEASE_S
            while _free_gpus() < free and time.monotonic() < deadline:  # Ray doesn't say when a killed actor is gone
                time.sleep(0.1)
            run_stoppable(scorer.run, on_stop=lambda: None)
    return [scorer.scores for scorer in scorers]


def _free_gpus() -> float:
    from tidemill.cluster.state import own_node

    return own_node().available.get("GPU", 0)


class _Scorer:
    def __init__(
        self, target: EvalTarget, models: ModelFolders, samples: int | None, keeps_answers: bool, display: Display
    ) -> None:
        self._target, self._models, self._samples = target, models, samples
        self._keeps_answers, self._display = keeps_answers, display
        self._size = max(1, _ROLLOUTS_AT_ONCE // (samples or 1))
        self.scores: Scores = {}

    async def run(self, stop: asyncio.Event, in_caller: InCaller) -> None:
        # This imports Ray, which must see the private settings first.
        from tidemill.run.components import starting_components

        target, display = self._target, self._display
        async with AsyncExitStack() as stack:
            starting = starting_components(target.inputs, self._models, None, display)
            self._components = components = await unless_stopped(stack.enter_async_context(starting), stop)
            for warning in components.warnings:
                display.warn_once(warning)
            await in_caller(partial(fetch_weights, target.inputs.config, self._models))
            check_base_of_adapter(self._models.model)
            stack.enter_context(display).doing("loading the model")
            components.load(is_frozen=not target.checkpoint)
            try:
                await unless_stopped(unless_raised(self._load_and_score(), components.learners.until_lost()), stop)
            except TrainerLost as error:
                raise RunError(f"The process that holds the model has died. {error}") from None

    async def _load_and_score(self) -> None:
        components = self._components
        await components.scheduler_ready
        self._display.model_loaded(await components.learners.until_loaded())
        if self._target.checkpoint:
            await components.learners.load_weights(self._target.checkpoint)
        components.engines.use_trainer_engine(components.learners.own_engine)
        await components.auxiliary.until_loaded()
        for source in self._target.inputs.sources:
            for first in range(0, len(source.train.rows), self._size):
                scoring = components.store.retry_if_lost(first, partial(self._score_chunk, source, first))
                await unless_raised(scoring, self._show_progress())

    async def _show_progress(self) -> NoReturn:
        scheduler, total = self._components.scheduler, self._target.inputs.count("eval")
        offset = len(self.scores) - scheduler.finished_tasks
        while True:
            self._display.count(min(total, offset + scheduler.finished_tasks), total, "tasks answered")
            await asyncio.sleep(0.5)

    async def _score_chunk(self, source: Source, first: int) -> None:
        collector, rows = (
            self._components.collector,
            held_out_rows([source], "eval", 0, slice(first, first + self._size)),
        )
        batch = await collector.evaluation_batch(0, rows, self._samples)
        await collector.clear(0)
        if not first and len(batch.failures) == len(rows):
            failed = batch.failures[0]
            raise RunError(f"Every task failed. The first was {failed.place}. {failed.status.message}")
        for text in warnings_among(warning_metrics(batch)).values():
            self._display.warn_once(text)
        for group in sorted(batch.groups, key=lambda group: group.row):
            self.scores[source.name, group.row] = self._scored(batch, group)

    def _scored(self, batch: Batch, group: Group) -> ScoredTask:
        return ScoredTask(
            group.place,
            [reward for reward in group.rewards.values() if reward is not None],
            group.status.message,
            group.status.dropped,
            len(group.turns),
            sum(turn["finish_reason"] == "length" for turn in group.turns),
            recorded_rollouts(batch, group) if self._keeps_answers else [],
        )
