"""The Ray actor around a model, and how its process is started.

Ray imports an actor's class in every process that holds its handle, but the driver and the runners must not import
transformers. So each model is a plain class, which only its own process imports, inside this one thin actor.
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import ray

from tidemill.cluster.runtime import watchdog
from tidemill.core.errors import OutOfMemory, first_line, is_out_of_memory
from tidemill.core.process.imports import collect_garbage_seldom, import_frozen
from tidemill.model.config import ModelConfig

# By default glibc gives each large tensor's pages back to the kernel, and every step faults them in again.
# It also asks for huge pages only when told to. And the small blocks that it caches lie between freed tensors, whose
# memory then can't be used again: that doubles the peak of a long sequence.
_KEEP_PAGES = ("arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1")
MALLOC_TUNABLES = ":".join(f"glibc.malloc.{each}" for each in (*_KEEP_PAGES, "tcache_count=0", "mxfast=0"))
# How long an OpenMP thread spins for the others before it sleeps. By default it is so long that, beside one busy
# process, a thread spins away the time that the other needs. This still bridges the gap between most operators.
_SPIN_COUNT = "2000"
# Requests must reach the engine to be batched, so Ray's bound on concurrent calls must not hold them back.
_CONCURRENT_CALLS = 100_000
_TASK_RETRIES = 4


@dataclass(frozen=True)
class Placement:
    """Where a model's actor goes, and what it gets there."""

    model: ModelConfig
    """With its device and its threads decided."""
    gpus: float = 0
    strategy: Any = None
    """Ray's scheduling strategy."""
    url: str | None = None
    """Of the server that the actor stands for, if the user has started that."""


class ModelActor:
    """Forwards what runners ask of an `InferenceModel`. The driver reaches the model's other methods through `call`."""

    def __init__(self, reference: str, *arguments: Any) -> None:
        self._reference, self._arguments = reference, arguments
        # Before any call is taken: of two threads that import transformers at once, one gets an empty module.
        import_frozen(reference.partition(":")[0])
        collect_garbage_seldom()

    @cached_property
    def model(self) -> Any:
        """Made on first use, so that an error goes to a caller who can show it."""
        return resolve_name(self._reference)(*self._arguments)

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self.model, method)(*arguments)
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemory(first_line(error)) from None
            raise

    async def chat(self, *arguments: Any, **options: Any) -> Any:
        return await self.model.chat(*arguments, **options)

    async def stream_chat(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(self.model.stream_chat(*arguments, **options)) as parts:
            async for part in parts:
                yield part

    async def chat_so_far(self, *arguments: Any, **options: Any) -> Any:
        return await self.model.chat_so_far(*arguments, **options)

    async def generate(self, *arguments: Any, **options: Any) -> Any:
        return await self.model.generate(*arguments, **options)

    async def logprobs(self, *arguments: Any, **options: Any) -> Any:
        return await self.model.logprobs(*arguments, **options)

    async def demonstration(self, *arguments: Any, **options: Any) -> Any:
        return await self.model.demonstration(*arguments, **options)

    async def check_size(self, *arguments: Any, **options: Any) -> None:
        await self.model.check_size(*arguments, **options)

    async def read_reply(self, *arguments: Any, **options: Any) -> Any:
        return await self.model.read_reply(*arguments, **options)

    async def get_model_version(self) -> int:
        return await self.model.get_model_version()


def start_model(reference: str, placement: Placement, *arguments: Any) -> Any:
    """An actor around the class that `reference` names as `module:Class`. Ray lists it under that class's name.

    A model that is made from `arguments` needs no further set-up, so Ray restarts it and sends it its calls again.
    """
    config = placement.model
    environment = {"OMP_NUM_THREADS": str(config.threads)} | (cpu_environment() if config.device == "cpu" else {})
    actor: Any = ray.remote(type(reference.partition(":")[2], (ModelActor,), {})).options(
        num_cpus=0,  # the cores stay on offer to the tasks that workflows start
        num_gpus=placement.gpus,
        max_concurrency=_CONCURRENT_CALLS,
        runtime_env={"env_vars": environment},
        scheduling_strategy=placement.strategy,
        max_restarts=-1 if arguments else 0,
        max_task_retries=_TASK_RETRIES if arguments else 0,
    )
    watchdog.watch(handle := actor.remote(reference, *arguments), with_children=True)
    return handle


def cpu_environment() -> dict[str, str]:
    """Settings for a process whose model is on the CPU. The user's own take precedence."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", MALLOC_TUNABLES)} | openmp_environment()


def openmp_environment() -> dict[str, str]:
    """Those that a process can still give itself, until it imports torch."""
    if policy := os.environ.get("OMP_WAIT_POLICY"):  # which a spin count would override
        return {"OMP_WAIT_POLICY": policy}
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", _SPIN_COUNT)}
