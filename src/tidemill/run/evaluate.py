"""Evaluating a run or a model outside training: on the same parts, writing nothing."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tidemill.cluster.config import FleetConfig
from tidemill.cluster.runtime.connection import connecting
from tidemill.core.errors import InputError, RunError, TrainerLost
from tidemill.core.user_code import forget_user_files
from tidemill.core.waiting import unless_raised
from tidemill.data.config import is_hub_dataset
from tidemill.model.config import LoraConfig
from tidemill.run.batches.tasks import held_out_picks
from tidemill.run.config.file import ConfigSource, load_config
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.inputs.model_folders import ModelFolders, fetch_weights, find_descriptions
from tidemill.run.inputs.read import Inputs, code_of
from tidemill.run.inputs.sources import Source, to_evaluate
from tidemill.run.interrupts import InCaller, run_stoppable, unless_stopped
from tidemill.run.monitor.display import Display
from tidemill.serving.config import TeacherConfig

# Sampled at a time, so that a file of any size fits in the store.
_ANSWERS_AT_ONCE = 1024


@dataclass(frozen=True)
class Subject:
    title: str
    inputs: Inputs
    checkpoint: Path | None
    """Whose weights go into the config's model."""


@dataclass
class Scores:
    rewards: list[list[float]] = field(default_factory=list)
    """Of the answers to each task that has any."""
    failures: list[tuple[str, str]] = field(default_factory=list)
    """Each one's place and error."""
    answers: int = 0
    truncated: int = 0


def choose(
    target: str, config: Path | None, data: Path | None, reward: str | None, overrides: Sequence[str]
) -> Subject:
    run = RunFolder(Path(target).expanduser().absolute())
    stored = (run.stored_manifest() or {}).get("config")
    if not (config or stored or data):
        raise InputError(f"{target} is no run's folder, so say what to ask it: with --data FILE, or --config FILE.")
    # A run's cluster may be long gone, and its blocks are not worth asking for.
    own = {name: section for name, section in (stored or {}).items() if name not in ("cluster", "fleet")}
    source: ConfigSource = config or own or {"data": {"train": data}, "reward": {"name": "exact_match"}}
    tasks = data and str(data if is_hub_dataset(data) else data.absolute())
    given: dict[str, Any] = {"data.eval": tasks, "model.name": None if stored else target}
    settings = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items() if value]
    if reward:
        settings += [f"reward.name={json.dumps(reward, ensure_ascii=False)}", "reward.args={}", "reward.parts={}"]
    loaded = load_config(source, [*settings, *overrides])
    engine = replace(loaded.engine, replicas=0, kind="embedded", urls=[], command=[], gpus=1)
    loaded = replace(loaded, fleet=FleetConfig(), engine=engine, train=replace(loaded.train, ranks=1))

    model, title, checkpoint = replace(loaded.model, lora=LoraConfig()), target, None
    if stored:
        checkpoint = next(iter(run.checkpoints()[-1:]), None)
        step = int(checkpoint.name.removeprefix("step-")) if checkpoint else 0
        if run.model_step() >= max(1, step):
            model, step, checkpoint = replace(model, name=str(run.model)), run.model_step(), None
        elif checkpoint:
            model = replace(model, name=stored["model"]["name"], lora=LoraConfig(**stored["model"].get("lora", {})))
        else:
            raise InputError(f"{target} has no model or checkpoint yet.")
        title = f"{target} at step {step}"
    if not (held_out := {name: source for name, source in loaded.sources.items() if source.data.eval}):
        raise InputError("The config has no data.eval. Name the tasks with --data FILE.")
    if not all(source.reward.by_key() or source.workflow.may_score for source in held_out.values()):
        raise InputError("The config has no reward. Name one with --reward, such as exact_match.")
    forget_user_files()
    sources = [to_evaluate(name, source) for name, source in held_out.items()]
    # The run's own advantage, loss and teacher play no part, and needn't be at hand.
    train = replace(loaded.train, advantage=None, loss=None)
    loaded = replace(loaded, model=model, train=train, teacher=TeacherConfig())
    return Subject(title, Inputs(loaded, sources, code_of(loaded)), checkpoint)


def evaluate(subject: Subject, samples: int | None, display: Display) -> dict[str, Scores]:
    """By source. With no `samples`, each task gets one greedy answer."""
    config, scores = subject.inputs.config, {source.name: Scores() for source in subject.inputs.sources}
    models = find_descriptions(config)
    with connecting(config.cluster, expects_other_machines=False) as connect:
        connect()
        run_stoppable(partial(_on_ray, subject, models, samples, scores, display), on_stop=lambda: None)
    return scores


async def _on_ray(
    subject: Subject,
    models: ModelFolders,
    samples: int | None,
    by_source: dict[str, Scores],
    display: Display,
    stop: asyncio.Event,
    in_caller: InCaller,
) -> None:
    # This imports Ray, which must see the private settings first.
    from tidemill.run.components import starting_components

    size = max(1, _ANSWERS_AT_ONCE // (samples or 1))

    async def answer(source: Source, first_row: int) -> None:
        scores, picks = by_source[source.name], held_out_picks([source], "eval", 0, slice(first_row, first_row + size))
        batch = await parts.rollouts.evaluation_batch(0, picks, samples)
        await parts.rollouts.clear(0)
        if not scores.rewards and len(batch.failures) == len(picks):
            first = batch.failures[0]
            raise RunError(f"Every task failed. The first was {first.place}. {first.status.message}")
        for group in batch.groups:
            if rewards := [reward for reward in group.rewards.values() if reward is not None]:
                scores.rewards.append(rewards)
            scores.answers += len(group.turns)
            scores.truncated += sum(turn["finish_reason"] == "length" for turn in group.turns)
        scores.failures += [(each.place, str(each.status.message)) for each in batch.failures]

    async def answer_all() -> None:
        await parts.scheduler_ready
        display.model_loaded(await parts.trainers.until_loaded())
        if subject.checkpoint:
            await parts.trainers.take_weights(subject.checkpoint)
        parts.engines.use_own(parts.trainers.own_engine)
        await parts.residents.until_loaded()
        for source in subject.inputs.sources:
            for first in range(0, count := len(source.train.rows), size):
                display.doing(f"{first:,} of {count:,} tasks answered")
                await parts.rollouts.again_if_lost(first, partial(answer, source, first))

    async with AsyncExitStack() as stack:
        starting = starting_components(subject.inputs, models, None, display)
        parts = await unless_stopped(stack.enter_async_context(starting), stop)
        for warning in parts.warnings:
            display.warn(warning)
        await in_caller(partial(fetch_weights, subject.inputs.config, models))
        stack.enter_context(display).doing("loading the model")
        parts.load()
        try:
            await unless_stopped(unless_raised(answer_all(), parts.trainers.until_lost()), stop)
        except TrainerLost as error:
            raise RunError(f"The process that holds the model has died. {error}") from None
