"""The `local` provider: each block is one or more extra Ray nodes on this machine."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from itertools import count

import psutil

from tidemill.cluster.provider import Job, JobStatus
from tidemill.cluster.providers.job_script import job_script
from tidemill.cluster.strategy import BlockState

_TERMINATE_TIMEOUT_S = 5.0


class LocalProvider:
    def __init__(self, setup: Sequence[str], spare_gpus: Sequence[str]) -> None:
        self._setup = setup
        self._spare_gpus = spare_gpus
        self._ids = map(str, count(1))
        self._jobs: dict[str, tuple[subprocess.Popen[bytes], list[str]]] = {}  # each job's process and GPUs

    def submit(self, job: Job) -> str:
        taken = {gpu for _, gpus in self._jobs.values() for gpu in gpus}
        gpus = [gpu for gpu in self._spare_gpus if gpu not in taken][: job.nodes * job.gpus]
        first, *others = (
            ["env", "CUDA_VISIBLE_DEVICES=" + ",".join(gpus[node :: job.nodes]), *job.command]
            for node in range(job.nodes)
        )
        with job.log.open("ab") as log:
            process = subprocess.Popen(
                ["bash", "-c", job_script(self._setup, first, others)],
                env={**os.environ, **job.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that only the driver gets Ctrl-C
            )
        self._jobs[name := next(self._ids)] = process, gpus
        return name

    def status(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        statuses = {}
        for name in filter(self._jobs.__contains__, ids):
            if (code := self._jobs[name][0].poll()) is None:
                statuses[name] = JobStatus(BlockState.RUNNING)
                continue
            reason = f"killed by signal {-code}" if code < 0 else f"exit status {code}"
            statuses[name] = JobStatus(BlockState.FAILED if code else BlockState.COMPLETED, reason)
            _signal_group(self._jobs.pop(name)[0], signal.SIGKILL)  # whatever its set-up lines left running
        return statuses

    def cancel(self, ids: Sequence[str]) -> None:
        processes = [self._jobs[name][0] for name in ids if name in self._jobs]
        running = [psutil.Process(process.pid) for process in processes if process.poll() is None]
        for process in processes:
            _signal_group(process, signal.SIGTERM)
        psutil.wait_procs(running, timeout=_TERMINATE_TIMEOUT_S)
        for process in processes:
            _signal_group(process, signal.SIGKILL)
            process.wait()


def _signal_group(leader: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, number)
