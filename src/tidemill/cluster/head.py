"""The process that holds a private Ray: `python -m tidemill.cluster.head SCRATCH_FOLDER ADDRESS_FD`.

It writes Ray's address to the descriptor, and lives until a line or the end of its standard input. The end comes
however the driver ends, `kill -9` too. It then ends every process below it and removes the folder.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# Experience goes through Tidemill's own store, so Ray's carries little.
_OBJECT_STORE_BYTES = 512 * 2**20


def main(scratch: str, address_fd: int) -> None:
    if sys.platform == "linux":
        # Orphans, such as a daemon that a workflow started, become our children and so stay within reach.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        import ray

        context = ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=scratch,
        )
        # A job's end signals all its processes at once. The driver needs Ray while it saves.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with os.fdopen(address_fd, "w") as pipe:
            print(context["gcs_address"], file=pipe)  # type: ignore[index]
        sys.stdin.readline()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        _kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # Ray's exit handlers would wait for the processes that have just gone


def _kill_descendants() -> None:
    for _ in range(10):  # a process may start another between being listed and being killed
        if not (descendants := psutil.Process().children(recursive=True)):
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=3)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
