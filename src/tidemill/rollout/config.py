"""The options of `[scheduler]`."""

from dataclasses import dataclass

from tidemill.core.options import Options, option


@dataclass(kw_only=True)
class SchedulerConfig(Options):
    """The processes that run workflows, and what happens when a task fails."""

    runner_per_model: int = option(1, "Runner processes for each model.", resumable=True, ge=1)
    max_concurrent_tasks: int = option(
        256,
        "Pieces of async work that one runner overlaps. A plain `run` has its runner to itself.",
        resumable=True,
        ge=1,
    )
    max_repeat_times_per_runner: int | None = option(
        None, "Split a task's runs into pieces of at most this many. By default, no split.", resumable=True, ge=1
    )
    max_timeout: float = option(3600.0, "Seconds for one attempt, from when it starts.", resumable=True, gt=0)
    max_retry_times: int = option(2, "Further attempts after a failure.", resumable=True, ge=0)
    runner_resources: dict[str, float] = option(
        {}, "Ray resources that each runner holds, such as `{ CPU = 0.25 }`. By default, none.", resumable=True
    )
