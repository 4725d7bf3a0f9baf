"""The options of `[reward]`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class RewardConfig(Options):
    """How an answer is scored. A run needs a reward, or a workflow that sets rewards itself."""

    name: str | Callable[..., Any] | None = option(
        None, "`exact_match`, or your function as `file.py:function` or `module:function`. From Python, the function."
    )
    processes: int = option(
        2, "For your own plain function: how many answers each runner scores at once.", resumable=True, ge=1
    )
