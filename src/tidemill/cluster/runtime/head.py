"""The process that holds a private Ray: `python -m tidemill.cluster.runtime.head SCRATCH_FOLDER ANSWER_FD IP`.

It writes one line of JSON to the descriptor, with Ray's `address` or an `error`, and lives until a line or the end of
its standard input. The end comes however the driver ends, `kill -9` too. It then ends every process below it and
removes the folder.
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
    # A job's end signals all its processes at once. The driver needs Ray while it saves. Not SIG_IGN: it's inherited.
    signal.signal(signal.SIGTERM, lambda *_: None)
    adopt_orphans()
    # On a thread, since the driver may give up while Ray is still starting.
    (ending := threading.Thread(target=_end_with_the_driver, args=[scratch])).start()
    try:
        answer = {"address": start_head(ip, scratch, OBJECT_STORE_BYTES)}
    except Exception as error:  # Ray raises many kinds, and a bare Exception for a timeout
        answer = {"error": first_line(error)}
    with os.fdopen(answer_fd, "w") as pipe:
        print(json.dumps(answer), file=pipe)
    ending.join()


def _end_with_the_driver(scratch: str) -> NoReturn:
    try:
        sys.stdin.readline()
        kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)  # Ray's exit handlers would wait for the processes that have just gone


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
