"""The driver's handle on the models that a run uses and doesn't train: its teacher, and those of `[auxiliary]`.

They are actors on the driver's node, and Ray restarts one that dies.
"""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

import ray

from tidemill.core.errors import RunError, first_line
from tidemill.run.batches.batch import TeacherScores
from tidemill.run.config import RunConfig
from tidemill.run.inputs.model_folders import ModelFolders
from tidemill.serving.actor_errors import DEATHS, own_errors
from tidemill.serving.actors.shell import Placement, start_model
from tidemill.store.meta import BatchMeta


class AuxiliaryModels:
    def __init__(self, config: RunConfig, folders: ModelFolders, placements: Mapping[str, Placement]) -> None:
        """Starts their processes. Like `placements`, they go by their section of the config."""
        self._actors, self._loading, self._scoring = dict[str, Any](), dict[str, Any](), 0
        self._teacher_location = config.teacher.url or "embedded"

        def start(section: str, reference: str, *arguments: Any) -> None:
            arguments = arguments or (folders.others[section].folder, placements[section].model)
            self._actors[section] = start_model(reference, placements[section], *arguments)

        if (teacher := config.teacher).url:
            key, context = os.getenv("TIDEMILL_SERVER_KEY"), config.model.context_length
            start("teacher", "tidemill.run.actors.teacher:ServerTeacher", teacher, key, folders.model, context)
        elif teacher.name:
            start("teacher", "tidemill.run.actors.teacher:EmbeddedTeacher")
        for label, each in config.auxiliary.items():
            section, key = f"auxiliary.{label}", os.getenv(each.key_variable or "")
            if each.url:
                start(section, "tidemill.serving.actors.remote_model:RemoteModel", label, each.name, each.url, key)
            else:
                start(section, "tidemill.serving.actors.frozen_model:FrozenModel")

    def load(self) -> None:
        self._loading = {section: actor.call.remote("ready") for section, actor in self._actors.items()}

    @property
    def for_workflows(self) -> list[Any]:
        return [actor for section, actor in self._actors.items() if section != "teacher"]

    @property
    def has_teacher(self) -> bool:
        return "teacher" in self._actors

    def states(self) -> list[dict[str, str]]:
        state = "scoring" if self._scoring else "idle"
        return [{"name": "teacher", "place": self._teacher_location, "state": state}] if self.has_teacher else []

    async def until_loaded(self) -> None:
        for section, loading in self._loading.items():
            await _result(section, loading)
        self._loading = {}

    async def score(self, store: str, rows: BatchMeta) -> list[TeacherScores]:
        self._scoring += 1
        call = self._actors["teacher"].call.remote("score_rows", store, rows)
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
