"""What TRL's `GRPOTrainer` gives a reward function, beside the columns. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tidemill.core.numbers import mean
from tidemill.core.scores import Completion, Score, finite_number
from tidemill.core.warnings import TEXT_IN_LOG_EXTRA

LISTS = ("prompts", "completions", "completion_ids")
FROM_TRAINER = ("trainer_state", "log_metric", "log_extra")


def matches(parameters: Sequence[str]) -> bool:
    starts_so = bool(parameters) and parameters[0] in ("prompts", "environments", *FROM_TRAINER)
    return starts_so or "completions" in parameters or "completion_ids" in parameters


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that mean the same here."""

    global_step: int = 0
    """The steps that are done."""
    max_steps: int = 1
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


def lists(completions: Sequence[Completion], row: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Completions are chats where the prompt is one, as it always is with an environment of TRL's."""
    copies = [each.environment for each in completions if each.environment]
    prompts = [each.prompt for each in copies] or [row.get("prompt")] * len(completions)
    is_chat = any(isinstance(prompt, list) for prompt in prompts)
    return {
        "prompts": prompts,
        "completions": [_chat(each) if is_chat else each.text for each in completions],
        "completion_ids": [each.tokens for each in completions],
    } | ({"environments": [each.restored() for each in copies]} if copies else {})


def _chat(completion: Completion) -> list[dict[str, Any]]:
    if not completion.transcript:
        return [{"role": "assistant", "content": completion.text}]
    return list(map(_message, completion.transcript))


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's messages have no ids and no empty fields, and its users test for a call by `"tool_calls" in message`."""
    kept = {key: value for key, value in message.items() if key == "content" or (value and key != "tool_call_id")}
    if "tool_calls" in kept:
        kept["tool_calls"] = [{"type": "function", "function": call["function"]} for call in kept["tool_calls"]]
    return kept


class Logs:
    """What a function logs during one call. The numbers become parts of its scores."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if (number := finite_number(value)) is not None:
            self._metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras.setdefault(str(column), []).extend(values)

    def added_to(self, scores: Iterable[Score]) -> list[Score]:
        parts = {name: mean(values) for name, values in self._metrics.items()}
        for name, values in self._extras.items():
            if numbers := [number for number in map(finite_number, values) if number is not None]:
                parts[name] = mean(numbers)
            elif any(value is not None for value in values):
                parts[TEXT_IN_LOG_EXTRA] = 0.0
        return [Score(score.reward, parts | score.parts) for score in scores]
