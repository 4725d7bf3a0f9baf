"""Calling a user's function from a runner's event loop, with just the arguments that it takes."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any


async def call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """A sync function gets a thread, so that it may block."""

    def in_thread() -> Any:
        try:
            return function(*arguments, **options)
        except (StopIteration, SystemExit) as error:  # a future can't hold the first, and the second would end the loop
            raise RuntimeError(f"it raised {error!r}") from error

    result = (
        function(*arguments, **options) if inspect.iscoroutinefunction(function) else await asyncio.to_thread(in_thread)
    )
    return await result if inspect.isawaitable(result) else result


def accepted_by(function: Callable[..., Any], values: Mapping[str, Any], *, or_kwargs: bool = False) -> dict[str, Any]:
    """The values that the function has a parameter for. With `or_kwargs`, all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = or_kwargs and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in values.items() if takes_all or name in parameters}
