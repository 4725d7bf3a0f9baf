"""The `slurm` provider: each block is a Slurm job, handled through `sbatch`, `squeue` and `scancel`.

All of a run's jobs have one random name, and are queried by it. So a job that Slurm has forgotten is simply not listed,
a failing `squeue` can only mean an unreachable controller, and Slurm's accounting is not needed.
"""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from tidemill.cluster.autoscale.block_table import SHUTDOWN_GRACE_S
from tidemill.cluster.config import FleetConfig
from tidemill.cluster.provider import Job, JobStatus
from tidemill.cluster.providers.job_script import job_script
from tidemill.cluster.providers.sbatch_options import counts_gpus_per_job, sbatch_environment, sbatch_options
from tidemill.cluster.runtime.own_job import LISTEN
from tidemill.cluster.runtime.slurm_commands import clean_environment, run_command
from tidemill.cluster.strategy import BlockState
from tidemill.core.errors import InputError

# A job with such a reason waits until an administrator changes something. It gets a minute, in case one is doing so.
# Limits for each user, account or group are not among them, since those clear as other jobs end.
_UNSCHEDULABLE = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit)|BadConstraints|MaxMemPerLimit|DeadLine|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin|(QOS|Assoc)Max\w+Per(Job|Node)"
    r"|Reservation(Deleted|Invalid)|JobHoldMaxRequeue"
    # For some of those, squeue prints a sentence in place of the name.
    r"|(permitted to|can't) use this partition|Reservation .* (was deleted|is invalid)|(fail\w+|exceeded) requeued held"
)
_UNSCHEDULABLE_TIMEOUT_S = 60.0
_STATES = (
    dict.fromkeys(["PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESV_DEL_HOLD"], BlockState.PENDING)
    | dict.fromkeys(["RUNNING", "RESIZING", "SIGNALING"], BlockState.RUNNING)
    | dict.fromkeys(["COMPLETED", "COMPLETING", "STAGE_OUT"], BlockState.COMPLETED)
    | dict.fromkeys(["CANCELLED", "PREEMPTED", "REVOKED"], BlockState.CANCELLED)
    | dict.fromkeys(["FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"], BlockState.FAILED)
)


class SlurmProvider:
    def __init__(self, config: FleetConfig) -> None:
        self._config = config
        self._name = f"tidemill-{secrets.token_hex(4)}"
        self._job_filter = [f"--name={self._name}", f"--user={os.getuid()}"]
        self._unschedulable_since: dict[str, float] = {}
        self._watchdog_pipe: list[int] = []

    def check(self) -> None:
        """Raise unless Slurm would take our jobs. It submits none."""
        if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
            raise InputError(
                f'fleet.provider is "slurm", but {missing[0]}: command not found. '
                "Run this on a machine that can submit jobs, with Slurm's commands in PATH."
            )
        command = ["sbatch", "--test-only", *self._options()]
        try:
            run_command(command, job_script([], ["true"]), self._environment())
        except (InputError, OSError) as error:
            if "not available" not in str(error):  # a real job would wait, and say what for
                raise InputError(f"fleet: Slurm refuses the job. {error}") from None

    @contextlib.contextmanager
    def cancelling_at_exit(self) -> Iterator[None]:
        """A queued job can't tell that its run has died, so a watchdog shell cancels it, even after `kill -9`."""
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" TERM HUP; read -r _; exec "$@"', "sh", "scancel", *self._job_filter],
            env=clean_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Each sbatch inherits the pipe, so the watchdog also waits for a submission that outlives the driver.
        self._watchdog_pipe = [watchdog.stdin.fileno()] if watchdog.stdin else []
        try:
            yield
        finally:
            self._watchdog_pipe = []
            with contextlib.suppress(subprocess.TimeoutExpired):
                watchdog.communicate(b"\n", timeout=SHUTDOWN_GRACE_S)

    def submit(self, job: Job) -> str:
        log = _escape_patterns(str(job.log))
        command = ["sbatch", *self._options(), "--parsable", f"--output={log}", f"--error={log}"]
        # Preemption signals only steps. A block of several nodes has one already, and drains as a whole.
        script = job_script(self._config.setup, job.command, self._other_nodes(job), LISTEN)
        output = run_command(command, script, self._environment() | dict(job.environment), self._watchdog_pipe)
        if not (ids := re.findall(r"^(\d+)(?:;|$)", output, re.M)):
            raise InputError(f"sbatch gave no job id: {output.strip()[-500:]}")
        return ids[-1]

    def status(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        # The reason is last, since it may hold anything.
        output = run_command(["squeue", *self._job_filter, "--all", "--states=all", "--noheader", "--format=%A|%T|%r"])
        rows = re.findall(r"^(\d+)\|(\w+)\|(.*)$", output, re.M)
        statuses = {job: _status(state, reason.strip()) for job, state, reason in rows}

        now, waiting = time.monotonic(), [job for job, each in statuses.items() if each.state == BlockState.PENDING]
        self._unschedulable_since = {
            job: self._unschedulable_since.get(job, now)
            for job in waiting
            if _UNSCHEDULABLE.search(statuses[job].reason)
        }
        given_up = [job for job, since in self._unschedulable_since.items() if now - since >= _UNSCHEDULABLE_TIMEOUT_S]
        for job in given_up:
            statuses[job] = JobStatus(BlockState.FAILED, f"it can never start: {statuses[job].reason}")
        # A pending job that is not in `ids` was created by an sbatch that timed out.
        self.cancel(given_up + sorted(set(waiting).difference(ids)))
        return statuses

    def cancel(self, ids: Sequence[str]) -> None:
        if ids:
            with contextlib.suppress(InputError):  # some versions report an error for a job that has ended
                run_command(["scancel", "--quiet", *ids])

    def _options(self) -> list[str]:
        return sbatch_options(self._config, self._name, os.environ)

    def _environment(self) -> dict[str, str]:
        return sbatch_environment(self._config, clean_environment())

    def _other_nodes(self, job: Job) -> list[list[str]]:
        if not (rest := job.nodes - 1):
            return []
        srun = ["srun", "--relative=1", f"--nodes={rest}", f"--ntasks={rest}", f"--cpus-per-task={job.cpus}"]
        if counts_gpus_per_job(self._config, os.environ):  # the step would ask for the first node's too
            gpus = f"--gpus-per-node={job.gpus}" if job.gpus else "--gres=none"
            srun = ["env", "-u", "SLURM_GPUS", *srun, gpus]
        return [[*srun, "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", *job.command]]


def _status(state: str, reason: str) -> JobStatus:
    known, reason = _STATES.get(state, BlockState.UNKNOWN), "" if reason == "None" else reason
    return JobStatus(known, reason if state == "PENDING" else f"{state} ({reason})".removesuffix(" ()"))


def _escape_patterns(path: str) -> str:
    """Slurm expands patterns such as %j in a path, unless it has a backslash, which it then takes as an escape."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
