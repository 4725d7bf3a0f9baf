"""A task, the workflow that carries it out, and the registry of workflows by name."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from tidemill.core.errors import InputError, listing, quote
from tidemill.core.experience import Experience, Message
from tidemill.core.user_code import load_object

if TYPE_CHECKING:
    from tidemill.serving.wrapper import ModelWrapper
    from tidemill.workflows.finished import FinishedEpisodes

RewardFn = Callable[[str, Mapping[str, Any]], Awaitable[tuple[float | None, dict[str, float]]]]
"""Takes a response and its row, and returns the reward and its named parts."""


@dataclass
class Task:
    """One row's work, done `repeat_times` times. The scheduler never changes it."""

    workflow: type[Workflow] | str | None = None
    raw_task: dict[str, Any] = field(default_factory=dict)
    workflow_args: dict[str, Any] = field(default_factory=dict)
    repeat_times: int = 1
    is_eval: bool = False
    messages: list[Message] = field(default_factory=list, kw_only=True)
    """The row's prompt as a chat, after those of `data.messages`."""
    reward_fn: RewardFn | None = field(default=None, kw_only=True)
    rollout_args: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The sampling options of every request, unless the request gives its own."""
    seed: int | None = field(default=None, kw_only=True)
    """Each request's seed comes from this, its rollout and its turn."""
    _finished: dict[int, bytes] | None = field(default=None, init=False, repr=False, compare=False)
    """By rollout, the episodes that the run's journal has. None if there is no journal."""


class Workflow:
    """Define `run`, or set `is_async` and define `run_async`. Either returns a rollout's experiences, at least one."""

    is_async = False
    can_repeat = False
    """One call makes `repeat_times` rollouts, and numbers them in `eid.run` from `run_id_base`."""
    can_reset = False
    """A runner keeps the instance, and calls `reset` before each later use."""
    _finished: FinishedEpisodes | None = None

    def __init__(
        self, *, task: Task, model: ModelWrapper, auxiliary_models: Sequence[ModelWrapper] | None = None
    ) -> None:
        self.task = task
        self.model = model
        self.auxiliary_models = auxiliary_models
        self.logger = logging.getLogger(f"tidemill.workflow.{type(self).__name__}")
        self.repeat_times = 1
        self.run_id_base = 0

    def set_repeat_times(self, repeat_times: int, run_id_base: int) -> None:
        self.repeat_times, self.run_id_base = repeat_times, run_id_base

    def reset(self, task: Task) -> None:
        self.task = task

    def run(self) -> list[Experience]:
        raise NotImplementedError(f"{type(self).__name__} needs run(), or is_async = True and run_async()")

    async def run_async(self) -> list[Experience]:
        raise NotImplementedError(f"{type(self).__name__} has is_async = True, and so needs run_async()")


Registered = TypeVar("Registered", bound=type[Workflow])


class Registry:
    def __init__(self) -> None:
        self._classes: dict[str, type[Workflow]] = {}

    def register_module(self, name: str) -> Callable[[Registered], Registered]:
        """A class decorator. Registering a name again replaces it, as running a notebook's cell again should."""

        def register(workflow: Registered) -> Registered:
            self._classes[name] = workflow
            return workflow

        return register

    def get(self, workflow: object) -> type[Workflow]:
        """The class for a registered name, for `file.py:Class` or `module:Class`, or for the class itself."""
        found = workflow
        if isinstance(workflow, str):
            if workflow not in self._classes and ":" not in workflow:
                raise InputError(
                    f"No workflow {quote(workflow)}. Registered: {listing(self._classes)}. "
                    'Name yours as "file.py:Class".'
                )
            found = self._classes.get(workflow) or load_object(workflow)
        if not (isinstance(found, type) and issubclass(found, Workflow)):
            raise InputError(f"The workflow {workflow!r} is not a class derived from tidemill.Workflow.")
        return found


WORKFLOWS = Registry()
