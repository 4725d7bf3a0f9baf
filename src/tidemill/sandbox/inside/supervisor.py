"""A sandbox's first process: `supervisor.py SCRIPT USER`. For each request it forks, and calls the script's `main`.

If the script has a `prepare`, that is called before the fork, so that what it loads is loaded once.

Requests and replies are lines of JSON on the socket that is its standard output. As process 1 it gets no signal from
a program, and when it exits the kernel ends them all. It exits as soon as the socket closes.
"""

# pathlib takes longer to import than most programs take to run.
# ruff: noqa: PTH123, PTH208

import ctypes
import gc
import json
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
_CHECK_EVERY_S = 0.02
# A longer gap between two checks is a suspension. Only so many are left out, in case a program can cause them.
_GAP_S, _MOST_GAPS = 1.0, 10
_KERNEL_BYTES_PER_FILE = 1024
_MAX_REPORT_BYTES = 2**26

prctl = ctypes.CDLL(None).prctl


class Output:
    """The start and the end of what is written to a pipe."""

    def __init__(self, limit: int) -> None:
        self.pipe, self.their_end = os.pipe()
        self.left_out, self._limit, self._kept = 0, limit, bytearray()

    def read(self) -> bool:
        self._kept += (more := os.read(self.pipe, 2**16))
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]
            self.left_out += excess
        return bool(more)

    def finish(self) -> str:
        os.set_blocking(self.pipe, False)
        with suppress(BlockingIOError):
            while self.read():
                pass
        os.close(self.pipe)
        if self.left_out:
            self._kept[self._limit // 2 : self._limit // 2] = f"\n[{self.left_out} bytes left out]\n".encode()
        return self._kept.decode(errors="replace")


class Usage:
    """What all of a program's processes use together. The kernel's own limits are for each alone."""

    def __init__(self) -> None:
        self._started = self._checked = time.monotonic()
        self._own_s, self._gaps = _own_seconds(), 0
        self._running_ns: dict[str, int] = {}
        self._waiting_ns: dict[str, int] = {}

    def measure(self) -> tuple[float, float, int]:
        """Its seconds on the clock, the seconds that it would have taken with one CPU to itself, and its bytes."""
        folders = map(os.statvfs, ["/tmp", "/dev/shm"])
        memory = sum(each.f_files - each.f_ffree for each in folders) * _KERNEL_BYTES_PER_FILE
        for pid in os.listdir("/proc"):
            if pid.isdigit() and pid != "1":
                with suppress(OSError):  # it has just ended
                    threads = os.listdir(f"/proc/{pid}/task")
                    status = _read(f"/proc/{pid}/task/{threads[-1]}/status").splitlines()  # the first may have ended
                    memory += sum(int(x.split()[1]) * 1024 for x in status if x.startswith((b"RssAnon", b"RssShmem")))
                    for thread in threads:
                        times = map(int, _read(f"/proc/{pid}/task/{thread}/schedstat").split())
                        self._running_ns[thread], self._waiting_ns[thread], _ = times
        clock = self._clock()
        return clock, max(sum(self._running_ns.values()) / 1e9, clock - sum(self._waiting_ns.values()) / 1e9), memory

    def _clock(self) -> float:
        """Without suspensions. A wait for a busy CPU is none, so a program gains nothing by loading the machine."""
        own_s, now = _own_seconds(), time.monotonic()
        if (gap_s := (now - self._checked) - (own_s - self._own_s)) > _GAP_S and self._gaps < _MOST_GAPS:
            self._started += gap_s
            self._gaps += 1
        self._checked, self._own_s = now, own_s
        return now - self._started


def _own_seconds() -> float:
    """For how long this process has run, or has waited for a CPU."""
    with suppress(OSError):  # a kernel may keep no such count
        return sum(map(int, _read("/proc/self/schedstat").split()[:2])) / 1e9
    return 0.0


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def watch(child: int, outputs: list[Output], limits: dict[str, int], channel: int, wakeup: int) -> int | str:
    """The program's exit status, or the name of the limit that it has passed."""
    usage, pipes, check_at = Usage(), {each.pipe: each for each in outputs}, time.monotonic() + _CHECK_EVERY_S
    while True:
        for ready in select.select([channel, wakeup, *pipes], [], [], _CHECK_EVERY_S)[0]:
            if ready == channel:
                os._exit(0)
            if ready == wakeup:
                os.read(wakeup, 2**16)
            elif not pipes[ready].read():
                del pipes[ready]
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
        if time.monotonic() >= check_at:
            clock, seconds, memory = usage.measure()
            check_at = time.monotonic() + _CHECK_EVERY_S
            if memory > limits["memory_mb"] * 2**20:
                return "memory_mb"
            if seconds > limits["timeout_s"] or clock > limits["clock_s"]:
                return "timeout_s"


def end_all() -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # every process of this sandbox but ourselves
    with suppress(ChildProcessError):
        while True:
            os.wait()


def become_program(outputs: list[Output], limits: dict[str, int]) -> None:
    """Leaves it standard input, output and error, and descriptor 3 for the script's report."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, output in enumerate(outputs, 1):
        os.dup2(output.their_end, number, inheritable=number < 3)
    os.closerange(4, 256)
    prctl(_PR_SET_DUMPABLE, 1)
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # a machine that is out of memory ends this, and not the trainer
    for kind, limit in [
        (resource.RLIMIT_DATA, limits["memory_mb"] * 2**20),
        (resource.RLIMIT_NPROC, limits["max_processes"] + 1),
        (resource.RLIMIT_FSIZE, limits["folder_mb"] * 2**20),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ]:
        ours = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if ours == resource.RLIM_INFINITY else min(limit, ours),) * 2)


def serve(script_name: str, user: int) -> None:
    if os.getpid() != 1:
        sys.exit("The supervisor runs only in a sandbox.")
    if user != os.getuid():
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # which changing the user has cleared
    prctl(_PR_SET_DUMPABLE, 0)  # so that programs, of the same user, can't reach our memory or socket
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.closerange(3, 256)
    channel = os.dup(1)
    os.dup2(2, 1)
    wakeup, on_signal = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(on_signal, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    script = import_module(script_name)
    requests, replies = os.fdopen(channel, "rb", closefd=False), os.fdopen(channel, "wb", closefd=False)
    for line in requests:
        limits, arguments = json.loads(line)
        if hasattr(script, "prepare"):
            script.prepare(**arguments)
        outputs = [*map(Output, [limits["max_output_bytes"]] * 2), Output(_MAX_REPORT_BYTES)]
        gc.freeze()  # or each program would copy all our memory, by collecting garbage as it exits
        if not (child := os.fork()):
            become_program(outputs, limits)
            script.main(**arguments)
            return  # to Python's own exit, which waits for the program's threads and runs its `atexit` functions
        for output in outputs:
            os.close(output.their_end)
        end = watch(child, outputs, limits, channel, wakeup)
        end_all()
        texts = [output.finish() for output in outputs]
        replies.write(json.dumps([end, *texts, bool(outputs[0].left_out)]).encode() + b"\n")
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
