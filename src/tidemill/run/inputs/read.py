"""All that a user gives a run, read and checked before any weights are loaded."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tidemill.cluster.runtime.private import is_connected
from tidemill.core.user_code import forget_user_files
from tidemill.core.user_files import UserFolder, collect
from tidemill.data.task_file import TaskFile
from tidemill.run.config import RunConfig
from tidemill.run.config.file import ConfigSource, load_config
from tidemill.run.inputs.chat_checks import ChatUse, chat_use
from tidemill.run.inputs.column_checks import column_warnings
from tidemill.run.inputs.prompt_lengths import Measure, length_warnings
from tidemill.run.inputs.sources import Source, to_train_on
from tidemill.run.monitor.advice import leak_warning
from tidemill.run.monitor.trackers import check_trackers
from tidemill.trainer.choice import choose_algorithm
from tidemill.workflows.workflow import WORKFLOWS


@dataclass(frozen=True)
class Inputs:
    config: RunConfig
    sources: list[Source]
    code: list[UserFolder]
    """The user's code that must reach other nodes, if the run may have any."""

    @property
    def files(self) -> list[TaskFile]:
        return [file for source in self.sources for file in source.files]

    @property
    def leaks(self) -> list[dict[str, Any]]:
        """For each held-out file with rows that are trained on too: how many, and the first."""
        return [
            {"rows": len(source.leaked), "of": len(source.eval.rows), "first": source.eval.place(source.leaked[0])}
            for source in self.sources
            if source.eval and source.leaked
        ]

    def count(self, split: Literal["train", "eval"]) -> int:
        return sum(len(file.rows) for source in self.sources if (file := getattr(source, split)))


def read_inputs(source: ConfigSource, overrides: Sequence[str] = ()) -> Inputs:
    """The quick checks: those that need neither the model nor transformers."""
    config = load_config(source, overrides)
    check_trackers(config.tracking)
    forget_user_files()
    is_supervised = config.train.algorithm == "sft"
    sources = [to_train_on(name, each, is_supervised=is_supervised) for name, each in config.sources.items()]
    choose_algorithm(config.train)
    return Inputs(config, sources, code_of(config))


def code_of(config: RunConfig) -> list[UserFolder]:
    if not (config.cluster.address or config.fleet.provider or is_connected()):
        return []
    named: list[object] = []
    for source in config.sources.values():
        workflow, own = source.workflow, source.workflow.name
        named += [part.name for part in source.reward.by_key().values()]
        named += [WORKFLOWS.get(own) if isinstance(own, str) and ":" not in own else own]
        named += [workflow.environment, workflow.agent, *workflow.tools]
    return collect(named, config.cluster.files)


async def data_warnings(
    inputs: Inputs,
    measure: Measure,
    context_length: int,
    check_chat: Callable[[ChatUse], Awaitable[list[str]]],
) -> list[str]:
    """`measure` and `check_chat` ask the model's tokenizer."""
    warnings = [warning for file in inputs.files for warning in file.warnings]
    for source in inputs.sources:
        warnings += await check_chat(chat_use(source))
        for file in source.files:
            options, longest = partial(source.chat_options, file), inputs.config.rollout.max_new_tokens
            warnings += column_warnings(source, file)
            warnings += await length_warnings(file, options, measure, context_length, longest)
    return [*dict.fromkeys(warnings), *(leak_warning(**each) for each in inputs.leaks)]
