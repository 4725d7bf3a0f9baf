"""The process that owns a private Ray: `python -m tidemill.cluster.runtime.head SCRATCH_FOLDER ANSWER_FD IP`.

It writes one line of JSON to the descriptor, with Ray's `address` or an `error`, and then waits for a line or EOF on
its standard input. EOF comes however the driver ends, even by `kill -9`. It then kills its descendants and removes the
folder.
"""

import json
import os
import shutil
import signal
import sys
import threading
from typing import NoReturn

from tidemill.cluster.runtime.environment import OBJECT_STORE_BYTES, adopt_orphans, kill_descendants
from tidemill.cluster.runtime.ray_internals import start_head
from tidemill.core.errors import first_line


def main(scratch: str, answer_fd: int, ip: str) -> None:
    # A batch job's end sends SIGTERM to all its processes at once, but the driver needs Ray while it saves.
    # This is a handler, since children would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    adopt_orphans()
    # On a thread, since the driver may give up while Ray is still starting.
    (watchdog := threading.Thread(target=_exit_with_driver, args=[scratch])).start()
    try:
        answer = {"address": start_head(ip, scratch, OBJECT_STORE_BYTES)}
    except Exception as error:  # Ray raises many kinds, and a bare Exception for a timeout
        answer = {"error": first_line(error)}
    with os.fdopen(answer_fd, "w") as pipe:
        print(json.dumps(answer), file=pipe)
    watchdog.join()


def _exit_with_driver(scratch: str) -> NoReturn:
    try:
        sys.stdin.readline()
        kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)  # Ray's exit handlers would wait for the processes that have just gone


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
