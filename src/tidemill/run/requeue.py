"""`cluster.requeue`: a run whose Slurm job is ending stops, and puts that job back in the queue.

The job is ending if it has got SIGUSR1, which its script asks for before the time limit, or if Slurm lists it as
preempted. A signal doesn't say how much time is left, so the job's end is looked up. A stop that would outlast it is
cut short, which loses no finished group.
"""

import contextlib
import json
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from tidemill.cluster.runtime import own_job
from tidemill.cluster.runtime.connection import has_lost_head
from tidemill.cluster.runtime.own_job import OwnJob
from tidemill.core.errors import InputError, first_line
from tidemill.run.folder import durable
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.interrupts import WARNING, OnSignal, handling
from tidemill.run.monitor.display import Display

Result = TypeVar("Result")

_MARGIN_S = 20.0
"""The part of the job's time that is kept for requeuing it."""
_POLL_S = 10.0
_DIRECT_SIGNAL_S = 1.0
_ATTEMPTS = 3
_MAX_JOBS_WITHOUT_CHECKPOINT = 3
_BY_HAND = "Submit the job again to resume the run."


@contextlib.contextmanager
def requeuing(is_wanted: bool, folder: RunFolder, display: Display) -> Iterator[OnSignal]:
    """Yields the function that must be told of each signal that an inner handler takes."""
    job = own_job.job_id()
    if is_wanted and (obstacle := _obstacle(job)):
        display.warn(f"cluster.requeue is true, but this run can't requeue itself: {obstacle}")
        is_wanted = False
    if not (is_wanted and job):
        yield lambda _: None
        return
    with (requeuer := _Requeuer(job, folder, display)).watching():
        yield requeuer.hear


def _obstacle(job_id: str | None) -> str | None:
    if job_id is None:
        return "it is not in a Slurm job."
    if threading.current_thread() is not threading.main_thread():
        return "only the main thread gets Slurm's signals."
    try:
        job = own_job.look_up(job_id)
    except (ConnectionError, TimeoutError):  # it may well answer by the job's end
        return None
    except (InputError, OSError) as error:
        return first_line(error)
    return None if job.is_batch else f"job {job_id} is interactive. Submit the run with sbatch."


class _Requeuer:
    def __init__(self, job: str, folder: RunFolder, display: Display) -> None:
        self._job, self._folder, self._display = job, folder, display
        self._first_checkpoint = folder.checkpoint_step()
        self._signals: list[int] = []
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # which, unlike an Event, a signal handler may use
        self._has_ended, self._has_decided = threading.Event(), False
        self._is_requeued = False

    def hear(self, number: int) -> None:
        self._signals.append(number)
        self._wake.put(None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.suppress(InputError, OSError):
            if not own_job.look_up(self._job).may_requeue:
                self._display.warn(
                    f"Slurm won't requeue job {self._job}, so the run will stop with it. Add #SBATCH --requeue. If "
                    "that is there, your site forbids it: queue further jobs with --dependency=singleton."
                )
        (watcher := threading.Thread(target=self._keep_deadline, name="requeue", daemon=True)).start()
        failure: BaseException | None = None
        with handling(self._interrupt):
            try:
                with own_job.listening_in_step(self._hear_from_step):
                    try:
                        yield
                    finally:
                        self._has_ended.set()
            except BaseException as error:
                failure = error
                raise
            finally:
                self._has_ended.set()
                self._wake.put(None)
                watcher.join()
                if failure and not self._has_decided:
                    self._requeue_if_ending(failure)
                if self._is_requeued:  # an error would tell the user to submit the job again
                    raise KeyboardInterrupt from None

    def _interrupt(self, number: int, _: object) -> None:
        """The handler while the run starts and ends. A later signal must not keep the job from being requeued."""
        self.hear(number)
        if len(self._signals) == 1 and not self._has_ended.is_set():
            raise KeyboardInterrupt

    def _hear_from_step(self, number: int) -> None:
        """Under srun, or on `scancel`, this process gets the signal too, and a second would cut the save short."""
        if self._has_ended.wait(_DIRECT_SIGNAL_S) or self._signals:
            self.hear(number)
        else:
            os.kill(os.getpid(), number)

    def _keep_deadline(self) -> None:
        self._wake.get()
        wait_s = 0.0
        while not self._has_ended.wait(wait_s):
            try:  # again and again, since preemption may follow the warning, and an administrator may add time
                job = own_job.look_up(self._job, _POLL_S)
            except (InputError, OSError):
                wait_s = _DIRECT_SIGNAL_S
                continue
            wait_s = min(_POLL_S, job.ends_at - _MARGIN_S - time.time()) if self._is_ending(job) else _POLL_S
            is_lost = self._is_ending(job) and has_lost_head()  # under srun, the warning may have killed Ray
            if wait_s <= 0 or is_lost:
                self._has_decided = True
                if self._should_go_on(job):
                    cause = "Ray has ended" if is_lost else "The job ends too soon"
                    self._display.warn(f"{cause}, so no checkpoint is waited for. Finished groups are kept.")
                    os.kill(os.getpid(), signal.SIGINT)
                    self._requeue()
                return

    def _is_ending(self, job: OwnJob) -> bool:
        return job.is_running and (job.is_preempted or set(self._signals) == {WARNING})

    def _requeue_if_ending(self, failure: BaseException) -> None:
        try:
            job = _patiently(partial(own_job.look_up, self._job))
        except (InputError, OSError) as error:
            return self._display.warn(f"Job {self._job} is not requeued: {first_line(error)} {_BY_HAND}")
        is_stopped = isinstance(failure, KeyboardInterrupt)
        # Preemption may kill the job's other nodes before the run can stop, and so show as an error.
        if self._is_ending(job) and (is_stopped or job.is_preempted):
            if not is_stopped:
                self._display.warn(f"Preemption has ended the run: {first_line(failure).partition('. ')[0]}")
            if self._should_go_on(job):
                self._requeue()
        elif is_stopped and job.is_running:
            self._display.say(f"Job {self._job} is not requeued, since only SIGUSR1 and preemption lead to that.")
        return None

    def _should_go_on(self, job: OwnJob) -> bool:
        """Counts the jobs in a row that have reached their time limit with no new checkpoint."""
        path, count = self._folder.path / ".requeues", 0
        if self._folder.checkpoint_step() == self._first_checkpoint:
            if job.is_preempted:
                return True
            count = 1
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                count += json.loads(path.read_text())[self._job]
        # A run that has not even begun has no folder to count in.
        if self._folder.has_manifest and count < _MAX_JOBS_WITHOUT_CHECKPOINT:
            with contextlib.suppress(OSError):  # the next job reports a folder that can't be written
                durable.write_json(path, {self._job: count})
            return True
        fault = f"{count} times in a row with no new checkpoint" if count > 1 else "before the run began"
        self._display.warn(
            f"Job {self._job} is not requeued, since it has run out of time {fault}. Raise its --time, or the seconds "
            "in its --signal if saving takes longer, and submit it again."
        )
        return False

    def _requeue(self) -> None:
        self._display.say(f"Requeuing job {self._job}, which will resume the run.")  # first, since this ends us
        try:
            _patiently(partial(own_job.requeue, self._job))
            self._is_requeued = True
        except (InputError, OSError) as error:
            self._display.warn(f"Slurm has not requeued job {self._job}: {first_line(error).rstrip('.')}. {_BY_HAND}")


def _patiently(ask: Callable[[], Result]) -> Result:
    """Slurm's commands wait a while for a busy controller before they give up, so no pause is needed."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(ConnectionError, TimeoutError):
            return ask()
    return ask()
