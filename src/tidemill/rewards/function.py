"""Calling a reward function: which columns it gets, and what its result means."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tidemill.core.errors import InputError, listing, quote
from tidemill.core.scores import Completion, Score, read_score
from tidemill.core.user_code import load_object
from tidemill.rewards.builtin import BUILT_IN, OF_THE_ANSWER

Reference = str | Callable[..., Any]


class RewardFunction:
    """`score(response, **row)`, or TRL's `score(prompts, completions, **columns)`, which takes and gives lists.

    It gets `args`, and the columns that it names, or all of them if it takes `**row`.
    """

    def __init__(self, reference: Reference, args: Mapping[str, Any] | None = None, key: str = "reward") -> None:
        self._function, self._args = _resolve(reference, key), dict(args or {})
        self._reads_answer = reference in OF_THE_ANSWER
        self.is_async = any(map(inspect.iscoroutinefunction, [self._function, type(self._function).__call__]))
        parameters = list(inspect.signature(self._function).parameters.values())
        self.takes_lists = bool({each.name for each in parameters} & {"completions", "completion_ids"})
        self._given = {"prompts", "completions", "completion_ids"}
        if not self.takes_lists:
            if not parameters or parameters[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
                raise InputError(
                    f"{key}.name: the function must take the response first, as in score(response, **row)."
                )
            self._given = {parameters.pop(0).name}
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._accepted = None if takes_all else {each.name for each in named}
        for name in self._args:
            if name in self._given or not self._takes(name):
                others = listing(each.name for each in named if each.name not in self._given)
                raise InputError(f"{key}.args: the function takes no {quote(name)}. It takes {others}.")
        columns = [each for each in named if each.name not in self._given and each.name not in self._args]
        self.named_columns = [each.name for each in columns]
        self.required_columns = [each.name for each in columns if each.default is each.empty and each.name != "message"]

    async def __call__(self, completions: Sequence[Completion], row: Mapping[str, Any]) -> list[Score]:
        wants_message = "message" in self.named_columns and "message" not in row
        if not self.takes_lists:
            scores = []
            for each in completions:
                response = each.parsed["content"] if self._reads_answer else each.text
                message = {"message": each.parsed} if wants_message else {}
                scores.append(read_score(await self._call(response, **self.columns(row), **message)))
            return scores
        # As in TRL, completions are chats where the prompt is one.
        is_chat = isinstance(prompt := row.get("prompt"), list)
        lists = {name: [value] * len(completions) for name, value in self.columns(row).items() if name != "prompt"}
        lists |= {
            "prompts": [prompt] * len(completions),
            "completions": [
                (each.transcript or [{"role": "assistant", "content": each.text}]) if is_chat else each.text
                for each in completions
            ],
            "completion_ids": [completion.tokens for completion in completions],
        }
        if wants_message:
            lists["message"] = [each.parsed for each in completions]
        results = await self._call(**{name: value for name, value in lists.items() if self._takes(name)})
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(completions):
            raise InputError(
                f"The reward function returned {results!r:.80}. Since it takes completions, it must return a list "
                f"with a reward for each of the {len(completions)}."
            )
        return list(map(read_score, results))

    def columns(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row's columns that the function gets."""
        taken = (name for name in row if self._takes(name) and name not in self._given and name not in self._args)
        return {name: row[name] for name in taken}

    def _takes(self, name: str) -> bool:
        return self._accepted is None or name in self._accepted

    async def _call(self, /, *response: str, **columns: Any) -> Any:
        result = self._function(*response, **columns, **self._args)
        return await result if inspect.isawaitable(result) else result


def _resolve(reference: Reference, key: str) -> Callable[..., Any]:
    if not isinstance(reference, str):
        return reference
    if reference in BUILT_IN:
        return BUILT_IN[reference]
    if ":" not in reference:
        raise InputError(
            f"{key}.name: no reward {quote(reference)}. Built in: {listing(BUILT_IN)}. "
            'Name your own as "file.py:function".'
        )
    if not callable(function := load_object(reference)):
        raise InputError(f"{key}.name: {reference} is not a function.")
    return function
