"""One rank of the trainer. If it is the only one, it has an engine too, on the same copy of the weights.

With several ranks, most of these methods wait for the other ranks, so all must get the same calls.
"""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from safetensors import SafetensorError

from tidemill.cluster.runtime.private import LOOPBACK
from tidemill.cluster.state import own_node
from tidemill.core.errors import DeviceError, InputError, OutOfMemory, RunError, first_line, is_out_of_memory
from tidemill.engine.config import EngineConfig
from tidemill.engine.servers import BACKENDS
from tidemill.engine.servers.backend import Rendezvous, WeightInfo
from tidemill.engine.servers.sender import Bucket, WeightSender, buckets
from tidemill.model.config import ModelConfig
from tidemill.model.device import choose_device
from tidemill.model.language_model import load_model
from tidemill.model.loading.placing import Shard
from tidemill.model.source import Pretrained
from tidemill.model.weights import Buckets
from tidemill.run.actors.collate import FIELDS, collate
from tidemill.run.actors.scored_rows import ScoredRow
from tidemill.run.actors.self_teacher import score_with_contexts
from tidemill.run.batches.assignment import RankAssignment
from tidemill.run.batches.batch import TeacherScores
from tidemill.run.batches.teacher_contexts import RowsToScore
from tidemill.run.inputs.chat_checks import ChatUse, check_chat
from tidemill.run.inputs.model_checks import check_models
from tidemill.run.inputs.prompt_lengths import Chat, Size, measure
from tidemill.run.memory.job import Machine, Measures
from tidemill.run.memory.measuring import measure_job, this_machine
from tidemill.serving.actors.embedded_model import EmbeddedModel
from tidemill.serving.actors.server_process import socket_variables
from tidemill.serving.colocation import RankDevice
from tidemill.serving.probe import ProbeScores
from tidemill.serving.retries import retry
from tidemill.store.client import connect
from tidemill.store.meta import BatchMeta
from tidemill.trainer.checkpoint import Checksums
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.optimizer import read_weights
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.ranks.rank import Rank
from tidemill.trainer.trainer import Trainer

_PROBE = "Seven ships left the harbour at dawn, and 3 of them came back before the tide had turned."
_ONLOAD_ATTEMPTS = 30


