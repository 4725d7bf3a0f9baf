"""Starting a process that holds a model."""

import os
from typing import Any

import ray

from tidemill.model.config import ModelConfig

# By default glibc gives each large tensor's pages back to the kernel, and every step faults them in again.
# It also asks for huge pages only when told to.
MALLOC_TUNABLES = ":".join(
    f"glibc.malloc.{each}" for each in ("arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1")
)
# How long an OpenMP thread spins for the others before it sleeps. By default it is so long that, beside one busy
# process, a thread spins away the time that the other needs. This still bridges the gap between most operators.
_SPIN_COUNT = "2000"

# Requests must reach the engine to be batched, so Ray's bound on concurrent calls must not hold them back.
_CONCURRENT_CALLS = 100_000
_RESENDS = 4


def cpu_environment() -> dict[str, str]:
    """For a process whose model is on the CPU. What the user has set stands."""
    ours = {"GLIBC_TUNABLES": MALLOC_TUNABLES, "GOMP_SPINCOUNT": _SPIN_COUNT}
    if policy := os.environ.get("OMP_WAIT_POLICY"):  # which a spin count would override
        ours = {"GLIBC_TUNABLES": MALLOC_TUNABLES, "OMP_WAIT_POLICY": policy}
    return {name: os.environ.get(name, value) for name, value in ours.items()}


def start_model(kind: type, config: ModelConfig, gpus: float, placement: Any, *arguments: Any) -> Any:
    """An actor of that class. The config has its device and its threads decided.

    One that is made from `arguments` needs nothing else, so Ray restarts it and sends it its calls again.
    """
    environment = {"OMP_NUM_THREADS": str(config.threads)} | (cpu_environment() if config.device == "cpu" else {})
    actor: Any = ray.remote(kind).options(
        num_cpus=0,  # the cores stay on offer to the tasks that workflows start
        num_gpus=gpus,
        max_concurrency=_CONCURRENT_CALLS,
        runtime_env={"env_vars": environment},
        scheduling_strategy=placement,
        max_restarts=-1 if arguments else 0,
        max_task_retries=_RESENDS if arguments else 0,
    )
    return actor.remote(*arguments)
