"""The trainer's ranks as one thing. They live and die together: if one is lost, every call raises `TrainerLost`.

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
from tidemill.core.experience import Message
from tidemill.run.actors.learner import Learner
from tidemill.run.config import RunConfig
from tidemill.run.folder import durable
from tidemill.run.inputs.prompt_lengths import Size
from tidemill.serving.actors.shell import start_model
from tidemill.serving.requests import DEATHS, own_errors
from tidemill.serving.weight_sync import Exported, Seat
from tidemill.trainer.config import TrainerConfig


class Trainers:
    def __init__(
        self, config: RunConfig, model: Path, seats: Sequence[Seat], shared: Path | None, *, is_local: bool
    ) -> None:
        """`shared` is a folder that all ranks can see. With `is_local`, they are all on this machine."""
        self._config, self._model, self._seats = config, model, seats
        self._shared, self._is_local = shared, is_local
        self._actors: list[Any] = []
        self._meeting: Path | None = None
        self._places: dict[int, str] = {}
        self._awaited: dict[int, str] = {}

    def start(self) -> None:
        """They begin to import what they need."""
        self._actors = [start_model(Learner, seat.model, seat.gpus, seat.placement) for seat in self._seats]
        self._in_turn, self._places, self._awaited = asyncio.Lock(), {}, {}

    async def check_models(self, wanted: str, others: Mapping[str, Path]) -> int:
        """Returns the context length. Like `measure`, it needs no weights."""
        call = self._actors[0].check_models.remote(self._model, self._seats[0].model, wanted, others)
        return (await self._gather("checking", [call]))[0]

    async def measure(self, chats: Sequence[list[Message]], limit: int) -> list[Size | InputError]:
        return (await self._gather("checking", [self._actors[0].measure.remote(chats, limit)]))[0]

    def load(self) -> None:
        """They begin to load the model."""
        model, count = self._seats[0].model, len(self._seats)
        if count == 1:
            self._loading = [self._actors[0].load.remote(self._model, model, self._config.engine)]
            return
        assert self._shared
        self._meeting = durable.scratch_in(self._shared)
        self._loading = [
            actor.load_shard.remote(self._model, model, self._meeting, rank, count, self._is_local)
            for rank, actor in enumerate(self._actors)
        ]

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._meeting:
            self._meeting.unlink(missing_ok=True)

    @property
    def own_engine(self) -> Any:
        """The actor, if it is to sample too."""
        return self._actors[0] if len(self._actors) == 1 and not self._config.engine.apart else None

    def states(self) -> list[dict[str, str]]:
        return [
            {
                "name": f"rank-{rank}",
                "place": self._places.get(rank, "nowhere yet"),
                "state": self._awaited.get(rank, "idle"),
            }
            for rank in range(len(self._actors))
        ]

    async def until_loaded(self) -> dict[str, Any]:
        """Returns how the model runs."""
        self._places = dict(enumerate(await self._each("waiting for a device", "place")))
        return (await self._gather("loading the model", self._loading))[0]

    async def until_lost(self) -> NoReturn:
        with _losing():
            await asyncio.gather(*(actor.linger.remote() for actor in self._actors))
        raise AssertionError("they linger for good")

    async def check(self) -> None:
        with _losing():
            await asyncio.gather(*(actor.place.remote() for actor in self._actors))

    async def prepare(self, checkpoint: Path | None, version: int) -> None:
        train = self._config.train
        options = TrainerConfig(**{each.name: getattr(train, each.name) for each in fields(TrainerConfig)})
        await self._each("loading", "prepare", options, self._config.rollout.max_new_tokens, checkpoint, version)

    async def take_weights(self, checkpoint: Path) -> None:
        await self._each("loading", "take_weights", checkpoint)

    async def read_rows(self, store: str, step: int, rows: int) -> dict[str, float]:
        bound, teacher = self._config.train.max_staleness, self._config.teacher
        return (await self._each("reading rows", "read_rows", store, step, rows, bound, teacher))[0]

    async def train(self, step: int, learning_rate: float, seed: int) -> dict[str, float]:
        return (await self._each("training", "train", step, learning_rate, seed))[0]

    async def model_seconds(self) -> float:
        with _losing():
            return await self._actors[0].get_model_seconds.remote()

    async def weights(self, index: int, trained_only: bool) -> tuple[int, Any]:
        return (await self._each("sending weights", "get_weights", index, trained_only))[0]

    async def export(self, folder: Path) -> Exported:
        return Exported(*(await self._each("writing weights", "export", folder))[0])

    async def save_checkpoint(self, folder: Path) -> None:
        await self._each("saving", "save_checkpoint", folder)

    async def save_model(self, folder: Path) -> None:
        await self._each("saving", "save_model", folder, self._config.model.lora.merge)

    async def _each(self, doing: str, method: str, *arguments: Any) -> list[Any]:
        async def call(actors: list[Any], in_turn: asyncio.Lock) -> list[Any]:
            async with in_turn:
                return await self._gather(doing, [getattr(actor, method).remote(*arguments) for actor in actors])

        return await asyncio.shield(call(self._actors, self._in_turn))

    async def _gather(self, doing: str, calls: list[Any]) -> list[Any]:
        async def of(rank: int) -> Any:
            awaited[rank] = doing
            try:
                return await calls[rank]
            finally:
                awaited.pop(rank, None)

        awaited = self._awaited
        try:
            with _losing(), own_errors():
                return await asyncio.gather(*map(of, range(len(calls))))
        except RayTaskError:
            await self.check()  # the others notice a rank's death before Ray does
            raise


@contextlib.contextmanager
def _losing() -> Iterator[None]:
    try:
        yield
    except (*DEATHS, ActorUnschedulableError) as error:
        raise TrainerLost(f"Ray says: {first_line(error)}") from None
