"""A class for the `environment_factory` of TRL's `GRPOTrainer`: `reset(**row)`, methods as tools, and `get_reward()`.

As in TRL, an instance serves one episode after another, and is not reset until its last has been scored. Such classes
open a connection or seed a generator when they are made, and have no way to be closed.
"""

import asyncio
import copy
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cloudpickle

from tidemill.chat.messages import normalized
from tidemill.core.errors import InputError, UserCodeError, shown
from tidemill.core.experience import Message
from tidemill.core.scores import Score, finite_number
from tidemill.core.text_files import encodable
from tidemill.core.user_code import describe
from tidemill.workflows.calling import OwnThread, accepted_by, call
from tidemill.workflows.config import WorkflowConfig
from tidemill.workflows.environments.base import Environment, opening
from tidemill.workflows.environments.trl_copy import EnvironmentCopy
from tidemill.workflows.environments.trl_schema import method_schemas
from tidemill.workflows.tools.toolbox import Tool, Toolbox

_NO_STEP_RESULT = re.compile(r"(str|int|float|bool|dict|None)\b|list\[str\]")


class _Instance(NamedTuple):
    object: Any
    thread: OwnThread


# By event loop, to which an instance's async client is tied, and then by class and arguments.
_IDLE = WeakKeyDictionary[asyncio.AbstractEventLoop, dict[tuple[type, bytes], list[_Instance]]]()


def is_trl(kind: Any) -> bool:
    """Only a class that can't work as `reset(row)` and `step(action)` is TRL's, where `step` may be a tool."""
    if not inspect.isfunction(kind.reset):
        return False
    parameters = reset_parameters(kind)
    if parameters and parameters[0].name == "row" and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL:
        return False
    if not hasattr(kind, "step"):
        return True
    if not any(each.kind <= each.VAR_POSITIONAL for each in parameters):
        return True
    returned = getattr(kind.step, "__annotations__", {}).get("return", "")
    is_tool = _NO_STEP_RESULT.match(returned if isinstance(returned, str) else inspect.formatannotation(returned))
    return bool(is_tool) and (parameters[-1].kind is inspect.Parameter.VAR_KEYWORD or hasattr(kind, "get_reward"))


def reset_parameters(kind: Any) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(kind.reset).parameters.values())
    is_static = isinstance(inspect.getattr_static(kind, "reset"), staticmethod)
    takes_self = not is_static and bool(parameters) and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL
    return parameters[takes_self:]


class TrlEnvironment(Environment):
    def __init__(self, kind: type, config: WorkflowConfig, models: Mapping[str, Any]) -> None:
        self._kind, self._config, self._models, self._name = kind, config, models, kind.__name__

    async def prepare(self) -> None:
        key = self._kind, cloudpickle.dumps(self._config.args)
        # The models that an instance is made with are those of one task.
        self._idle = [] if self._models else _IDLE.setdefault(asyncio.get_running_loop(), {}).setdefault(key, [])
        if self._idle:
            self._instance = self._idle.pop()
        else:
            with (thread := OwnThread()).in_use():
                made = await call(self._kind, **copy.deepcopy(self._config.args), **self._models)
            self._instance = _Instance(made, thread)

    async def reset(self, before: list[Message], row: Mapping[str, Any], seed: int | None) -> list[Message]:
        reset = self._instance.object.reset
        observation = await self._call(reset, **copy.deepcopy(accepted_by(reset, row, or_kwargs=True)))
        if not isinstance(observation, str | list | None):
            raise InputError(f"{self._name}.reset returned {observation!r:.80}. It must return text, or None.")
        text = encodable(self._text(observation or "", "reset"))
        if (prompt := row.get("prompt")) is None:
            self._prompt = [{"role": "user", "content": text}]
            return opening(before, self._prompt if text else [])
        last = normalized(before[-1])
        chat = [*before[:-1], last | {"content": last["content"] + text}]
        self._prompt = chat[-(1 if isinstance(prompt, str) else len(prompt)) :]
        return chat

    async def toolbox(self, others: list[Tool]) -> Toolbox:
        own = [Tool(schema, partial(self._use, name)) for name, schema in method_schemas(self._kind).items()]
        return Toolbox([*others, *own], on_unknown=lambda name: str({"error": f"Tool {name} not found."}))

    async def copy(self) -> EnvironmentCopy:
        return await self._call(EnvironmentCopy.of, self._instance.object, self._config.environment, self._prompt)

    async def score(self) -> Score:
        """It fails as a reward function does, and is logged under the class's name."""
        if not hasattr(self._kind, "get_reward"):
            return Score(None, {})
        try:
            result = await self._call(self._instance.object.get_reward)
        except Exception as error:
            raise UserCodeError(f"{self._name}.get_reward failed:\n{describe(error)}") from None
        if (reward := finite_number(result)) is not None:
            return Score(reward, {self._name: reward})
        if result is not None and not (isinstance(result, float) and result != result):
            raise InputError(f"{self._name}.get_reward returned {shown(result)}. It must return a number, or None.")
        return Score(None, {})

    def release(self) -> None:
        """Let another episode have the instance."""
        self._idle.append(self._instance)

    async def _use(self, method: str, arguments: dict[str, Any]) -> str:
        try:
            result = await self._call(getattr(self._instance.object, method), **arguments)
            if not isinstance(result, list):
                return str(result)
        except Exception as error:
            return str({"error": str(error)})
        return self._text(result, method)

    async def _call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with self._instance.thread.in_use():
            return await call(function, *arguments, **options)

    def _text(self, content: str | list[Any], method: str) -> str:
        """A list is a message's parts if it looks so."""
        try:
            text = normalized({"role": "tool", "content": content})["content"]
        except ValueError as error:
            raise InputError(f"{self._name}.{method} returned parts of a message. {error}.") from None
        return text if type(text) is str else str(content)
