"""What a trial is to play: the config as for sampling alone, its tasks, and who gives the replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tidemill.core.errors import InputError, listing, quote
from tidemill.core.user_code import forget_user_files
from tidemill.model.config import LoraConfig
from tidemill.run.batches.tasks import TaskRow, training_rows
from tidemill.run.config import RunConfig, SourceConfig
from tidemill.run.config.conflicts import url_fault
from tidemill.run.config.file import ConfigSource, load_config, model_name_of
from tidemill.run.folder.weights import RunWeights, find_weights
from tidemill.run.inputs.read import Inputs, only_sampling
from tidemill.run.inputs.sources import Source, to_train_on

USUAL_TASKS = 16


class Player(NamedTuple):
    """With none of these, the config's model."""

    replies: Sequence[str] = ()
    model: str | None = None
    url: str | None = None


class Choice(NamedTuple):
    """With none of these, the tasks that a run would begin with, or with replies the first row."""

    tasks: int | None = None
    row: int | None = None
    source: str | None = None


@dataclass(frozen=True)
class Trial:
    inputs: Inputs
    rows: list[TaskRow]
    player: Player
    weights: RunWeights | None
    """If the model is a run's."""


def plan_trial(source: ConfigSource, overrides: Sequence[str], player: Player, choice: Choice) -> Trial:
    _check_flags(player, choice)
    config, weights = _whole_episodes(only_sampling(load_config(source, overrides)), player), None
    model = replace(config.model, lora=LoraConfig())
    if player.model and not player.url:
        weights = find_weights(player.model)
        name, lora = (weights.model_name, weights.lora) if weights else (model_name_of(player.model), LoraConfig())
        model = replace(model, name=name, lora=lora)
    forget_user_files()
    sources = [to_train_on(label, each, is_supervised=False) for label, each in config.sources.items()]
    rows = _rows(sources, choice._replace(row=choice.row or 0) if player.replies else choice, config.train.seed)
    return Trial(Inputs(replace(config, model=model), sources, []), rows, player, weights)


def _check_flags(player: Player, choice: Choice) -> None:
    if player.replies and player.url:
        raise InputError("--reply and --url both give the replies. Leave one out.")
    if choice.tasks and (player.replies or choice.row is not None):
        raise InputError(f"{'--reply' if player.replies else '--row'} plays one task. Leave out --tasks.")
    if (player.model or "").startswith(("http://", "https://")):
        raise InputError("--model takes a name or a folder. Give a server's address with --url.")
    if player.url is not None and (fault := url_fault(player.url)):
        raise InputError(f"--url {fault}")


def _whole_episodes(config: RunConfig, player: Player) -> RunConfig:
    """Sampled, whatever the method, and with no curriculum. Typed replies have no time limit, for a debugger's sake."""

    def whole(source: SourceConfig) -> SourceConfig:
        limit = None if player.replies else source.workflow.max_episode_s
        return replace(source, workflow=replace(source.workflow, curriculum="none", max_episode_s=limit))

    sources = {label: whole(source) for label, source in config.sources.items()}
    return replace(
        config,
        train=replace(config.train, algorithm="grpo") if config.train.algorithm == "sft" else config.train,
        rollout=replace(config.rollout, group_size=1) if player.replies else config.rollout,
        workflow=sources[""].workflow if "" in sources else config.workflow,
        mixture=sources if config.mixture else {},
    )


def _rows(sources: list[Source], choice: Choice, seed: int) -> list[TaskRow]:
    labels = [each.name for each in sources if each.name]
    if choice.source is not None and not (sources := [each for each in sources if each.name == choice.source]):
        there = f"The mixture has {listing(labels)}" if labels else "The config has no mixture"
        raise InputError(f"--source is {quote(choice.source)}. {there}.")
    if choice.row is None:
        count = choice.tasks or min(USUAL_TASKS, sum(len(each.train.rows) for each in sources))
        return training_rows(sources, range(count), seed)
    if choice.row >= (count := len((first := sources[0]).train.rows)):
        raise InputError(f"--row is {choice.row}, and {first.train.path} has the rows 0 to {count - 1}.")
    return [TaskRow("train/0", first, choice.row)]
