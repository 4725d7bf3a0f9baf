"""The options of `[cluster]` and `[fleet]`."""

import re
from dataclasses import dataclass
from typing import Any

from tidemill.core.errors import InputError, quote
from tidemill.core.options import Options, option

_DEFAULT_DRAIN_S = 120.0
# Slurm checks time limits twice a minute, so its warning signal often comes this much early.
_SIGNAL_SLACK_S = 30.0


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(Options):
    """The Ray cluster that the run uses. By default the run starts a private one, and stops it at the end."""

    address: str | None = option(
        None,
        "A Ray cluster to join, as `host:port` or `auto`. This machine must be a node of it. "
        "With `slurm`, the run starts its own on all the nodes of the Slurm job that it runs in.",
        resumable=True,
    )
    host: str | None = option(
        None,
        "Where the private Ray listens, if nodes join from other machines. By default, this machine's name.",
        resumable=True,
    )
    files: list[str] = option(
        [],
        "Data files that your reward or workflow reads, to copy to nodes that share no file system. "
        'Glob patterns, relative to the folder of that code, such as `["prompts/*.txt"]`.',
        resumable=True,
    )
    requeue: bool = option(
        False,
        "Whether the run requeues its Slurm job on preemption, or on SIGUSR1 before the time limit. "
        "The job's whole script then runs again.",
        resumable=True,
    )


@dataclass(frozen=True, kw_only=True)
class FleetConfig(Options):
    """An elastic fleet, which adds and releases blocks of nodes with the load. A block is one provider job."""

    provider: str | None = option(
        None,
        "`local`, `slurm`, `ray` (a cluster that scales itself), or your own as `file.py:Class`. By default, no fleet.",
        resumable=True,
    )
    max_blocks: int = option(1, "The most blocks at once, including draining ones.", resumable=True, ge=1)
    min_blocks: int = option(0, "The fewest blocks, whatever the load.", resumable=True, ge=0)
    init_blocks: int = option(0, "Blocks to ask for at the start, while the model loads.", resumable=True, ge=0)
    parallelism: float = option(1.0, "Slots to request per unit of queued or running work.", resumable=True, gt=0)
    max_idle_s: float = option(120.0, "Seconds that a surplus must last before release.", resumable=True, ge=0)
    patience: float = option(
        10.0, "In a step's tail, blocks are kept for this multiple of their queue time.", resumable=True, ge=0
    )
    drain_s: float | None = option(
        None,
        "Seconds for rollouts to finish when their block drains. By default 120, or a quarter of `walltime` if less.",
        resumable=True,
        ge=0,
    )
    nodes_per_block: int = option(1, "Nodes in each block.", resumable=True, ge=1)
    cpus: int = option(1, "CPUs of each node.", resumable=True, ge=1)
    gpus: int = option(0, "GPUs of each node.", resumable=True, ge=0)
    resources: dict[str, float] = option({}, "Further Ray resources of each node.", resumable=True)
    runners_per_node: int | None = option(
        None, "By default one for each CPU, or as many as `scheduler.runner_resources` allows.", resumable=True, ge=1
    )
    engines_per_node: int | None = option(
        None,
        "Inference engines on each node. By default, one for each GPU that its runners leave free.",
        resumable=True,
        ge=0,
    )
    head_runners: int = option(
        0,
        "Runners on the head node. Blocks are requested only for the work beyond their capacity.",
        resumable=True,
        ge=0,
    )
    setup: list[str] = option(
        [], 'Lines of bash that a job runs first, such as `["module load cuda"]`. `local` and `slurm`.', resumable=True
    )
    python: str | None = option(
        None, "The Python on the nodes, with Tidemill installed. By default, the same path as here.", resumable=True
    )
    start_timeout_s: float = option(
        900.0, "A job fails if no node of it is ready this many seconds after it starts.", resumable=True, gt=0
    )
    poll_s: float = option(5.0, "Seconds between polls of the provider's job status.", resumable=True, ge=0.1)
    partition: str | None = option(None, "Slurm's partition.", resumable=True)
    account: str | None = option(None, "Slurm's account.", resumable=True)
    walltime: str | int | None = option(
        None, 'Slurm\'s time limit, as `"4:00:00"`, `"1-12"` or minutes. By default, the partition\'s.', resumable=True
    )
    sbatch_options: list[str] = option([], 'Further options, such as `["--mem=32G", "--qos=low"]`.', resumable=True)
    args: dict[str, Any] = option({}, "The keyword arguments of your own provider's class.", resumable=True)

    def node_resources(self) -> dict[str, float]:
        return {
            name: amount for name, amount in ({"CPU": self.cpus, "GPU": self.gpus} | self.resources).items() if amount
        }

    def drain_seconds(self) -> float:
        if self.walltime is None:
            return _DEFAULT_DRAIN_S if self.drain_s is None else self.drain_s
        limit = walltime_seconds(str(self.walltime))
        if self.drain_s is None:
            return min(_DEFAULT_DRAIN_S, limit / 4)
        if self.drain_s + _SIGNAL_SLACK_S >= limit:
            raise InputError(
                f"fleet.drain_s is {self.drain_s:g} s of a wall time of {limit:g} s, so a block might drain as soon as "
                "it starts. Lower it, or raise fleet.walltime."
            )
        return self.drain_s


def walltime_seconds(text: str) -> float:
    """Parse a time limit as `sbatch --time` does: it rounds up to minutes, and takes 0 for no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return float("inf")
    if not (match := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})", text, re.ASCII)):
        raise InputError(f'fleet.walltime is {quote(text)}. Write it as "hours:minutes:seconds", or as minutes.')
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60 or float("inf")
