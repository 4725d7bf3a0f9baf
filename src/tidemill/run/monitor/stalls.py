"""Saying what a run waits for, when nothing has moved for unusually long."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tidemill.core.process import clock
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.monitor.terminal import one_line

PATIENCE_S = 60.0
_MOST_PATIENCE_S = 3600.0
_SHOWN = 5


async def report_stalls(
    marker: Callable[[], object], waiting_for: Callable[[], list[str]], warn: Callable[[str], None]
) -> None:
    """`marker()` changes whenever the run moves. A wait that is usual for this run is reported only once."""
    patience, last, since = PATIENCE_S, marker(), clock.now()
    while True:
        await asyncio.sleep(PATIENCE_S / 10)
        still_s = clock.now() - since
        if marker() != last:
            last, since, patience = marker(), clock.now(), min(max(patience, 2 * still_s), _MOST_PATIENCE_S)
        elif still_s >= patience:
            warn("\n  ".join([f"Nothing has moved for {still_s:.0f} s. The run waits for:", *waiting_for()]))
            patience = 2 * still_s


def waits(
    scheduler: ElasticScheduler, models: Sequence[Mapping[str, str]], blocks: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """A line for each thing that is awaited. `models` are the ranks and the engines."""
    for model in [each for each in models if each["state"] not in ("idle", "serving")][:_SHOWN]:
        yield "{name} ({place}): {state}".format(**model)
    for each in scheduler.waiting_for(_SHOWN):
        said = scheduler.workflow_state(each["runner"])
        state = f", whose workflows last said {one_line(str(said), 200)}" if said else ""
        attempt = "a task of {batch}, {seconds:.0f} s into its {limit:.0f}, on runner {runner} (pid {pid})"
        yield attempt.format(**each) + state
    if pending := len(scheduler.pending_tasks):
        yield f"a runner for {pending} more, with {len(scheduler.runners())} ready"
        for block in [each for each in blocks if each["reason"]][:_SHOWN]:
            yield "{name}, which is {state}: {reason}".format(**block)
