"""All that a user gives a run, read and checked before any weights are loaded."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tidemill.cluster.config import FleetConfig
from tidemill.cluster.providers import provider_warnings
from tidemill.cluster.runtime.private import is_connected
from tidemill.core.commands import named_files
from tidemill.core.errors import InputError
from tidemill.core.user_code import forget_user_files
from tidemill.core.user_files import UserFolder, collect
from tidemill.data.task_file import TaskFile
from tidemill.run.config import RunConfig
from tidemill.run.config.conflicts import learns_from_rewards
from tidemill.run.config.file import ConfigSource, load_config
from tidemill.run.folder.code_digest import commands_of
from tidemill.run.inputs import chat_checks, prompt_lengths
from tidemill.run.inputs.chat_checks import ChatUse, chat_use
from tidemill.run.inputs.column_checks import column_warnings
from tidemill.run.inputs.prompt_lengths import Chat, Measure, Size, length_warnings
from tidemill.run.inputs.sources import Source, to_train_on
from tidemill.run.inputs.teacher_context import check_teacher_context
from tidemill.run.monitor.advice import leak_warning
from tidemill.run.monitor.trackers import check_trackers
from tidemill.serving.config import TeacherConfig
from tidemill.trainer.choice import choose_algorithm
from tidemill.workflows.workflow import WORKFLOWS

if TYPE_CHECKING:
    from tidemill.model.text import Tokenizer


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
    method = {"is_supervised": config.train.algorithm == "sft", "needs_reward": learns_from_rewards(config)}
    sources = [to_train_on(name, each, **method) for name, each in config.sources.items()]
    check_teacher_context(config.teacher.context, sources)
    choose_algorithm(config.train)
    return Inputs(config, sources, code_of(config))


def only_sampling(config: RunConfig) -> RunConfig:
    """For one embedded engine, and no training. The advantage, the loss and the teacher needn't be at hand."""
    train = replace(config.train, ranks=1, advantage=None, loss=None)
    engine = replace(config.engine, replicas=0, kind="embedded", urls=[], command=[], gpus=1, colocate=False)
    return replace(config, fleet=FleetConfig(), engine=engine, train=train, teacher=TeacherConfig())


def code_of(config: RunConfig) -> list[UserFolder]:
    if not (config.cluster.address or config.fleet.provider or is_connected()):
        return []
    named: list[object] = []
    for source in config.sources.values():
        workflow, own = source.workflow, source.workflow.name
        named += [part.name for part in source.reward.by_key().values()]
        named += [WORKFLOWS.get(own) if isinstance(own, str) and ":" not in own else own]
        named += [workflow.environment, workflow.agent, *workflow.tools]
        named += [file for words in commands_of(workflow).values() for file in named_files(words)]
    return collect(named, config.cluster.files)


async def data_warnings(
    inputs: Inputs,
    measure: Measure,
    context_length: int,
    check_chat: Callable[[ChatUse], Awaitable[list[str]]],
) -> list[str]:
    """`measure` and `check_chat` ask the model's tokenizer."""
    warnings = provider_warnings(inputs.config.fleet)
    for source in inputs.sources:
        warnings += await check_chat(chat_use(source))
        for file in source.files:
            options, longest = partial(source.chat_options, file), inputs.config.rollout.max_new_tokens
            warnings += await length_warnings(file, options, measure, context_length, longest)
    return [*dict.fromkeys([*file_warnings(inputs), *warnings])]


async def warnings_by(tokenizer: "Tokenizer", inputs: Inputs) -> list[str]:
    """`data_warnings`, where the tokenizer is in this process."""

    async def measure_here(chats: Sequence[Chat], limit: int) -> list[Size | InputError]:
        return prompt_lengths.measure(tokenizer, chats, limit)

    async def check_here(use: ChatUse) -> list[str]:
        return chat_checks.check_chat(tokenizer, use)

    return await data_warnings(inputs, measure_here, tokenizer.context_length, check_here)


def file_warnings(inputs: Inputs) -> list[str]:
    """Those that need no tokenizer."""
    warnings = [warning for file in inputs.files for warning in file.warnings]
    warnings += [each for source in inputs.sources for file in source.files for each in column_warnings(source, file)]
    return [*dict.fromkeys(warnings), *(leak_warning(**each) for each in inputs.leaks)]
