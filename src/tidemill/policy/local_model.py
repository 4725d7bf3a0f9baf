"""The model behind a `Policy`: an embedded engine and a trainer on one copy of the weights, for callers that wait.

All work on the weights is on the device's thread, so neither Ctrl-C nor the caller's `torch.no_grad` reaches it. An
interrupted caller returns at once. Passes then end after their micro-batch, and a step or a save is finished.
"""

import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from tidemill.core.errors import InputError, OutOfMemory, RunError, first_line, is_out_of_memory
from tidemill.core.experience import Experience, Message
from tidemill.core.process.waiting import interruptible_result
from tidemill.model.language_model import LanguageModel, load_model
from tidemill.model.source import Pretrained
from tidemill.policy.destination import write_model
from tidemill.policy.prompts import Chat, ChatChecks, errors_at
from tidemill.policy.replies import Replies
from tidemill.policy.rollouts import Rollout, read_rollouts
from tidemill.run.config import RunConfig
from tidemill.run.divergence import blown_up
from tidemill.run.folder.base_model import check_base_of_adapter
from tidemill.run.inputs.model_checks import check_models
from tidemill.run.inputs.model_folders import fetch_weights, find_model_folders, with_adapter_folders
from tidemill.serving.actors.completions import Completions
from tidemill.serving.actors.embedded_model import EmbeddedModel
from tidemill.trainer.accumulation import Accumulation
from tidemill.trainer.objective import Objective
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.ranks.rank import ForwardPass, Rank
from tidemill.trainer.samples import PerToken, Sample
from tidemill.trainer.trainer import Trainer

Result = TypeVar("Result")

GRADIENT_DROPPED = "The gradient since the last optim_step has been dropped."
_TO_LOAD = 'Set lora={"rank": 16}, dtype="bfloat16" or train.offload'
_TO_TRAIN = "Lower train.micro_batch_tokens, or set train.activation_checkpointing or train.offload"


class _StoppableRank(Rank):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self.stop = threading.Event()

    def forward(self, sequences: Sequence[TokenSequence], budget: int) -> Iterator[ForwardPass]:
        for each in super().forward(sequences, budget):
            yield each
            if self.stop.is_set():
                raise CancelledError


