"""A process that runs a user's reward function: `python -m tidemill.rewards.grader FD`.

The function runs on the main thread here, which it can't in a Ray actor. Graders that time themselves out by
signals need that, and some of them, without it, silently score every completion 0.

The descriptor is a socket pair shared with the runner alone. The process ends, with any that the function has
started, as soon as the runner's end closes.
"""

import asyncio
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from tidemill.core.scores import Completion
from tidemill.core.user_code import describe
from tidemill.rewards.function import RewardFunction


async def serve(runner: Connection) -> None:
    loop = asyncio.get_running_loop()
    sys.path[:], pickled = runner.recv()
    tasks: set[asyncio.Task[None]] = set()
    function: RewardFunction | None = None

    async def score(number: int, completions: list[Completion], row: dict[str, Any]) -> None:
        nonlocal function
        try:
            function = function or RewardFunction(*cloudpickle.loads(pickled))
            runner.send((number, await function(completions, row), None))
        except BaseException as error:  # exit() too is the function's failure, and not ours
            runner.send((number, None, describe(error)))

    def start(call: tuple[int, list[Completion], dict[str, Any]]) -> None:
        tasks.add(task := asyncio.create_task(score(*call)))
        task.add_done_callback(tasks.discard)

    def listen() -> None:
        # On its own thread, so that it notices the runner's end while the function hangs.
        try:
            while True:
                loop.call_soon_threadsafe(start, runner.recv())
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    asyncio.run(serve(Connection(int(sys.argv[1]))))
