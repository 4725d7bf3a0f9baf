"""The `slurm` provider: each block is a Slurm job, handled through `sbatch`, `squeue` and `scancel`.

All of a run's jobs have one random name, and are queried by it. So a job that Slurm has forgotten is simply not listed,
a failing `squeue` can only mean an unreachable controller, and Slurm's accounting is not needed.
"""

import contextlib
import math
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
from tidemill.cluster.strategy import BlockState
from tidemill.core.errors import InputError, quote

_COMMAND_TIMEOUT_S = 60.0
_UNREACHABLE = re.compile("Unable to contact slurm controller|timed out|Zero Bytes were transmitted|try again", re.I)
# A job with such a reason waits until an administrator changes something. It gets a minute, in case one is doing so.
_UNSCHEDULABLE = re.compile(r"Partition(Config|TimeLimit|NodeLimit)|BadConstraints|Invalid(Account|QOS)|Max\w+PerJob")
_UNSCHEDULABLE_TIMEOUT_S = 60.0
_STATES = (
    dict.fromkeys(["PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESV_DEL_HOLD"], BlockState.PENDING)
    | dict.fromkeys(["RUNNING", "RESIZING", "SIGNALING"], BlockState.RUNNING)
    | dict.fromkeys(["COMPLETED", "COMPLETING", "STAGE_OUT"], BlockState.COMPLETED)
    | dict.fromkeys(["CANCELLED", "PREEMPTED", "REVOKED"], BlockState.CANCELLED)
    | dict.fromkeys(["FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"], BlockState.FAILED)
)
# SQUEUE_* and SCANCEL_* would filter our jobs. The rest describe the job that the driver itself may be running in.
_NOT_INHERITED = re.compile(
    r"(SQUEUE|SCANCEL)_|SBATCH_WAIT$|SLURMD?_(?!CONF|JWT|CLUSTERS)|SRUN_|CUDA_VISIBLE_DEVICES$|TMPDIR$"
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
            _run_command(command, job_script([], ["true"]))
        except (InputError, OSError) as error:
            if "not available" not in str(error):  # a real job would wait, and say what for
                raise InputError(f"fleet: Slurm refuses the job. {error}") from None

    @contextlib.contextmanager
    def cancelling_at_exit(self) -> Iterator[None]:
        """A queued job can't tell that its run has died, so a watchdog shell cancels it, even after `kill -9`."""
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" TERM HUP; read -r _; exec "$@"', "sh", "scancel", *self._job_filter],
            env=_environment(),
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
        rest = job.nodes - 1
        srun = ["srun", "--relative=1", f"--nodes={rest}", f"--ntasks={rest}", f"--cpus-per-task={job.cpus}"]
        others = [[*srun, "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", *job.command]] if rest else []
        log = _escape_patterns(str(job.log))
        command = ["sbatch", *self._options(), "--parsable", f"--output={log}", f"--error={log}"]
        script = job_script(self._config.setup, job.command, others)
        output = _run_command(command, script, job.environment, self._watchdog_pipe)
        if not (ids := re.findall(r"^(\d+)(?:;|$)", output, re.M)):
            raise InputError(f"sbatch gave no job id: {output.strip()[-500:]}")
        return ids[-1]

    def status(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        # The reason is last, since it may hold anything.
        output = _run_command(["squeue", *self._job_filter, "--all", "--states=all", "--noheader", "--format=%A|%T|%r"])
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
                _run_command(["scancel", "--quiet", *ids])

    def _options(self) -> list[str]:
        config = self._config
        # Clusters differ in how GPUs are requested, so a request among the user's options replaces ours.
        has_gpu_option = re.search("--gpus|--gres=.*gpu", " ".join(config.sbatch_options))
        requested = {
            "partition": config.partition,
            "account": config.account,
            "time": config.walltime,
            "cpus-per-task": config.cpus,
            "gres": f"gpu:{config.gpus}" if config.gpus and not has_gpu_option else None,
        }
        return [
            *(f"--{name}={value}" for name, value in requested.items() if value is not None),
            *(argument for option in config.sbatch_options for argument in _arguments(option)),
            # Last, so that nothing overrides them.
            f"--job-name={self._name}",
            f"--nodes={config.nodes_per_block}",
            "--ntasks-per-node=1",
            f"--signal=B:TERM@{min(math.ceil(config.drain_seconds() + SHUTDOWN_GRACE_S), 2**16 - 1)}",
            "--no-requeue",
            "--export=ALL",
        ]


def _arguments(option: str) -> Sequence[str]:
    """An option may be written as on an #SBATCH line, with a space before its value."""
    if not option.strip().startswith("-"):  # sbatch would take it for the script
        raise InputError(f'fleet.sbatch_options has {quote(option)}. Each must be one whole option, as "--mem=32G".')
    if re.match(r"-M|--clusters?\b(?!-)", option.strip()):
        hint = "Set SLURM_CLUSTERS instead, which squeue and scancel heed too."
        raise InputError(f"fleet.sbatch_options has {quote(option)}, whose jobs could not be followed. {hint}")
    spaced = re.fullmatch(r"(--?[\w-]+)\s+(.+)", option.strip(), re.S)
    if spaced is None:
        return [option.strip()]
    return [f"{spaced[1]}={spaced[2]}"] if spaced[1].startswith("--") else spaced.groups()


def _status(state: str, reason: str) -> JobStatus:
    known, reason = _STATES.get(state, BlockState.UNKNOWN), "" if reason == "None" else reason
    return JobStatus(known, reason if state == "PENDING" else f"{state} ({reason})".removesuffix(" ()"))


def _escape_patterns(path: str) -> str:
    """Slurm expands patterns such as %j in a path, unless it has a backslash, which it then takes as an escape."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)}


def _run_command(
    command: Sequence[str], script: str = "", environment: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> str:
    """Returns stdout. Raises `OSError` if the controller doesn't answer, and `InputError` for a refusal."""
    try:
        finished = subprocess.run(
            command,
            input=script,
            env=_environment() | dict(environment or {}),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_S,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C must not cut a submission short
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{command[0]} has not answered for {_COMMAND_TIMEOUT_S:g} s.") from None
    if finished.returncode == 0:
        return finished.stdout
    message = finished.stderr.strip()[-2000:] or f"{command[0]} has exited with status {finished.returncode}."
    raise ConnectionError(message) if _UNREACHABLE.search(message) else InputError(message)