class LocalModel(EmbeddedModel):
    """Call `start` before anything else. Any thread may then call it."""

    _source: Pretrained

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._device.exits_if_broken = False  # the process is the user's
        self._warn, self._replies, self._chats_lock = warn, Replies(), threading.RLock()

    def start(self, config: RunConfig) -> None:
        folders = find_model_folders(config)
        self._source, model = folders.model, with_adapter_folders(config, folders).model

        def check() -> None:
            self._configure(self._source.folder, model)
            check_models(self._tokenizer, self._folder, model, {})
            self._checks = ChatChecks(self._tokenizer)

        def load() -> None:
            loaded = load_model(self._folder, model, offloads=config.train.offload)
            self._rank = _StoppableRank(loaded)
            self._trainer = Trainer(loaded, config.train, self._rank, keeps_reference=True)
            self._accumulation = Accumulation(self._trainer, config.rollout.max_new_tokens)
            if loaded.device.type == "cuda":  # the cache takes what the trainer leaves
                self._trainer.optimizer.reserve()
            self._start_engine(loaded, config.engine)

        self._do(check)
        fetch_weights(config, folders)
        check_base_of_adapter(self._source)
        self._do(load, _TO_LOAD)
        if reason := self._model.plain_reason:
            self._warn(f"This model takes the plain path, which is much slower, because {reason}.")
        for notice in self._model.acceleration.notices:
            self._warn(notice)

    def close(self) -> None:
        self._device.close()

    @property
    def version(self) -> int:
        return self._device.engine.version

    def sample(self, chats: Sequence[Chat], seeds: Sequence[list[int]], options: Mapping[str, Any]) -> list[Experience]:
        """A completion for each of a chat's seeds. The engine gets all the requests at once."""
        asked = []
        for chat, its_seeds in zip(chats, seeds, strict=True):
            with self._chats_lock, errors_at(chat.place):
                self._check(chat)
                restored, earlier = self._replies.restore(chat.messages)
                prompt = self._tokenizer.chat.prompt(restored, chat.options, earlier)
                group = Completions(
                    self._tokenizer, prompt, chat.options, len(restored), n=len(its_seeds), seeds=its_seeds, **options
                )
                group.requests[0].max_length(self._tokenizer.context_length)
            asked += [(request, group, chat.messages, restored) for request in group.requests]
        with self._device.completing([request for request, *_ in asked]) as futures:
            for future in futures:
                interruptible_result(future)
        experiences = []
        with self._chats_lock:
            for request, group, messages, restored in asked:
                experiences.append(group.experience(request))
                self._replies.remember(messages, restored, experiences[-1])
        return experiences

    def demonstrate(self, chat: Chat, reply: Message) -> Experience:
        with self._chats_lock, errors_at(chat.place):
            self._check(chat, reply)
            restored, earlier = self._replies.restore(chat.messages)
            experience = self._demonstrated(restored, reply, chat.options, earlier)
            experience.logprobs = None  # a loss that needs a sampler's would take the zeros for them
            self._replies.remember(chat.messages, restored, experience, reply)
        return experience

    def read(self, experiences: Sequence[Any]) -> list[Rollout]:
        return read_rollouts(experiences, self._model.vocab_size, self._tokenizer.context_length)

    def score(self, samples: Sequence[Sample], *, as_reference: bool) -> tuple[list[PerToken], int]:
        """As `Trainer.logprobs`."""

        def score() -> tuple[list[PerToken], int]:
            with self._trainer.as_reference() if as_reference else nullcontext():
                return self._trainer.logprobs(samples)

        return self._do_passes(score)

    def backward(self, samples: Sequence[Sample], objective: Objective | None, version: int) -> dict[str, float]:
        """With no objective, the advantages are the weights of a sum. The samples are meant for that `version`."""

        def backward() -> dict[str, float]:
            if version != self.version:
                raise InputError("optim_step was called during forward_backward, whose gradient is of earlier weights.")
            try:
                if objective:
                    return self._accumulation.add(samples, objective)
                return self._accumulation.add_weighted_sum(samples)
            except Exception as error:
                self._accumulation.clear()
                error.add_note(GRADIENT_DROPPED)
                raise

        return self._do_passes(backward)

    def drop_gradient(self) -> None:
        """It doesn't wait."""
        self._device.submit(self._accumulation.clear)

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm."""

        def step() -> float:
            if self._accumulation.is_empty:
                raise InputError("optim_step has no gradient to apply. Call forward_backward first.")
            self._device.engine.publish(self.version + 1)  # no request advances before this has ended
            return self._accumulation.step(learning_rate)

        return self._do(step)

    def save(self, folder: Path, merges: bool) -> Path | None:
        """As `write_model`."""

        def write(place: Path) -> None:
            if (size := self._trainer.find_divergence(None)) is not None:
                raise RunError(f"{blown_up(self.version, size)} Nothing has been saved.")
            self._trainer.save_model(place, self._folder, self._config.name, merges=merges)
            self._tokenizer.save(place)

        return self._do(lambda: write_model(folder, self._source, self.version, merges, write))

    def _check(self, chat: Chat, reply: Message | None = None) -> None:
        for warning in self._checks.warnings(chat, reply):
            self._warn(warning)

    def _do_passes(self, work: Callable[[], Result]) -> Result:
        stop = threading.Event()

        def with_room() -> Result:
            self._rank.stop = stop
            self._device.engine.release_cache()
            return work()

        try:
            return self._do(with_room)
        finally:
            stop.set()

    def _do(self, work: Callable[[], Result], fix: str = _TO_TRAIN) -> Result:
        try:
            return interruptible_result(self._device.submit(work))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # which hold the failed pass's tensors
            said = [f"The policy has run out of memory. {fix}.", *getattr(error, "__notes__", ()), first_line(error)]
            raise OutOfMemory(" ".join(said)) from None
