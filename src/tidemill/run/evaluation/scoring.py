"""Evaluating a run or a model outside training: with the same components, and writing nothing."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from tidemill.cluster.runtime.connection import connecting
from tidemill.core.errors import RunError, TrainerLost
from tidemill.core.waiting import unless_raised
from tidemill.core.warnings import warnings_among
from tidemill.run.batches.metrics import warning_metrics
from tidemill.run.batches.tasks import held_out_rows
from tidemill.run.evaluation.target import EvalTarget
from tidemill.run.folder.base_model import check_base_of_adapter
from tidemill.run.inputs.model_folders import ModelFolders, fetch_weights, find_model_folders
from tidemill.run.inputs.sources import Source
from tidemill.run.interrupts import InCaller, run_stoppable, unless_stopped
from tidemill.run.monitor.display import Display

# How many are sampled at a time, so that a file of any size fits in the store.
_ROLLOUTS_AT_ONCE = 1024


@dataclass
class Scores:
    rewards: list[list[float]] = field(default_factory=list)
    """For each task that has any, the rewards of its rollouts."""
    failures: list[tuple[str, str]] = field(default_factory=list)
    """Each failed task's place and error."""
    turns: int = 0
    truncated: int = 0


def evaluate(target: EvalTarget, samples: int | None, display: Display) -> dict[str, Scores]:
    """The scores by source. With no `samples`, each task gets one greedy rollout."""
    config, scores = target.inputs.config, {source.name: Scores() for source in target.inputs.sources}
    models = find_model_folders(config)
    with connecting(config.cluster, expects_other_machines=False) as connect:
        connect()
        run_stoppable(partial(_on_ray, target, models, samples, scores, display), on_stop=lambda: None)
    return scores


async def _on_ray(
    target: EvalTarget,
    models: ModelFolders,
    samples: int | None,
    by_source: dict[str, Scores],
    display: Display,
    stop: asyncio.Event,
    in_caller: InCaller,
) -> None:
    # This imports Ray, which must see the private settings first.
    from tidemill.run.components import starting_components

    size = max(1, _ROLLOUTS_AT_ONCE // (samples or 1))
    said: set[str] = set()

    async def score_chunk(source: Source, first_row: int) -> None:
        scores, rows = by_source[source.name], held_out_rows([source], "eval", 0, slice(first_row, first_row + size))
        batch = await components.collector.evaluation_batch(0, rows, samples)
        await components.collector.clear(0)
        if not scores.rewards and len(batch.failures) == len(rows):
            first = batch.failures[0]
            raise RunError(f"Every task failed. The first was {first.place}. {first.status.message}")
        for kind, text in warnings_among(warning_metrics(batch).keys() - said).items():
            said.add(kind)
            display.warn(text)
        for group in batch.groups:
            if rewards := [reward for reward in group.rewards.values() if reward is not None]:
                scores.rewards.append(rewards)
            scores.turns += len(group.turns)
            scores.truncated += sum(turn["finish_reason"] == "length" for turn in group.turns)
        scores.failures += [(each.place, str(each.status.message)) for each in batch.failures]

    async def score_all() -> None:
        await components.scheduler_ready
        display.model_loaded(await components.learners.until_loaded())
        if target.checkpoint:
            await components.learners.load_weights(target.checkpoint)
        components.engines.use_trainer_engine(components.learners.own_engine)
        await components.auxiliary.until_loaded()
        for source in target.inputs.sources:
            for first in range(0, count := len(source.train.rows), size):
                display.doing(f"{first:,} of {count:,} tasks answered")
                await components.store.retry_if_lost(first, partial(score_chunk, source, first))

    async with AsyncExitStack() as stack:
        starting = starting_components(target.inputs, models, None, display)
        components = await unless_stopped(stack.enter_async_context(starting), stop)
        for warning in components.warnings:
            display.warn(warning)
        await in_caller(partial(fetch_weights, target.inputs.config, models))
        check_base_of_adapter(models.model)
        stack.enter_context(display).doing("loading the model")
        components.load(is_frozen=not target.checkpoint)
        try:
            await unless_stopped(unless_raised(score_all(), components.learners.until_lost()), stop)
        except TrainerLost as error:
            raise RunError(f"The process that holds the model has died. {error}") from None
