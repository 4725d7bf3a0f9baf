"""The Slurm job that this process runs in: when it ends, hearing of its preemption, and requeuing it.

Preemption's warning goes to a job's steps, and not to its batch script. But Ray must stay out of a step where it can:
without cgroups, Slurm signals every process of a step, and Ray dies of SIGTERM. So a step of one idle shell listens.
"""

import contextlib
import math
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tidemill.cluster.runtime.slurm_commands import TIMEOUT_S, clean_environment, run_command
from tidemill.core.errors import InputError

_TASK = "trap 'echo SIGTERM; exit 0' TERM; trap 'echo SIGUSR1; exit 0' USR1; read -r _"
LISTEN = (
    # srun takes these for options. It refuses most beside --gres=none, and a binding may be another step's.
    "(unset ${!SLURM_GPU@} ${!SLURM_TRES@} ${!SLURM_CPU_BIND@} SLURM_{CPUS,MEM,NTASKS}_PER_GPU SLURM_CLUSTERS; "
    "exec srun --job-name=tidemill-listener --quiet --overlap --nodes=1 --ntasks=1 --gres=none --mpi=none "
    f"/bin/sh -c {shlex.quote(_TASK)})"
)
"""Bash that prints the name of the signal that the job's steps get. It ends then, or at a line or EOF on its input."""

_EXIT_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class OwnJob:
    is_running: bool
    """False once Slurm is ending it, as after `scancel`."""
    is_batch: bool
    may_requeue: bool
    is_preempted: bool
    ends_at: float
    """In Unix seconds, and earlier after preemption. For a job with no time limit, Slurm never tells it."""


def job_id() -> str | None:
    """A task of an array is named in full, since its own id may be that of the whole array."""
    if "SLURM_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def look_up(job: str, timeout_s: float = TIMEOUT_S) -> OwnJob:
    """Raises as `run_command` does."""
    command = ["squeue", f"--jobs={job}", "--states=all", "--noheader"]
    command += ["--Format=State,BatchFlag,Requeue,PreemptTime,EndTime"]
    match run_command(command, environment=_environment(), timeout_s=timeout_s).split():
        case [state, batch, requeue, preempted_at, ends_at]:
            end = float(ends_at) if ends_at.isdecimal() else math.inf
            return OwnJob(
                state in ("RUNNING", "SIGNALING"), batch != "0", requeue != "0", preempted_at.isdecimal(), end
            )
    raise InputError(f"squeue doesn't list job {job}.")


def requeue(job: str) -> None:
    """Slurm then ends all the job's processes. With `Incomplete`, a job that has just been cancelled stays so."""
    run_command(["scontrol", "requeue", "Incomplete", job], environment=_environment())


@contextlib.contextmanager
def listening_in_step(on_signal: Callable[[int], None]) -> Iterator[None]:
    """`on_signal` is called on a thread, at most once."""

    def listen() -> None:
        for line in step.stdout or ():
            if name := next((each for each in ("SIGTERM", "SIGUSR1") if each in line), None):
                return on_signal(signal.Signals[name])
        return None

    pipe = subprocess.PIPE
    with subprocess.Popen(["bash", "-c", LISTEN], stdin=pipe, stdout=pipe, text=True, start_new_session=True) as step:
        (thread := threading.Thread(target=listen, name="listener", daemon=True)).start()
        try:
            yield
        finally:
            if step.stdin:
                with contextlib.suppress(BrokenPipeError):  # a line, since a forked child may hold the pipe open
                    os.write(step.stdin.fileno(), b"\n")
            try:
                step.wait(_EXIT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                os.killpg(step.pid, signal.SIGKILL)
            thread.join()


def _environment() -> dict[str, str]:
    """SLURM_CLUSTERS may name the fleet's cluster, where another job has this one's id."""
    environment = clean_environment() | {"SLURM_TIME_FORMAT": "%s"}
    environment.pop("SLURM_CLUSTERS", None)
    return environment
