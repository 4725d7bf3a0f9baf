"""The actor of a teacher: a stage between runners and trainer, which adds its log-probabilities to the store's rows.

It scores the very ids that the student has sampled, at a temperature of 1.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tidemill.core.errors import InputError
from tidemill.core.imports import import_for_good
from tidemill.run.batches.batch import Divergence
from tidemill.serving.actors.frozen_model import FrozenModel
from tidemill.serving.config import TeacherConfig
from tidemill.store.client import connect
from tidemill.store.meta import BatchMeta

if TYPE_CHECKING:
    from torch import Tensor

    from tidemill.serving.actors.server_client import ServerClient
    from tidemill.trainer.packing import Scored

_PASS_TOKENS = {"cuda": 16_384}
_REQUESTS_AT_ONCE = 64
_LOOK_S = 1.0


class Teacher(ABC):
    _address = ""

    @abstractmethod
    async def _logprobs_of(self, sequences: Sequence[Scored]) -> list[Tensor]: ...

    async def score_rows(self, store: str, rows: BatchMeta, adds_field: bool) -> list[dict[int, Divergence]]:
        """Returns each row's divergence, by turn."""
        from tidemill.run.actors.collate import positions_of
        from tidemill.trainer.packing import Scored

        if store != self._address:
            self._address, self._store = store, connect(store)
        client = self._store
        read = await client.get_columns_async(rows.select(fields=["tokens", "action_mask", "logprobs", "turns"]))
        masks = {place: mask for place, mask in enumerate(read["action_mask"]) if mask.any()}
        sequences = [(read["tokens"][place], mask) for place, mask in masks.items()]
        scores = await self._logprobs_of([Scored(t.long().numpy(), positions_of(t, m), 1.0) for t, m in sequences])
        field = [mask.new_zeros(len(mask)).float() for mask in read["action_mask"]]
        divergences: list[dict[int, Divergence]] = [{} for _ in field]
        for (place, mask), theirs in zip(masks.items(), scores, strict=True):
            field[place][mask] = theirs
            own, turns = read["logprobs"][place][mask], read["turns"][place][mask]
            for turn in turns.unique().tolist():
                its = turns == turn
                divergences[place][turn] = Divergence(
                    int(its.sum()), float((own[its] - theirs[its]).sum()), -float(own[its].sum())
                )
        if adds_field:
            await client.put_async({"teacher_logprobs": field}, metadata=rows, timeout=0)
        return divergences


class EmbeddedTeacher(Teacher, FrozenModel):
    async def _logprobs_of(self, sequences: Sequence[Scored]) -> list[Tensor]:
        from tidemill.trainer.logprobs import sequence_logprobs

        await self.ready()
        budget = _PASS_TOKENS.get(self._model.device.type, 2048)
        return await self._device.call(lambda: sequence_logprobs(self._model, sequences, budget))


class ServerTeacher(Teacher):
    """Once it has answered, a server that goes away is waited for."""

    def __init__(self, config: TeacherConfig, key: str | None, student: Path, context: int | None) -> None:
        self._config, self._key, self._student, self._context = config, key, student, context
        self._has_met = False
        import_for_good("tidemill.model.text")  # while the run is checked

    @cached_property
    def _client(self) -> ServerClient:
        from tidemill.model.text import Tokenizer
        from tidemill.serving.actors.server_client import ServerClient

        assert self._config.url
        return ServerClient(self._config.kind, self._config.url, self._key, Tokenizer(self._student, self._context))

    async def ready(self) -> None:
        from tidemill.serving.actors.server_client import ServerGone

        try:
            await self._meet()
        except ServerGone as error:
            raise InputError(f"teacher.url: {error}") from None

    async def _meet(self) -> None:
        if not self._has_met:
            await self._client.meet(spare_tokens=1)  # vLLM scores only while it samples one more
            self._client.open()
            self._has_met = True

    async def _logprobs_of(self, sequences: Sequence[Scored]) -> list[Tensor]:
        import torch

        from tidemill.serving.actors.server_client import ServerGone

        async def score(sequence: Scored) -> Tensor:
            async with in_flight:
                while True:
                    try:
                        await self._meet()
                        return torch.tensor(await self._client.score(sequence.tokens.tolist()))[sequence.positions - 1]
                    except ServerGone:
                        await asyncio.sleep(_LOOK_S)

        in_flight = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        return await asyncio.gather(*map(score, sequences))
