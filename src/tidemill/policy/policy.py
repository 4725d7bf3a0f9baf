"""What a user's own training loop calls. It checks the arguments, and leaves the work to `LocalModel`."""

import inspect
import itertools
import math
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tidemill.core.errors import InputError, quote
from tidemill.core.experience import Experience, Message
from tidemill.core.seeds import derive_seed
from tidemill.policy import options as checked
from tidemill.policy.local_model import GRADIENT_DROPPED, LocalModel
from tidemill.policy.own_loss import OwnLoss, check_signature, weights_of
from tidemill.policy.prompts import Prompt, read_prompt, read_prompts, read_reply
from tidemill.policy.rollouts import Rollout, Turns, as_list, read_advantages
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.objective import Objective
from tidemill.trainer.samples import PerToken


class Policy:
    """A model that samples and learns in this process, on one device, in a loop of your own.

    `model` is a hub name or a folder. `options` are the other keys of a config's `[model]`, such as `dtype` or
    `lora={"rank": 16}`. `rollout`, `train` and `engine` are dicts of those sections. Bad input raises `TidemillError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        rollout: Mapping[str, Any] | None = None,
        train: Mapping[str, Any] | None = None,
        engine: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._config = checked.read_config(model, options, rollout=rollout, train=train, engine=engine)
        self._train, self._calls = dict(train or {}), itertools.count()
        self._default = Objective(self._config.train, is_weighted=True)
        self._named = {self._config.train.algorithm: self._default} if self._config.train.loss is None else {}
        self._model = LocalModel(_warn)
        weakref.finalize(self, self._model.close)
        self._model.start(self._config)

    def sample(
        self, prompts: Prompt | Iterable[Prompt], *, n: int = 1, seed: int | None = None, **options: Any
    ) -> list[Experience]:
        """`n` completions of each prompt, prompt after prompt, from one batch of the engine.

        A prompt is a chat, text that becomes a user's message, or a task file's row. Put a completion's `message` or
        `response_text` back into its chat to go on from its ids. Without a `seed`, each call draws anew.

        `options` override `[rollout]`: `max_new_tokens`, `temperature` (0 is greedy), `top_p`, `top_k` and `stop`. The
        others are `tools`, `tool_parser`, `chat_template_kwargs`, `apply_chat_template` and `continue_final_message`.
        """
        checked.check_names("sample", options, (*checked.SAMPLING, *checked.CHAT))
        for name, value, least in (("n", n, 1), ("seed", 0 if seed is None else seed, 0)):
            if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
                raise InputError(f"{name} is {quote(value)}. It must be a whole number from {least}.")
        sampling, chats = checked.sampling_options(self._config.rollout, options), read_prompts(prompts, options)
        # The seeds of a run, with this call for its epoch and these prompts for its task file.
        seed, call = (self._config.train.seed, next(self._calls)) if seed is None else (seed, 0)
        tasks = (derive_seed(seed, "train", call, row) for row in range(len(chats)))
        return self._model.sample(chats, [[derive_seed(task, i, 0, 0) for i in range(n)] for task in tasks], sampling)

    def demonstration(self, prompt: Prompt, reply: str | Message, **options: Any) -> Experience:
        """The experience of giving this reply, in the model's own format and with its end token. It has no `logprobs`.

        `reply` is text, or a message that may have `reasoning_content` and `tool_calls`. `options` are those of
        `sample` that shape the prompt.
        """
        checked.check_names("demonstration", options, checked.CHAT)
        chat = read_prompt(prompt, checked.chat_options(options, {}), "the prompt")
        return self._model.demonstrate(chat, read_reply(reply))

    def logprobs(self, experiences: Iterable[Turns], *, reference: bool = False) -> list[Tensor]:
        """For each rollout, the log-probabilities of its trained tokens at its temperature, on the CPU.

        A rollout is an experience, or a list of an episode's. With `reference`, they are the starting model's.
        """
        return self._logprobs(self._model.read(as_list("experiences", experiences)), reference)[0]

    def forward_backward(
        self,
        experiences: Iterable[Turns],
        advantages: Iterable[Any] | None = None,
        *,
        loss: str | OwnLoss | None = None,
    ) -> dict[str, float]:
        """Add a loss's gradient to what the next `optim_step` applies, and return this call's metrics.

        A rollout is an experience, or a list of an episode's. Its advantage is a number, one for each trained token, or
        None to leave it out. In `"sft"`, which is cross-entropy, advantages are weights, and by default 1.

        `loss` is one of the names of `train.algorithm`, and by default the loss that `[train]` describes. It is
        averaged over all its calls since the last step. Or it is your `loss(experiences, logprobs)`, which is added as
        it is. That gets what `logprobs` would return, with a gradient, and returns a scalar, or that and its metrics.

        If it is interrupted, the whole gradient since the last step is dropped.
        """
        try:
            given = as_list("experiences", experiences)
            if callable(loss):
                return self._own_backward(given, advantages, loss)
            return self._named_backward(given, advantages, self._objective(loss))
        except KeyboardInterrupt as interrupt:
            self._model.drop_gradient()
            interrupt.add_note(GRADIENT_DROPPED)
            raise

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clip the gradient, apply it with AdamW, and clear it. One that isn't finite is skipped, with a warning.

        `learning_rate` is for this step, and by default `train.learning_rate`.
        """
        given = self._config.train.learning_rate if learning_rate is None else learning_rate
        rate = checked.validated(TrainerConfig, {"learning_rate": given}).learning_rate
        if is_skipped := not math.isfinite(norm := self._model.step(rate)):
            _warn(f"The gradient of step {self._model.version} is not finite, so the weights are as they were.")
        return {"grad_norm": norm, "learning_rate": rate, "nonfinite_gradient": int(is_skipped)}

    def save(self, folder: str | os.PathLike[str], *, merge: bool | None = None) -> Path:
        """Write what a run's `model/` has: the model or its adapter, and the tokenizer. Returns the folder.

        `merge` overrides `lora.merge`. An earlier save there is renamed, and a folder with other files is refused.
        """
        if not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise InputError(f"The folder to save to is {quote(folder)}. It must be a path.")
        path, lora = Path(folder).expanduser().resolve(), self._config.model.lora
        merges = checked.validated(type(lora), {"merge": lora.merge if merge is None else merge}).merge
        if earlier := self._model.save(path, merges and bool(lora.rank)):
            _warn(f"The earlier model is now in {earlier}. Delete it if you don't need it.")
        return path

    def _objective(self, name: Any) -> Objective:
        if name is None:
            return self._default
        config = checked.config_of_loss(name, self._train, self._config.train)
        return self._named.setdefault(name, Objective(config, is_weighted=True))

    def _logprobs(self, rollouts: list[Rollout], reference: bool) -> tuple[list[Tensor], int]:
        """With the tokens that were computed."""
        found, computed = self._model.score([each for its in rollouts for each in its.samples], as_reference=reference)
        scores = iter(found)
        return [rollout.by_turn([next(scores) for _ in rollout.samples]) for rollout in rollouts], computed

    def _named_backward(self, experiences: list[Any], advantages: Any, objective: Objective) -> dict[str, float]:
        rollouts, name = self._model.read(experiences), quote(objective.config.algorithm)
        is_supervised, instead = objective.algorithm.is_supervised, 'For cross-entropy, set loss="sft".'
        if advantages is None and not is_supervised:
            raise InputError(f"{name} needs advantages. {instead}")
        values = read_advantages(np.ones(len(rollouts)) if advantages is None else advantages, rollouts)
        for index, rollout in enumerate(rollouts):
            if not (is_supervised or rollout.is_sampled or values[index] is None):
                raise InputError(f"experiences[{index}] has no logprobs from a sampler, which {name} needs. {instead}")
        return self._backward(rollouts, values, objective, self._model.version)

    def _own_backward(self, experiences: list[Any], advantages: Any, function: OwnLoss) -> dict[str, float]:
        if advantages is not None:
            raise InputError("advantages are for a named loss. Your function can take them from outside itself.")
        check_signature(function)
        rollouts, version = self._model.read(experiences), self._model.version
        if not rollouts:
            return self._backward([], [], None, version)
        logprobs, computed = self._logprobs(rollouts, reference=False)
        weights, own_metrics = weights_of(function, experiences, logprobs)
        metrics = self._backward(rollouts, weights, None, version)
        return metrics | {"computed_tokens": computed + metrics["computed_tokens"]} | own_metrics

    def _backward(
        self, rollouts: list[Rollout], advantages: Iterable[PerToken | None], objective: Objective | None, version: int
    ) -> dict[str, float]:
        pairs = zip(rollouts, advantages, strict=True)
        samples = [each for its, value in pairs if value is not None for each in its.with_advantage(value, version)]
        return self._model.backward(samples, objective, version)


def _warn(text: str) -> None:
    """At the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("tidemill."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
