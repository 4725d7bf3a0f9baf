"""A run's teacher and auxiliary models, as actors on the driver's node. Ray restarts one that dies."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

import ray

from tidemill.core.errors import RunError, first_line
from tidemill.run.actors.teacher import EmbeddedTeacher, ServerTeacher
from tidemill.run.batches.batch import Divergence
from tidemill.run.config import RunConfig
from tidemill.run.inputs.model_folders import ModelFolders
from tidemill.serving.actors.frozen_model import FrozenModel
from tidemill.serving.actors.remote_model import RemoteModel
from tidemill.serving.actors.shell import start_model
from tidemill.serving.requests import DEATHS, own_errors
from tidemill.serving.weight_sync import Seat
from tidemill.store.meta import BatchMeta


class AuxiliaryModels:
    def __init__(self, config: RunConfig, folders: ModelFolders, seats: Mapping[str, Seat]) -> None:
        """Their processes start."""
        self._actors, self._loading, self._scoring = dict[str, Any](), dict[str, Any](), 0

        def start(section: str, kind: type, *arguments: Any) -> None:
            seat = seats[section]
            arguments = arguments or (folders.others[section], seat.model)
            self._actors[section] = start_model(kind, seat.model, seat.gpus, seat.placement, *arguments)

        if (teacher := config.teacher).url:
            key = os.getenv("TIDEMILL_SERVER_KEY")
            start("teacher", ServerTeacher, teacher, key, folders.model, config.model.context_length)
        elif teacher.name:
            start("teacher", EmbeddedTeacher)
        for label, each in config.auxiliary.items():
            if each.url:
                start(f"auxiliary.{label}", RemoteModel, label, each.name, each.url, os.getenv(each.key_variable or ""))
            else:
                start(f"auxiliary.{label}", FrozenModel)
        self._teacher_place = teacher.url or "embedded"

    def load(self) -> None:
        self._loading = {section: actor.ready.remote() for section, actor in self._actors.items()}

    @property
    def auxiliary(self) -> list[Any]:
        return [actor for section, actor in self._actors.items() if section != "teacher"]

    @property
    def has_teacher(self) -> bool:
        return "teacher" in self._actors

    def states(self) -> list[dict[str, str]]:
        state = "scoring" if self._scoring else "idle"
        return [{"name": "teacher", "place": self._teacher_place, "state": state}] if self.has_teacher else []

    async def until_loaded(self) -> None:
        for section, loading in self._loading.items():
            await _result(section, loading)
        self._loading = {}

    async def score(self, store: str, rows: BatchMeta, *, adds_field: bool) -> list[dict[int, Divergence]]:
        self._scoring += 1
        call = self._actors["teacher"].score_rows.remote(store, rows, adds_field)
        try:
            return await _result("teacher", call)
        except asyncio.CancelledError:
            ray.cancel(call)
            raise
        finally:
            self._scoring -= 1

    def stop(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)


async def _result(section: str, call: Any) -> Any:
    try:
        with own_errors():
            return await call
    except DEATHS as error:
        cause = f"most often for lack of memory. Ray says: {first_line(error)}"
        raise RunError(f"The model of [{section}] has died again and again, {cause}") from None
