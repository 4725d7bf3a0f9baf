"""The actor of one rank of the trainer. If it is the only one, it has an engine too, on the same copy of the weights.

Several ranks must be called alike, since most of these methods wait for the others. Like its base class, it imports
the model's code only where it is used, to keep that out of the driver and the runners.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from tidemill.core.errors import DeviceError, InputError, RunError, first_line
from tidemill.core.experience import Message
from tidemill.model.config import ModelConfig
from tidemill.run.inputs.prompt_lengths import Size, measure
from tidemill.serving.actors.embedded_model import EmbeddedModel
from tidemill.serving.config import TeacherConfig
from tidemill.store.client import connect
from tidemill.store.meta import BatchMeta
from tidemill.trainer.config import TrainerConfig

if TYPE_CHECKING:
    from tidemill.trainer.ranks import Ranks

_PROBE = "Seven ships left the harbour at dawn, and 3 of them came back before the tide had turned."


class Learner(EmbeddedModel):
    _ranks: Ranks | None = None
    _address = ""

    async def check_models(self, folder: Path, config: ModelConfig, wanted: str, others: Mapping[str, Path]) -> int:
        """`wanted` is the user's `model.device`, which the config's must agree with. Returns the context length."""

        def check() -> int:
            from tidemill.model.device import choose_device
            from tidemill.run.inputs.model_checks import check_models

            if (found := choose_device(wanted).type) != config.device:
                raise DeviceError(f'model.device: in the trainer\'s process, "auto" comes to {found}. Name the device.')
            self._read_description(folder, config)
            check_models(self._tokenizer, folder, config, others)
            return self._tokenizer.context_length

        return await self._device.call(check)

    async def measure(self, chats: Sequence[list[Message]], limit: int) -> list[Size | InputError]:
        """After `check_models`."""
        return await self._device.call(lambda: measure(self._tokenizer, chats, limit))

    async def load_shard(
        self, folder: Path, config: ModelConfig, meeting: Path, rank: int, ranks: int, is_local: bool
    ) -> dict[str, Any]:
        """In place of `load`, for one of several ranks. With `is_local`, they are all on this machine."""

        def load() -> None:
            from tidemill.cluster.runtime.connection import interface_of
            from tidemill.cluster.runtime.private import LOOPBACK
            from tidemill.cluster.state import own_node
            from tidemill.model.language_model import load_model
            from tidemill.trainer.shards import Shards, meet

            if not (folder.is_dir() and meeting.parent.is_dir()):
                mend = "Put both on a file system that the trainer's nodes share."
                raise InputError(f"{socket.gethostname()} can't see {folder} or {meeting.parent}. {mend}")
            if interface := interface_of(LOOPBACK if is_local else own_node().ip):
                for library in ("GLOO", "NCCL"):
                    os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
            self._read_description(folder, config)
            self._model = load_model(folder, config, to_shard=True)
            meet(meeting, rank, ranks, self._model.device)
            self._ranks = Shards(self._model)

        await self._device.call(load)
        return self._facts()

    async def prepare(self, config: TrainerConfig, answer_limit: int, checkpoint: Path | None, version: int) -> None:
        """After `load`: set up the trainer, from a checkpoint if there is one."""

        def prepare() -> None:
            from tidemill.trainer.trainer import Trainer

            self._trainer = Trainer(self._model, config, answer_limit, self._ranks)
            if checkpoint:
                with _reading(checkpoint):
                    self._trainer.optimizer.load(checkpoint)
            self._publish(version)

        await self._device.call(prepare)

    async def take_weights(self, checkpoint: Path) -> None:
        """After `load`, and in place of `prepare`: to sample from a checkpoint, and not train."""

        def take() -> None:
            from tidemill.trainer.optimizer import read_weights, trained_parameters

            with _reading(checkpoint):
                read_weights(checkpoint, trained_parameters(self._model))

        await self._device.call(take)

    async def read_rows(
        self, store: str, step: int, rows: int, max_staleness: int, teacher: TeacherConfig
    ) -> dict[str, float]:
        """Get that many rows of the step for `train`, which then needs nothing more of the store."""

        def read() -> dict[str, float]:
            from tidemill.run.actors.collate import fields_for, samples_of

            if store != self._address:
                self._address, self._store = store, connect(store)
            reader = f"train-{self._trainer.ranks.own_rank}"
            meta = self._store.get_meta(fields_for(teacher), rows, step, reader) if rows else BatchMeta()
            self._samples, staleness = samples_of(self._store.get_columns(meta), step, max_staleness, teacher)
            self._store.ack(meta)
            return staleness

        return await self._device.call(read)

    async def train(self, step: int, learning_rate: float, seed: int) -> dict[str, float]:
        """Its own engine then samples as version `step`."""

        def train() -> dict[str, float]:
            import torch

            samples, self._samples, started = self._samples, [], time.perf_counter()
            if self._has_engine:
                self._device.engine.release_cache()
            try:
                metrics = self._trainer.step(samples, learning_rate, seed)
            except torch.OutOfMemoryError as error:
                raise RunError(f"Out of memory: lower train.micro_batch_tokens. {first_line(error)}") from None
            if samples and not metrics["tokens"]:
                # Nothing was trained. One sequence is enough to keep watch on the sampler.
                metrics["logprob_gap"] = self._trainer.logprob_gap(min(samples, key=lambda each: len(each.tokens)))
            self._publish(step)
            self._device.model_seconds += time.perf_counter() - started
            return metrics

        return await self._device.call(train)

    async def get_model_seconds(self) -> float:
        """How long it has sampled and trained so far."""
        return self._device.model_seconds

    async def get_weights(self, index: int, trained_only: bool) -> tuple[int, Any]:
        """How many parts there are, and from rank 0 a reference to one. Ask for them in order."""

        def read() -> tuple[int, Any]:
            from tidemill.model.weights import Parts

            ranks = self._trainer.ranks
            if not index:
                self._parts = Parts(self._model.module, trained_only=trained_only, whole=ranks.whole)
            part = self._parts.read(index)
            return len(self._parts), None if ranks.own_rank else ray.put(part)

        return await self._device.call(read)

    async def export(self, folder: Path) -> tuple[list[int], list[float], str]:
        """Write the model or its adapter for a server. Returns a probe's tokens, log-probabilities and dtype."""

        def score() -> list[float]:
            import numpy as np

            from tidemill.trainer.packing import Scored

            return self._trainer.logprobs([Scored(np.array(tokens), np.arange(1, len(tokens)), 1.0)])[0][0].tolist()

        tokens = self._tokenizer.encode_text(_PROBE)[: max(2, self._tokenizer.context_length // 2)]
        logprobs = await self._device.call(score)
        await self.save_model(folder, merges=False)
        return tokens, logprobs, self._facts()["dtype"]

    async def save_checkpoint(self, folder: Path) -> None:
        with _writing(folder):
            await self._device.call(lambda: self._trainer.optimizer.save(folder))

    async def save_model(self, folder: Path, merges: bool) -> None:
        def save() -> None:
            from tidemill.model.language_model import load_module

            model, weights = self._model, self._trainer.whole_weights()
            if self._trainer.ranks.own_rank:
                return
            if model.adapter is None:
                model.module.save_pretrained(folder, state_dict=weights)
            else:
                model.adapter.save(place := folder / "adapter" if merges else folder, weights, self._config.name)
                if merges:  # into the base as it is on disk, since ours may have been rounded
                    load_module(self._folder, place).to(model.dtype).save_pretrained(folder)
            self._tokenizer.save(folder)

        with _writing(folder):
            await self._device.call(save)

    def _publish(self, version: int) -> None:
        if self._has_engine:
            self._device.engine.publish(version)


@contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    import torch
    from safetensors import SafetensorError

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(f"{checkpoint} doesn't fit the GPU: raise train.ranks. {first_line(error)}") from None
    except (OSError, SafetensorError, RuntimeError) as error:
        mend = "Delete that folder to go on from the checkpoint before it."
        raise InputError(f"{checkpoint} can't be loaded: {first_line(error)}. {mend}") from None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError) as error:
        mend = "The last checkpoint is whole. Once that is mended, the same command resumes the run."
        raise RunError(f"Writing to {folder.parent} failed: {first_line(error)}. {mend}") from None