class Learner(EmbeddedModel):
    _rank: Rank | None = None
    _store_address = ""
    _is_offloaded = False
    _sender: WeightSender | None = None

    def __init__(self) -> None:
        super().__init__()
        self._interrupt = threading.Event()

    async def check_models(
        self, folder: Path, config: ModelConfig, wanted: str, others: Mapping[str, Pretrained]
    ) -> int:
        """`wanted` is the user's `model.device`, which the config's must agree with. Returns the context length."""

        def check() -> int:
            if (found := choose_device(wanted).type) != config.device:
                raise DeviceError(f'model.device: in the trainer\'s process, "auto" comes to {found}. Name the device.')
            self._configure(folder, config)
            check_models(self._tokenizer, folder, config, others)
            return self._tokenizer.context_length

        return await self._device.call(check)

    async def measure(self, chats: Sequence[Chat], limit: int) -> list[Size | InputError]:
        """Call it after `check_models`."""
        return await self._device.call(lambda: measure(self._tokenizer, chats, limit))

    async def check_chat(self, use: ChatUse) -> list[str]:
        """Call it after `check_models`."""
        return await self._device.call(lambda: check_chat(self._tokenizer, use))

    async def measure_job(
        self, others: Mapping[str, Pretrained], prompts: list[Chat | str]
    ) -> tuple[Measures, Machine]:
        """What an estimate of the memory needs. Call it after `check_models`."""
        given = self._tokenizer, self._folder, self._config.lora.targets, others, prompts
        return await self._device.call(lambda: (measure_job(*given), this_machine(self._config.device)))

    async def load_shard(
        self, folder: Path, config: ModelConfig, rendezvous: Path, rank: int, ranks: int, is_local: bool, offloads: bool
    ) -> dict[str, Any]:
        """In place of `load`, for one of several ranks. With `is_local`, they are all on this machine."""

        def load() -> None:
            from tidemill.trainer.ranks.fsdp import (  # a lone rank would import FSDP in vain
                FsdpRank,
                join_process_group,
            )

            for needed in filter(Path.is_absolute, [folder, Path(config.name), rendezvous.parent]):
                if not needed.is_dir():
                    fix = "Put the model and the run's folder on a file system that the trainer's nodes share."
                    raise InputError(f"{socket.gethostname()} can't see {needed}. {fix}")
            _listen_on(LOOPBACK if is_local else own_node().ip)
            self._configure(folder, config)
            self._model = load_model(folder, config, Shard(rank, ranks), offloads=offloads)
            join_process_group(rendezvous, rank, ranks, self._model.device)
            self._rank = FsdpRank(self._model, offloads=offloads)

        await self._device.call(load)
        return self._info()

    async def prepare(
        self, config: TrainerConfig, checkpoint: Path | None, version: int, teaches: bool = False
    ) -> None:
        """After `load`: set up the trainer, from a checkpoint if there is one. It `teaches` in self-distillation."""

        def prepare() -> None:
            self._trainer = Trainer(self._model, config, self._rank, keeps_reference=teaches)
            if checkpoint:
                with _reading(checkpoint):
                    self._trainer.optimizer.load(checkpoint)
            if self._has_engine and self._model.device.type == "cuda":  # its cache takes what the trainer leaves
                self._trainer.optimizer.reserve()
                self._start_engine(self._model, self._engine_config)
            self._set_version(version)

        await self._device.call(prepare)

    async def load_weights(self, checkpoint: Path) -> None:
        """After `load`, and in place of `prepare`: to sample from a checkpoint without training."""
        with _reading(checkpoint):
            await self._device.call(lambda: read_weights(checkpoint, self._model))

    async def read_rows(self, store: str, assignment: RankAssignment) -> dict[int, dict[int, int]]:
        """Fetch this rank's rows for `train`. Returns the policy versions of their tokens, as `collate` does."""

        def read() -> dict[int, dict[int, int]]:
            rows = BatchMeta.concat(each.rows for each in assignment.rollouts).select(fields=FIELDS)
            self._samples, versions = collate(assignment.rollouts, self._columns(store, rows))
            self._updates = assignment.updates
            return versions

        return await self._device.call(read)

    async def read_rows_to_score(self, store: str, own: RowsToScore) -> None:
        """Apart from `score_rows`, in which the others would wait for ever for a rank that has lost its rows."""
        columns = await self._device.call(lambda: self._columns(store, own.rows.select(fields=ScoredRow._fields)))
        self._to_score = ScoredRow.all_of(columns), own.contexts

    async def score_rows(self) -> list[TeacherScores]:
        """As the teacher of self-distillation. It has the starting weights, since one that learns too can collapse."""

        def score() -> list[TeacherScores]:
            (rows, contexts), started = self._to_score, time.perf_counter()
            if self._has_engine:
                self._device.engine.release_cache()
            with _naming_longest(rows), self._trainer.as_reference():
                scores = score_with_contexts(
                    rows, contexts, self._tokenizer, lambda its: self._trainer.logprobs(its)[0]
                )
            self._device.model_seconds += time.perf_counter() - started
            return scores

        return await self._device.call(score)

    async def train(self, step: int, learning_rate: float) -> dict[str, float]:
        """This rank's own engine then samples as version `step`, unless the metrics have `diverged_at_size`."""

        def train() -> dict[str, float]:
            samples, self._samples, started = self._samples, [], time.perf_counter()
            if self._has_engine:
                self._device.engine.release_cache()
            with _naming_longest(samples), self._trainer.interruptible(self._interrupt):
                metrics = self._trainer.step(samples, self._updates, learning_rate)
            if not self._updates:  # one sequence is enough to keep watch on the sampler
                metrics |= self._trainer.logprob_gap(sorted(samples, key=lambda each: len(each.tokens))[:1])
            elif (size := self._find_divergence(is_thorough=metrics["nonfinite_gradient"] > 0)) is not None:
                metrics["diverged_at_size"] = size
            self._set_version(step)
            self._device.model_seconds += time.perf_counter() - started
            return metrics

        return await self._device.call(train)

    async def find_divergence(self) -> float | None:
        return await self._device.call(lambda: self._find_divergence(is_thorough=True))

    async def interrupt_step(self) -> None:
        self._interrupt.set()

    async def get_model_seconds(self) -> float:
        """How long it has sampled and trained so far."""
        return self._device.model_seconds

    async def get_bucket(self, index: int, trained_only: bool) -> tuple[int, Any]:
        """How many buckets the weights make, and from rank 0 Ray's reference to one. Ask for them in order."""

        def read() -> tuple[int, Any]:
            rank = self._trainer.rank
            if not index:
                self._buckets = Buckets(self._model.module, trained_only=trained_only, gather=rank.gather)
            bucket = self._buckets.read(index)
            return len(self._buckets), None if rank.index else ray.put(bucket)

        return await self._device.call(read)

    async def probe(self) -> ProbeScores:
        """Score the tokens that a server is checked with."""
        probe = self._probe()
        (logprobs,), _ = await self._device.call(lambda: self._trainer.logprobs([probe]))
        return ProbeScores(probe.tokens.tolist(), logprobs.tolist(), self._info()["dtype"])

    async def export(self, folder: Path) -> ProbeScores:
        """Write the model or its adapter for a server, and score the probe."""
        scores = await self.probe()
        await self.save_model(folder, merges=False, for_server=True)
        return scores

    async def begin_broadcast(
        self, config: EngineConfig, servers: Sequence[str], bucket_bytes: int
    ) -> dict[str, Rendezvous]:
        """Every rank gathers the buckets, and rank 0 sends them. It returns where the new servers are to join."""

        def begin() -> dict[str, Rendezvous]:
            self._outgoing = buckets(self._trainer.checkpoint_weights(), bucket_bytes)
            if not (self._sender or self._trainer.rank.index):
                _listen_on(address := own_node().ip)
                by_id = BACKENDS[config.kind].joins_by_nccl_id
                self._sender = WeightSender(self._model.device, address, config.gpus, by_nccl_id=by_id)
            return self._sender.open(servers) if self._sender else {}

        return await self._device.call(begin)

    async def send_bucket(self, servers: Sequence[str]) -> list[WeightInfo]:
        bucket: Bucket = await self._device.call(lambda: next(self._outgoing, []))
        return self._sender.send(servers, bucket) if self._sender and bucket else []

    async def close_channels(self, servers: Sequence[str]) -> None:
        if self._sender:
            self._sender.close(servers)

    async def offload(self) -> RankDevice:
        """Give the GPU's memory to a server, until `onload`."""
        await self._device.call(self._trainer.offload)
        self._is_offloaded, context = True, ray.get_runtime_context()
        return RankDevice(context.get_node_id(), context.get_accelerator_ids()["GPU"], self._info()["dtype"])

    async def onload(self) -> None:
        if not self._is_offloaded:
            return
        try:  # a server that has just died takes a moment to free its memory
            await retry(lambda: self._device.call(self._trainer.onload), _ONLOAD_ATTEMPTS, on=torch.OutOfMemoryError)
        except torch.OutOfMemoryError as error:
            cause = "The trainer no longer fits its GPU, though the server there sleeps"
            raise RunError(f"{cause}. See that nothing else uses that GPU. {first_line(error)}") from None
        self._is_offloaded = False

    async def save_checkpoint(self, folder: Path) -> None:
        """It only begins."""
        self._saving = folder, await self._device.call(lambda: self._trainer.optimizer.begin_save(folder))

    async def until_saved(self) -> Checksums:
        folder, on_disk = self._saving
        with _writing(folder):
            return await asyncio.wrap_future(on_disk)

    async def save_model(self, folder: Path, merges: bool, for_server: bool = False) -> None:
        def save() -> None:
            self._trainer.save_model(folder, self._folder, self._config.name, merges=merges, for_server=for_server)
            if not self._trainer.rank.index:
                self._tokenizer.save(folder)

        with _writing(folder):
            await self._device.call(save)

    def _probe(self) -> TokenSequence:
        tokens = self._tokenizer.encode_text(_PROBE)[: max(2, self._tokenizer.context_length // 2)]
        return TokenSequence(np.array(tokens), np.arange(1, len(tokens)), 1.0)

    def _find_divergence(self, *, is_thorough: bool) -> float | None:
        if self._has_engine and self._model.device.type == "cuda":  # a gradient needs that memory
            self._device.engine.release_cache()
        if (size := self._trainer.find_divergence(self._probe(), is_thorough=is_thorough)) is not None:
            self._device.is_paused = True  # or the tasks that are running would fail for it
        return size

    def _columns(self, store: str, rows: BatchMeta) -> Mapping[str, Any]:
        if store != self._store_address:
            self._store_address, self._store = store, connect(store)
        return self._store.get_columns(rows)

    def _set_version(self, version: int) -> None:
        if self._has_engine:
            self._device.engine.publish(version)


def _listen_on(address: str) -> None:
    for name, value in socket_variables(address).items():
        os.environ.setdefault(name, value)


@contextmanager
def _naming_longest(sequences: Sequence[TokenSequence | ScoredRow]) -> Iterator[None]:
    """If memory runs out, the error has the length of the longest sequence."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(first_line(error), max((len(each.tokens) for each in sequences), default=0)) from None


@contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        fix = "Delete that folder to go on from the checkpoint before it."
        raise InputError(f"{checkpoint} can't be loaded: {first_line(error)}. {fix}") from None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        fix = "The last checkpoint is intact. Once that is fixed, the same command resumes the run."
        raise RunError(f"Writing to {folder.parent} failed: {first_line(error)}. {fix}") from None
