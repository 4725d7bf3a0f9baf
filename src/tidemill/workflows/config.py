"""The options of `[rollout]` and `[workflow]`."""

from dataclasses import dataclass
from typing import Any

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(Options):
    """How answers are sampled in training. Evaluation takes one greedy answer to each task."""

    group_size: int = option(8, "Answers to each task. The model learns from how their rewards differ.", ge=2)
    max_new_tokens: int = option(256, "The most tokens in an answer.", ge=1)
    temperature: float = option(1.0, "Divides the logits, in sampling and in training alike.", gt=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that together have this probability.", gt=0, le=1)
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0 is all of them.", ge=0)
    stop: list[str] = option([], "Strings that end an answer. Their tokens are trained, but left out of its text.")


@dataclass(frozen=True, kw_only=True)
class WorkflowConfig(Options):
    """What a task does. By default, it asks the prompt once and scores the answers."""

    name: str | type | None = option(
        None,
        "Your `Workflow`, as `file.py:Class` or `module:Class`. From Python, also the class or its registered name.",
    )
    args: dict[str, Any] = option({}, "What the workflow gets as `task.workflow_args`.")
