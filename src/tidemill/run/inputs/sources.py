"""A task file with its workflow and reward, read and checked. A mixture has several."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tidemill.chat.messages import Schema, normalized_tools
from tidemill.core.errors import InputError, first_line, quote
from tidemill.data.completions import column_to_learn
from tidemill.data.config import MemoryRows
from tidemill.data.task_file import TaskFile, read_tasks
from tidemill.rewards.check import check_reward, columns_of_reward
from tidemill.rewards.reward import Reward
from tidemill.run.config import SourceConfig
from tidemill.run.inputs.offered_tools import offered_tools
from tidemill.workflows.agents.workflow import columns_of_agent
from tidemill.workflows.config import WorkflowConfig
from tidemill.workflows.environments.loading import BUILT_IN, load_environment, trl_class
from tidemill.workflows.environments.trl import reset_parameters
from tidemill.workflows.workflow import WORKFLOWS


@dataclass(frozen=True)
class Source:
    name: str
    """Its label in the mixture. Empty without one."""
    config: SourceConfig
    train: TaskFile
    eval: TaskFile | None
    reward: Reward | None
    learns_completions: bool = False
    """Whether it is for supervised training on the rows' own text, and not on an expert's actions."""
    tools: Sequence[Schema] = ()
    """Those that are known before an episode: all but the `tools` of an environment with `step`."""

    def is_demonstrated(self, file: TaskFile) -> bool:
        """Whether the file's completions are learnt or scored, and none is sampled."""
        return self.learns_completions and (file is self.train or not (self.reward or self.config.workflow.may_score))

    def takes_tools_column(self, file: TaskFile) -> bool:
        """An environment, an agent and a user's workflow offer their own."""
        workflow = self.config.workflow
        return self.is_demonstrated(file) or not (workflow.may_score or workflow.is_conversation)

    def chat_options(self, file: TaskFile, row: int) -> dict[str, Any]:
        """What decides a row's prompt beside its messages, as far as that differs from the defaults."""
        tools: Sequence[Schema] = self.tools
        if self.takes_tools_column(file):
            with contextlib.suppress(ValueError):  # a warning names such a column
                tools = normalized_tools(file.rows[row].get("tools")) or tools
        options = {
            "tools": tools,
            "tool_parser": self.config.workflow.tool_parser,
            "chat_template_kwargs": file.template_kwargs(row),
        }
        given: dict[str, Any] = {name: value for name, value in options.items() if value}
        return given if file.config.apply_chat_template else given | {"apply_chat_template": False}

    def file(self, split: str) -> TaskFile:
        return self.train if split == "train" or self.eval is None else self.eval

    @property
    def files(self) -> list[TaskFile]:
        return [self.train, self.eval] if self.eval and self.eval is not self.train else [self.train]

    @cached_property
    def leaked(self) -> list[int]:
        """The held-out rows that are in the training file too."""
        return self.eval.shared_with(self.train) if self.eval and self.eval is not self.train else []


def to_train_on(name: str, config: SourceConfig, *, is_supervised: bool, needs_reward: bool = False) -> Source:
    assert config.data.train
    workflow, train = config.workflow, _read(config.data.train, config)
    held_out = [_read(config.data.eval, config)] if config.data.eval else []
    sampled = [train, *held_out]
    has_text = column_to_learn(first := train.rows[0], config.data) != "answer"
    learns_completions = is_supervised and (not workflow.is_conversation or (has_text and "expert" not in first))
    if is_supervised and not learns_completions:
        _require_expert(train, workflow, "sft learns")
    elif is_supervised:
        sampled = held_out if config.reward.by_key() or workflow.may_score else []
        for file in [train] if sampled else [train, *held_out]:
            file.require_completions()
            if any(column_to_learn(row, config.data) != "messages" for row in file.rows):
                file.require("prompt")
    elif workflow.curriculum == "backward":
        _require_expert(train, workflow, "the backward curriculum replays")
    reward, tools = _checked_reward(config, sampled), offered_tools(workflow, sampled)
    kind = trl_class(workflow)
    if kind and needs_reward and not (reward or hasattr(kind, "get_reward")):
        raise InputError(f"No reward: {kind.__name__} has no get_reward(). Add that, or [reward] with a name.")
    return Source(name, config, train, next(iter(held_out), None), reward, learns_completions, tools)


