"""The driver's handle on all the trainer's ranks. If one dies, every call raises `TrainerLost`.

Ranks wait for each other, so all get the same calls in the same order, also when a caller is cancelled.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.exceptions import ActorUnschedulableError, RayTaskError

from tidemill.core.errors import InputError, TrainerLost, first_line
from tidemill.core.process.waiting import shielded
from tidemill.engine.servers.backend import Rendezvous, WeightInfo
from tidemill.model.source import Pretrained
from tidemill.run.batches.assignment import RankAssignment
from tidemill.run.batches.batch import TeacherScores
from tidemill.run.batches.teacher_contexts import RowsToScore
from tidemill.run.config import RunConfig
from tidemill.run.folder import durable
from tidemill.run.inputs.chat_checks import ChatUse
from tidemill.run.inputs.prompt_lengths import Chat, Size
from tidemill.run.memory.job import Machine, Measures
from tidemill.serving.actor_errors import DEATHS, own_errors
from tidemill.serving.actors.shell import Placement, start_model
from tidemill.serving.colocation import RankDevice
from tidemill.serving.probe import ProbeScores
from tidemill.trainer.config import TrainerConfig


class LearnerGroup:
    def __init__(
        self, config: RunConfig, model: Path, placements: Sequence[Placement], shared: Path | None, *, is_local: bool
    ) -> None:
        """`shared` is a folder that all ranks can see. With `is_local`, they are all on this machine."""
        self._config, self._model, self._placements = config, model, placements
        self._shared, self._is_local = shared, is_local
        self._rendezvous: Path | None = None

    def start(self) -> None:
        """Start the processes, which import what they need meanwhile."""
        self._actors = [start_model("tidemill.run.actors.learner:Learner", each) for each in self._placements]
        self._lock = asyncio.Lock()
        self._locations: dict[int, str] = {}
        self._activities: dict[int, str] = {}

    async def check_models(self, wanted: str, others: Mapping[str, Pretrained]) -> int:
        """Returns the context length. Like `measure`, it needs no weights."""
        call = self._actors[0].call.remote("check_models", self._model, self._placements[0].model, wanted, others)
        return (await self._gather("checking", [call]))[0]

    async def measure(self, chats: Sequence[Chat], limit: int) -> list[Size | InputError]:
        return (await self._gather("checking", [self._actors[0].call.remote("measure", chats, limit)]))[0]

    async def check_chat(self, use: ChatUse) -> list[str]:
        return (await self._gather("checking", [self._actors[0].call.remote("check_chat", use)]))[0]

    async def measure_job(
        self, others: Mapping[str, Pretrained], prompts: list[Chat | str]
    ) -> tuple[Measures, Machine]:
        return (await self._gather("checking", [self._actors[0].call.remote("measure_job", others, prompts)]))[0]

    def load(self, *, is_frozen: bool = False) -> None:
        """Have the ranks begin to load the model. With `is_frozen`, a lone rank will only sample."""
        model, count, offloads = self._placements[0].model, len(self._actors), self._config.train.offload
        if count == 1:
            self._loading = self._send("load", self._model, model, self._config.engine, is_frozen, offloads)
            return
        assert self._shared
        self._rendezvous = durable.scratch_in(self._shared)
        self._loading = [
            actor.call.remote("load_shard", self._model, model, self._rendezvous, rank, count, self._is_local, offloads)
            for rank, actor in enumerate(self._actors)
        ]

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._rendezvous:
            self._rendezvous.unlink(missing_ok=True)

    @property
    def own_engine(self) -> Any:
        """The lone rank's actor, if it is to sample too."""
        return self._actors[0] if len(self._actors) == 1 and not self._config.engine.separate_engines else None

    def states(self) -> list[dict[str, str]]:
        return [
            {
                "name": f"rank-{rank}",
                "place": self._locations.get(rank, "nowhere yet"),
                "state": self._activities.get(rank, "idle"),
            }
            for rank in range(len(self._actors))
        ]

    async def until_loaded(self) -> dict[str, Any]:
        """Returns how the model runs."""
        self._locations = dict(enumerate(await self._call("waiting for a device", "location")))
        return (await self._gather("loading the model", self._loading))[0]

    async def until_lost(self) -> NoReturn:
        with _death_as_trainer_lost():
            await asyncio.gather(*self._send("watch"))
        raise AssertionError("`watch` never returns")

    async def check_alive(self) -> None:
        with _death_as_trainer_lost():
            await asyncio.gather(*self._send("location"))

    async def prepare(self, checkpoint: Path | None, version: int) -> None:
        options = TrainerConfig(**{each.name: getattr(self._config.train, each.name) for each in fields(TrainerConfig)})
        await self._call("loading", "prepare", options, checkpoint, version, bool(self._config.teacher.context))

    async def load_weights(self, checkpoint: Path) -> None:
        await self._call("loading", "load_weights", checkpoint)

    async def read_rows(self, store: str, assignments: Sequence[RankAssignment]) -> dict[int, dict[int, int]]:
        """Have each rank fetch its own rows. Returns, for each rollout, its count of tokens by policy version."""
        pairs = zip(self._actors, assignments, strict=True)
        async with self._lock:
            calls = [actor.call.remote("read_rows", store, assignment) for actor, assignment in pairs]
            return {key: each for own in await self._gather("reading rows", calls) for key, each in own.items()}

    async def score_rows(self, store: str, shares: Sequence[RowsToScore]) -> list[TeacherScores]:
        """Have each rank score its own rows, as the teacher of self-distillation."""
        pairs = zip(self._actors, shares, strict=True)
        async with self._lock:
            await self._gather(
                "reading rows", [actor.call.remote("read_rows_to_score", store, its) for actor, its in pairs]
            )
        return [each for own in await self._call("scoring", "score_rows") for each in own]

    async def train(self, step: int, learning_rate: float) -> dict[str, float]:
        return (await self._call("training", "train", step, learning_rate))[0]

    def interrupt_step(self) -> None:
        """From now on `train` raises `StepInterrupted` before its next micro-batch, unless it has made an update."""
        self._send("interrupt_step")

    async def model_seconds(self) -> float:
        with _death_as_trainer_lost():
            return await self._actors[0].call.remote("get_model_seconds")

    async def bucket(self, index: int, trained_only: bool) -> tuple[int, Any]:
        return (await self._call("sending weights", "get_bucket", index, trained_only))[0]

    async def export(self, folder: Path) -> ProbeScores:
        return (await self._call("writing weights", "export", folder))[0]

    async def probe(self) -> ProbeScores:
        return (await self._call("sending weights", "probe"))[0]

    async def begin_broadcast(self, servers: Sequence[str], bucket_bytes: int) -> dict[str, Rendezvous]:
        return (await self._call("sending weights", "begin_broadcast", self._config.engine, servers, bucket_bytes))[0]

    async def send_bucket(self, servers: Sequence[str]) -> list[WeightInfo]:
        return (await self._call("sending weights", "send_bucket", servers))[0]

    async def close_channels(self, servers: Sequence[str]) -> None:
        await self._call("sending weights", "close_channels", servers)

    async def offload(self) -> list[RankDevice]:
        return await self._call("offloading", "offload")

    async def onload(self) -> None:
        await self._call("taking back its GPU", "onload")

    async def save_checkpoint(self, folder: Path) -> None:
        """Have the ranks begin to write. They can be called meanwhile."""
        await self._call("saving", "save_checkpoint", folder)

    async def until_saved(self) -> dict[str, tuple[int, int]]:
        """Returns the length and the CRC-32 of each of the checkpoint's files, once they are on the disk."""
        with _death_as_trainer_lost(), own_errors():
            return {name: its for own in await asyncio.gather(*self._send("until_saved")) for name, its in own.items()}

    async def find_divergence(self) -> float | None:
        """The weights' root mean square, if they can no longer be trained."""
        return (await self._call("saving", "find_divergence"))[0]

    async def save_model(self, folder: Path) -> None:
        await self._call("saving", "save_model", folder, self._config.model.lora.merge)

    def _send(self, method: str, *arguments: Any) -> list[Any]:
        return [actor.call.remote(method, *arguments) for actor in self._actors]

    async def _call(self, activity: str, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every rank, after the calls before it have ended."""

        async def call(actors: list[Any], lock: asyncio.Lock) -> list[Any]:
            async with lock:
                return await self._gather(activity, [actor.call.remote(method, *arguments) for actor in actors])

        return await shielded(call(self._actors, self._lock))

    async def _gather(self, activity: str, calls: list[Any]) -> list[Any]:
        async def result_of(rank: int) -> Any:
            activities[rank] = activity
            try:
                return await calls[rank]
            finally:
                activities.pop(rank, None)

        activities = self._activities
        try:
            with _death_as_trainer_lost(), own_errors():
                return await asyncio.gather(*map(result_of, range(len(calls))))
        except RayTaskError:
            await self.check_alive()  # the other ranks notice a death before Ray does
            raise


@contextlib.contextmanager
def _death_as_trainer_lost() -> Iterator[None]:
    try:
        yield
    except (*DEATHS, ActorUnschedulableError) as error:
        raise TrainerLost(f"Ray says: {first_line(error)}") from None
