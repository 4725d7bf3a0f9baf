"""Calling a reward function: which signature it has, what it gets, and what its result means."""

import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tidemill.chat.messages import assistant_message, split_thinking
from tidemill.core.errors import InputError, listing, quote, shown
from tidemill.core.scores import Completion, Score, read_score
from tidemill.data.columns import normalized
from tidemill.rewards import trl_signature, verl_signature
from tidemill.rewards.builtin import OF_THE_ANSWER
from tidemill.rewards.builtin.judge import Judge
from tidemill.rewards.loading import Reference, load_reward
from tidemill.rewards.trl_signature import Logs, TrainerState


class Context(NamedTuple):
    """What a reward knows of its run. A function with TRL's signature gets the first two beside the row."""

    trainer_state: TrainerState = TrainerState()
    file_columns: Sequence[str] = ()
    """The columns' names as the task file spells them."""
    auxiliary: Sequence[str] = ()
    """The labels of the auxiliary models, in their order."""


NO_RUN = Context()

Call = tuple[list[Completion], dict[str, Any], Context]
"""The arguments of `RewardFunction.call`."""


class RewardFunction:
    """`score(response, **row)`, or a function with TRL's signature, verl's, or verl's for a batch.

    It gets `args`, and the columns that it names. `**row` gets all the others, except in verl's signatures.
    """

    def __init__(self, reference: Reference, args: Mapping[str, Any] | None = None, key: str = "reward") -> None:
        self._function, self._args = load_reward(reference, dict(args or {}), key)
        self._reads_answer = reference in OF_THE_ANSWER
        self.is_async = _is_async(self._function)
        parameters = list(inspect.signature(self._function).parameters.values())
        names = [each.name for each in parameters]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.is_trl = trl_signature.matches(names) or (self._takes_all and len(names) == 1)
        is_batch = verl_signature.matches(names, verl_signature.BATCH_NAMES, takes_all=self._takes_all)
        self.is_verl = is_batch or verl_signature.matches(names, verl_signature.NAMES, takes_all=self._takes_all)
        self.takes_lists = self.is_trl or is_batch

        is_positional = bool(parameters) and parameters[0].kind < inspect.Parameter.KEYWORD_ONLY
        if not (is_positional or self.is_trl or self.is_verl):
            raise InputError(f"{key}.name: the function must take the response first, as in score(response, **row).")
        # verl's graders for one data set, as in `compute_score(solution_str, ground_truth)`, have our signature too.
        self._response_is_first = (
            is_positional and not self.takes_lists and (not self.is_verl or names[0] == "solution_str")
        )
        self._given = {*trl_signature.LISTS} if self.is_trl else {"solution_str", "solution_strs"}
        if self._response_is_first:
            first = parameters.pop(0)
            self._given = set() if first.kind is first.POSITIONAL_ONLY else {first.name}

        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._named = {each.name for each in named}
        for name in self._args:
            if name in self._given or not (self._takes_all or name in self._named):
                others = listing(each.name for each in named if each.name not in self._given)
                raise InputError(f"{key}.args: the function takes no {quote(name)}. It takes {others}.")
        left = [each for each in named if each.name not in self._given and each.name not in self._args]
        singular = dict(zip(verl_signature.BATCH_NAMES, verl_signature.NAMES, strict=True)) if is_batch else {}
        supplied = {"message", *(trl_signature.FROM_TRAINER if self.is_trl else ["extra_info"] if self.is_verl else [])}
        self.named_columns = [singular.get(each.name, each.name) for each in left]
        required = [singular.get(each.name, each.name) for each in left if each.default is each.empty]
        self.required_columns = [name for name in required if name not in supplied]
        if isinstance(self._function, Judge):
            self.named_columns = self.required_columns = self._function.columns

    async def __call__(
        self, completions: Sequence[Completion], row: Mapping[str, Any], context: Context = NO_RUN
    ) -> list[Score]:
        scores = []
        for group in [completions] if self.takes_lists else [[each] for each in completions]:
            result = self.call(group, row, context)
            scores += result if isinstance(result, list) else await result
        return scores

    def call(
        self, completions: Sequence[Completion], row: Mapping[str, Any], context: Context
    ) -> list[Score] | Awaitable[list[Score]]:
        """Calls the function once, so with one completion unless it takes lists. It needs no event loop."""
        logs = Logs()
        if self.takes_lists:
            result = self._function(**self._for_group(completions, row, context, logs), **self._args)
        else:
            (completion,) = completions
            response = message_of(completion)["content"] if self._reads_answer else completion.text
            first = [response] if self._response_is_first else []
            result = self._function(*first, **self._for_one(completion, row), **self._args)

        def read(result: Any) -> list[Score]:
            scores = [*map(self._read, _listed(result, len(completions)) if self.takes_lists else [result])]
            return [Score(*logged, each.feedback) for logged, each in zip(logs.added_to(scores), scores, strict=True)]

        async def read_later() -> list[Score]:
            return read(await result)

        return read_later() if inspect.isawaitable(result) else read(result)

    def _for_one(self, completion: Completion, row: Mapping[str, Any]) -> dict[str, Any]:
        values = ({"message": message_of(completion)} if "message" in self._named else {}) | self._columns(row)
        if completion.folder and "folder" in self._named:
            values["folder"] = Path(completion.folder)
        if self._reads_answer and isinstance(answer := values.get("answer"), str) and "</think>" in answer:
            values["answer"] = split_thinking(answer)[1]  # as in a logged reply
        if self.is_verl:
            verls = verl_signature.arguments(completion, row)
            values |= {name: verls[name] for name in verls if name != "solution_str" or not self._response_is_first}
        return self._taken(values)

    def _for_group(
        self, completions: Sequence[Completion], row: Mapping[str, Any], context: Context, logs: Logs
    ) -> dict[str, Any]:
        columns = self._columns(row)
        if self.is_trl:
            by_normalized = {normalized(name): value for name, value in columns.items()}
            spelt = [name for name in context.file_columns if name not in row and normalized(name) in by_normalized]
            columns |= {name: by_normalized[normalized(name)] for name in spelt}
            columns = {name: value for name, value in columns.items() if name != "prompt" or name in self._named}
        lists: dict[str, list[Any]] = {"message": [*map(message_of, completions)]} if "message" in self._named else {}
        lists |= {name: [value] * len(completions) for name, value in columns.items()}
        if completions[0].folder and "folder" in self._named:
            lists["folder"] = [Path(str(each.folder)) for each in completions]
        lists |= (trl_signature if self.is_trl else verl_signature).lists(completions, row)
        # A function may change what it gets for one completion, as by `tests.pop()`.
        values: dict[str, Any] = {
            name: each if name == "completion_ids" else list(map(copy.deepcopy, each))
            for name, each in self._taken(lists).items()
        }
        trainers = {"trainer_state": context.trainer_state, "log_metric": logs.log_metric, "log_extra": logs.log_extra}
        return (self._taken(trainers) if self.is_trl else {}) | values

    def _columns(self, row: Mapping[str, Any]) -> dict[str, Any]:
        gets_all = self.is_trl or self._response_is_first
        return {name: row[name] for name in row if name not in self._given and (gets_all or name in self._named)}

    def _taken(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = (name for name in values if (self._takes_all or name in self._named) and name not in self._args)
        return {name: values[name] for name in names}

    def _read(self, result: Any) -> Score:
        if self.is_trl and isinstance(result, float) and math.isnan(result):
            return Score(None, {})
        is_ours = self._response_is_first and not (isinstance(result, Mapping) and "score" in result)
        return verl_signature.read_result(result) if self.is_verl and not is_ours else read_score(result)


def _is_async(function: Callable[..., Any]) -> bool:
    if isinstance(function, partial):
        return _is_async(function.func)
    return any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))


def _listed(results: Any, count: int) -> Sequence[Any]:
    results = results.tolist() if hasattr(results, "tolist") else results
    results = list(results) if isinstance(results, Iterator) else results
    if not isinstance(results, list | tuple) or len(results) != count:
        raise InputError(
            f"The reward function returned {shown(results)}. Since it takes a list of completions, it must return a "
            f"list with a reward for each of the {count}."
        )
    return results


def message_of(completion: Completion) -> dict[str, Any]:
    """Text that an agent or a workflow has put together comes without one."""
    if completion.message:
        return completion.message
    reasoning, content = split_thinking(completion.text)
    return assistant_message(content, reasoning)
