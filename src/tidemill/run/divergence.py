"""When skipped updates are more than bad luck, and what a user is told of a run that has diverged. No I/O."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Line = Mapping[str, Any]
"""A step's metrics."""

_SKIPPED_STEPS = 3
_SKIPPED_LAST_STEPS = 2


def skipped_steps(history: Sequence[Line]) -> list[int]:
    """The steps since the last update that was applied, without those that had no update to make."""
    steps: list[int] = []
    for line in reversed(history):
        if (updates := line.get("train/updates")) and line.get("train/nonfinite_gradient") != updates:
            break
        steps += [line["step"]] if updates else []
    return steps[::-1]


def still_relevant(history: Sequence[Line]) -> list[Line]:
    """The last step that applied an update, and the skipped ones since: all that these functions need."""
    return [line for line in history if line.get("train/updates")][-len(skipped_steps(history)) - 1 :]


def too_many_skipped(history: Sequence[Line], *, is_over: bool) -> str | None:
    """The cause and its mend, if the run is to stop. One that `is_over` has no further steps to recover in."""
    steps = skipped_steps(history)
    has_learnt = sum(bool(line.get("train/updates")) for line in history) > len(steps)
    if len(steps) < (_SKIPPED_STEPS if not is_over else _SKIPPED_LAST_STEPS if has_learnt else 1):
        return None
    when = f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"
    return (
        f"Every update of {when} was skipped, since its gradient was not finite. Look for huge rewards or advantages "
        "in rollouts/, or for a train.loss that gives NaN or infinity. Otherwise lower train.learning_rate."
    )


def blown_up(step: int, size: float) -> str:
    """`size` is the root mean square of the weights."""
    how = f"too large to train, at {size:.2g} on average" if math.isfinite(size) else "not finite, or far too large"
    return f"Training has diverged: after step {step}, the weights are {how}. Lower train.learning_rate."


def way_on(checkpoint: Path | None) -> str:
    saved = f"goes on from {checkpoint}" if checkpoint else "starts again, since the run has no checkpoint yet"
    return f"Nothing of this has been saved. With the mend, the same command {saved}."