def to_evaluate(name: str, config: SourceConfig) -> Source:
    assert config.data.eval
    file = _read(config.data.eval, config)
    return Source(
        name, config, file, file, _checked_reward(config, [file]), tools=offered_tools(config.workflow, [file])
    )


def supplied_parameters(workflow: WorkflowConfig) -> list[str]:
    """What the workflow gives a reward function, which so needs no column of that name."""
    return ["folder"] if workflow.command else ["environments"] if trl_class(workflow) else []


def _read(path: Path | MemoryRows, config: SourceConfig) -> TaskFile:
    file = read_tasks(path, config.data, wanted := _wanted_columns(config))
    renamed = [name for name in file.first_columns if name not in file.rows[0]]
    if renamed and (trl_class(config.workflow) or config.workflow.environment == "openenv"):
        return read_tasks(path, config.data, [*renamed, *wanted])  # their `reset` knows the file's own spelling
    return file


def _wanted_columns(config: SourceConfig) -> list[str]:
    workflow = config.workflow
    if workflow.is_agent:
        own = ["prompt"] * bool(workflow.command) + columns_of_agent(workflow)
    else:
        own = _columns_of_reset(workflow, required=False) if workflow.environment else ["prompt"]
    of_reward = columns_of_reward(config.reward, supplied_parameters(workflow))
    return [*own, *of_reward, *filter(None, [config.data.completion_column])]


def _columns_of_reset(workflow: WorkflowConfig, *, required: bool) -> list[str]:
    """Those that a TRL environment takes by name."""
    parameters = reset_parameters(kind) if (kind := trl_class(workflow)) else []
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return [each.name for each in named if each.default is each.empty or not required]


def _checked_reward(config: SourceConfig, sampled: list[TaskFile]) -> Reward | None:
    """`sampled` are the files whose tasks the workflow and the reward must suit."""
    _check_workflow(config.workflow, sampled)
    check_reward(config.reward, sampled, supplied_parameters(config.workflow))
    return Reward(config.reward) if config.reward.by_key() else None


def _check_workflow(workflow: WorkflowConfig, files: Sequence[TaskFile]) -> None:
    if workflow.name:
        WORKFLOWS.get(workflow.name)
    elif workflow.is_agent:
        for column in columns_of_agent(workflow):
            for file in files:
                file.require(column, ", which the agent takes")
    elif workflow.environment:
        kind = load_environment(workflow)
        for column in _columns_of_reset(workflow, required=True):
            for file in files:
                file.require(column, f", which {kind.__name__}.reset takes")
        # A user's may be slow or costly, so it isn't tried.
        for file in files if workflow.environment in BUILT_IN.keys() - {"openenv"} else ():
            try:
                kind(**workflow.args).reset(file.rows[0])
            except (ValueError, TypeError, AssertionError) as error:
                raise InputError(f"workflow.args don't suit {workflow.environment}: {first_line(error)}.") from None
    else:
        for file in files:
            file.require("prompt")


def _require_expert(file: TaskFile, workflow: WorkflowConfig, use: str) -> None:
    file.require("expert", f", with the actions that {use}")
    for index, row in enumerate(file.rows):
        if not ((actions := row["expert"]) and isinstance(actions, list) and all(type(a) is str for a in actions)):
            raise InputError(
                f'{file.place(index)}: "expert" is {quote(actions)}. It must be a list of actions, as text.'
            )
        if len(actions) > workflow.max_turns:
            raise InputError(f'{file.place(index)}: "expert" has {len(actions)} actions. Raise workflow.max_turns.')
