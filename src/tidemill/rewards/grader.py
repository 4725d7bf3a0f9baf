"""A process that runs a user's reward function: `python -m tidemill.rewards.grader FD`.

The function runs on the main thread here, which it can't in a Ray actor. Graders that time themselves out by
signals need that, and some of them, without it, silently score every completion 0.

The descriptor is a socket pair shared with the runner alone. The process ends, with any that the function has
started, as soon as the runner's end closes.

Beside results, it sends None, to say that the time until then was spent on starting or importing, and not on an answer.
"""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable
from multiprocessing.connection import Connection

import cloudpickle

from tidemill.core.process import clock
from tidemill.core.scores import Score
from tidemill.core.user_code import describe
from tidemill.rewards.function import Call, RewardFunction


class _ImportNotices:
    """A finder that finds nothing. It tells the runner of each module that the function imports as it runs."""

    def __init__(self, runner: Connection) -> None:
        self._runner, self._owner, self._seen = runner, (os.getpid(), threading.get_ident()), set[str]()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name not in self._seen and (os.getpid(), threading.get_ident()) == self._owner:
            self._seen.add(name)
            self._runner.send(None)


def serve(runner: Connection) -> None:
    loop = clock.EventLoop()
    sys.path[:], pickled, is_timed = runner.recv()
    calls: asyncio.Queue[tuple[int, Call]] = asyncio.Queue()
    tasks: set[asyncio.Task[None]] = set()
    function: RewardFunction | None = None

    def listen() -> None:
        # On its own thread, so that it notices the runner's end while the function hangs.
        try:
            while True:
                loop.call_soon_threadsafe(calls.put_nowait, runner.recv())
        finally:
            os.killpg(0, signal.SIGKILL)

    def load() -> RewardFunction:
        loaded = RewardFunction(*cloudpickle.loads(pickled))
        if is_timed:
            sys.meta_path.insert(0, _ImportNotices(runner))
            runner.send(None)
        return loaded

    async def finish(number: int, scores: Awaitable[list[Score]]) -> None:
        try:
            runner.send((number, await scores, None))
        except BaseException as error:
            runner.send((number, None, describe(error)))

    threading.Thread(target=listen, daemon=True).start()
    while True:
        number, call = loop.run_until_complete(calls.get())
        # The loop stands still here, so that a plain function may run one of its own, as by `asyncio.run`.
        try:
            function = function or load()
            scores = function.call(*call)
        except BaseException as error:  # exit() too is the function's failure, and not ours
            runner.send((number, None, describe(error)))
            continue
        if isinstance(scores, list):
            runner.send((number, scores, None))
        else:
            tasks.add(task := loop.create_task(finish(number, scores)))
            task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
