"""The options of `[scheduler]`."""

from dataclasses import dataclass, field, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tidemill.core.errors import InputError, quote
from tidemill.core.options import Options, option


@dataclass(kw_only=True)
class DynamicTimeoutConfig(Options):
    """A limit for each attempt that follows how long tasks have been taking."""

    enable: bool = option(False, "Whether the limit is dynamic. It is never above `max_timeout`.", resumable=True)
    ratio: float = option(3.0, "The limit is this many times the mean time of recent tasks.", resumable=True, ge=1)
    warmup_tasks: int = option(
        16, "Training tasks that must succeed first. Until then the limit is `max_timeout`.", resumable=True, ge=1
    )


@dataclass(kw_only=True)
class OverRolloutConfig(Options):
    """Training on a step's quicker tasks, and leaving the slowest for a later step."""

    ratio: float = option(0.0, "The share of a step's tasks that it may leave behind.", resumable=True, ge=0, lt=1)
    wait_after_min: float = option(0.0, "Seconds of grace for the rest, once enough are done.", resumable=True, ge=0)


@dataclass(kw_only=True)
class SchedulerConfig(Options):
    """The processes that run workflows, and what happens when a task fails."""

    runner_per_model: int = option(1, "Runner processes for each model.", resumable=True, ge=1)
    max_concurrent_tasks: int = option(
        256,
        "Async subtasks that one runner overlaps. A synchronous `run()` has its runner to itself.",
        resumable=True,
        ge=1,
    )
    max_repeat_times_per_runner: int | None = option(
        None, "Split a task into subtasks of at most this many rollouts. By default, no split.", resumable=True, ge=1
    )
    max_timeout: float = option(3600.0, "Seconds for one attempt, from when it starts.", resumable=True, gt=0)
    max_retry_times: int = option(2, "Further attempts after a failure.", resumable=True, ge=0)
    max_tasks_per_runner: int | None = option(
        None,
        "Replace a runner by a fresh process after this many attempts, for workflows that leak. By default, never.",
        resumable=True,
        ge=1,
    )
    runner_resources: dict[str, float] = option(
        {}, "Ray resources that each runner holds, such as `{ CPU = 0.25 }`. By default, none.", resumable=True
    )
    runner_state_report_interval: float = option(
        1.0, "Seconds within which the state that a workflow sets reaches the scheduler.", resumable=True, ge=0
    )
    dynamic_timeout: DynamicTimeoutConfig = field(default_factory=DynamicTimeoutConfig)
    over_rollout: OverRolloutConfig = field(default_factory=OverRolloutConfig)

    def __post_init__(self) -> None:
        for name, kind in (("dynamic_timeout", DynamicTimeoutConfig), ("over_rollout", OverRolloutConfig)):
            if isinstance(getattr(self, name), dict):
                setattr(self, name, _validated(kind, getattr(self, name), f"{name}."))


def checked(config: SchedulerConfig) -> SchedulerConfig:
    """Returns a copy whose values are all within their bounds. A program may have set any of them to anything."""

    def values(options: Any) -> Any:
        if not isinstance(options, Options):
            return options
        return {each.name: values(getattr(options, each.name)) for each in fields(options)}  # type: ignore[arg-type]

    return _validated(SchedulerConfig, values(config))


def _validated(kind: type, values: dict[str, Any], prefix: str = "") -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = prefix + ".".join(map(str, error["loc"]))
        raise InputError(f"scheduler.{key} is {quote(error['input'])}: {error['msg']}.") from None
