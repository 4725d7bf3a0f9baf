"""A user's environment as Tidemill calls it, with what it returns checked and put into one form."""

import contextlib
import copy
import inspect
import json
import math
import reprlib
from collections.abc import AsyncIterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from tidemill.chat.messages import normalized
from tidemill.core.errors import InputError, listing, quote
from tidemill.core.experience import Message
from tidemill.core.user_code import load_object
from tidemill.data.task_file import prompt_error
from tidemill.workflows.calling import accepted_by, call
from tidemill.workflows.config import WorkflowConfig

BUILT_IN = {
    "treasure": "tidemill.workflows.builtin.treasure:Treasure",
    "textarena": "tidemill.workflows.builtin.text_arena:TextArena",
}
_LONGEST_INFO_VALUE = 10_000


class StepResult(NamedTuple):
    messages: list[Message]
    """The observation. If the episode is over, it is only recorded."""
    reward: float
    is_done: bool
    is_truncated: bool
    metrics: dict[str, float]
    info: dict[str, Any]
    """A copy, in JSON's types."""


class Environment:
    def __init__(self, instance: Any) -> None:
        self._instance = instance
        self._name = type(instance).__name__

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: WorkflowConfig, auxiliary_models: Sequence[Any]) -> AsyncIterator["Environment"]:
        kind = load_environment(config)
        models = accepted_by(kind, {"auxiliary_models": auxiliary_models})
        instance = await call(kind, **copy.deepcopy(config.args), **models)
        try:
            yield cls(instance)
        finally:
            if hasattr(instance, "close"):
                await call(instance.close)

    @staticmethod
    def needs_models(config: WorkflowConfig) -> bool:
        return bool(accepted_by(load_environment(config), {"auxiliary_models": []}))

    async def tools(self) -> list[Any]:
        return await call(lambda: list(getattr(self._instance, "tools", [])))  # it may be a property

    async def reset(self, row: Mapping[str, Any], seed: int | None) -> list[Message]:
        seeding = accepted_by(self._instance.reset, {"seed": None if seed is None else seed % 2**32})
        result = await call(self._instance.reset, copy.deepcopy(row), **seeding)
        return self._messages(result[0] if isinstance(result, tuple) and result else result, "reset")

    async def step(self, action: str, message: Message) -> StepResult:
        """The reply's parts go to a parameter named `message`, after the one for its whole text."""
        is_asked = "message" in list(inspect.signature(self._instance.step).parameters)[1:]
        parts = {"message": copy.deepcopy(message)} if is_asked else {}
        match result := await call(self._instance.step, action, **parts):
            case (observation, reward, done, truncated, Mapping() as info):
                pass
            case (observation, reward, done, Mapping() as info):
                truncated = False
            case (observation, reward, done):
                truncated, info = False, {}
            case _:
                form = "(observation, reward, done), or Gymnasium's five values"
                raise InputError(f"{self._name}.step returned {result!r:.80}. It must return {form}.")
        if not (hasattr(reward, "__float__") and math.isfinite(reward)):
            raise InputError(f"{self._name}.step gave the reward {reward!r:.80}. It must be a number.")
        metrics = {str(name): float(value) for name, value in info.items() if isinstance(value, Real)}
        if not (done or truncated):
            messages = self._messages(observation, "step") or [{"role": "user", "content": ""}]
        else:  # no prompt has it, so it may be anything
            is_chat = observation is None or not prompt_error(observation)
            messages = self._messages(observation if is_chat else str(observation), "step")
        recorded = {str(name): _as_recorded(value) for name, value in info.items()}
        return StepResult(messages, float(reward), bool(done), bool(truncated), metrics, recorded)

    def _messages(self, observation: Any, method: str) -> list[Message]:
        if observation is None or isinstance(observation, str):
            return [{"role": "user", "content": observation}] if observation else []
        if fault := prompt_error(observation):
            raise InputError(f"The observation of {self._name}.{method} {fault}")
        return copy.deepcopy([*map(normalized, observation)])


def _as_recorded(value: Any) -> Any:
    """What JSON can't hold becomes text, and so does the start of what is long."""

    def plain(other: Any) -> Any:
        return other.item() if getattr(other, "shape", None) == () else str(other)

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)
    except Exception:  # which a user's `__str__` may raise too
        return reprlib.repr(value)
    if len(text) <= _LONGEST_INFO_VALUE:
        return json.loads(text)
    return f"{value if isinstance(value, str) else text:.{_LONGEST_INFO_VALUE}}..."


def load_environment(config: WorkflowConfig) -> type:
    kind: Any = config.environment
    if isinstance(kind, str):
        if ":" not in (reference := BUILT_IN.get(kind, kind)):
            hint = f'Built in: {listing(BUILT_IN)}. Name yours as "file.py:Class".'
            raise InputError(f"workflow.environment: there is no {quote(kind)}. {hint}")
        kind = load_object(reference)
    if not (isinstance(kind, type) and hasattr(kind, "reset") and hasattr(kind, "step")):
        raise InputError("workflow.environment must be a class with reset(row) and step(action).")
    try:
        inspect.signature(kind).bind(**config.args | accepted_by(kind, {"auxiliary_models": []}))
    except TypeError as error:
        raise InputError(f"workflow.args don't suit {kind.__name__}: {error}.") from None
    return kind
