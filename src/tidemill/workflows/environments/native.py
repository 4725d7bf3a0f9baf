"""A class with `reset(row)` and `step(action)`, with what it returns checked and put into one form."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from tidemill.chat.messages import normalized
from tidemill.core.errors import InputError, shown
from tidemill.core.experience import Message
from tidemill.core.scores import finite_number
from tidemill.data.task_file import prompt_error
from tidemill.workflows.calling import accepted_by, call
from tidemill.workflows.environments.base import Environment, StepResult, opening
from tidemill.workflows.tools.toolbox import Tool, Toolbox


class NativeEnvironment(Environment):
    def __init__(self, kind: type, arguments: Mapping[str, Any]) -> None:
        self._kind, self._arguments, self._name = kind, arguments, kind.__name__
        self._instance: Any = None

    async def reset(self, before: list[Message], row: Mapping[str, Any], seed: int | None) -> list[Message]:
        self._instance = await call(self._kind, **self._arguments)
        seeding = accepted_by(self._instance.reset, {"seed": None if seed is None else seed % 2**32})
        result = await call(self._instance.reset, copy.deepcopy(row), **seeding)
        return opening(before, self._messages(result[0] if isinstance(result, tuple) and result else result, "reset"))

    async def toolbox(self, others: list[Tool]) -> Toolbox:
        return Toolbox([*others, *await call(lambda: list(getattr(self._instance, "tools", [])))])  # maybe a property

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
                raise InputError(
                    f"{self._name}.step returned {result!r:.80}. It must return (observation, reward, done), or "
                    "Gymnasium's five values. If it is a tool of a TRL environment, declare that it returns str, and "
                    "give reset a **kwargs."
                )
        if not hasattr(reward, "__float__") or finite_number(reward) is None:
            raise InputError(f"{self._name}.step gave the reward {shown(reward)}. It must be a number.")
        if not (done or truncated):
            messages = self._messages(observation, "step") or [{"role": "user", "content": ""}]
        else:  # no prompt has it, so it may be anything
            is_chat = observation is None or not prompt_error(observation)
            messages = self._messages(observation if is_chat else str(observation), "step")
        return StepResult(messages, float(reward), bool(done), bool(truncated), info)

    async def close(self) -> None:
        if hasattr(self._instance, "close"):
            await call(self._instance.close)

    def _messages(self, observation: Any, method: str) -> list[Message]:
        if observation is None or isinstance(observation, str):
            return [{"role": "user", "content": observation}] if observation else []
        if fault := prompt_error(observation):
            raise InputError(f"The observation of {self._name}.{method} {fault}")
        return [each if len(each) == 2 else copy.deepcopy(each) for each in map(normalized, observation)]
