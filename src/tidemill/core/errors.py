"""Errors whose message is all that a user needs: the place, the cause and the fix."""

import difflib
import json
from collections.abc import Iterable, Sequence


class TidemillError(Exception):
    """The base of every error that Tidemill explains. The command prints these without a traceback."""


class InputError(TidemillError):
    """A config, file, folder or function from the user can't be used."""


class DeviceError(InputError):
    """The model can't have the device that it was to be on."""


class UnknownFormat(InputError):
    """Tools were offered to a model whose calls can't be read."""


class RunError(TidemillError):
    """A run that had started can't go on."""


class FleetError(RunError):
    """No blocks or engines can be had."""


class ServerFailed(RunError):
    """A vLLM or SGLang server has exited before it was ready."""


class TrainerLost(RunError):
    """A rank of the trainer has died, and with it the weights since the last checkpoint."""


class StepInterrupted(RunError):
    """A step has been given up on request, before it had changed the weights or the optimiser's state."""


class OutOfMemory(RunError):
    """A model's process has been refused memory. `tokens` are those of its longest sequence, if that is known."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens


class UserCodeError(TidemillError):
    """The user's own code failed. The message holds that code's traceback."""

    responses: Sequence[str] = ()
    """If a reward function has failed, the responses that it was scoring."""


class TaskDropped(TidemillError):
    """A task can never be run, so it is left out with this reason and not tried again."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch, which is not imported here, has a class for it only on GPUs."""
    if isinstance(error, TidemillError):  # which may quote one, as from a user's code
        return False
    return type(error).__name__ in ("OutOfMemoryError", "MemoryError") or "DefaultCPUAllocator" in str(error)


def quote(value: object, limit: int = 80) -> str:
    """A value as it would be typed in a config or task file, shortened to fit in a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def shown(value: object, limit: int = 80) -> str:
    """What a user's code has returned, shortened to fit in a message."""
    try:
        return repr(value)[:limit]
    except ValueError:  # Python won't write out an integer of thousands of digits
        return "a number of thousands of digits"


def listing(names: Iterable[str], limit: int = 20) -> str:
    """`"a", "b" and "c"`."""
    quoted = [quote(name) for name in names]
    if len(quoted) > limit:
        quoted[limit:] = [f"{len(quoted) - limit} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]])) or "none"


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` is most likely a misspelling of."""
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold()[:200], by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
