"""The interface between the autoscaler and a provider of machines, such as Slurm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tidemill.cluster.strategy import BlockState


@dataclass(frozen=True, kw_only=True)
class Job:
    """One block: `command`, run once on each of `nodes` machines. It joins the run, and exits when it has left."""

    command: Sequence[str]
    """SIGTERM to this process alone makes it drain."""
    environment: Mapping[str, str] = field(repr=False)
    """Variables to add. They hold tokens, so keep them off command lines and out of files that others can read."""
    nodes: int
    cpus: int
    """The CPUs of each node. `gpus` is also per node."""
    gpus: int
    log: Path
    """The file for the job's output. If the job fails, the user is shown the end of this file."""


@dataclass(frozen=True)
class JobStatus:
    state: BlockState
    reason: str = ""
    """Why the job is pending or has ended, in the provider's own words."""


class Provider(Protocol):
    """Its methods are called one at a time, on a thread of their own, and so may block.

    Raise `ConnectionError` or `TimeoutError` while the system behind it can't be reached. The call is made again later.
    """

    def submit(self, job: Job) -> str:
        """Returns the job's id. Any other error is a refusal, and counts as a job that has failed."""

    def status(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        """Leave out a job that the system has forgotten."""

    def cancel(self, ids: Sequence[str]) -> None:
        """End the jobs at once. Some may have ended already."""
