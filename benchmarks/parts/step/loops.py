"""Two GRPO loops that need no Ray: Tidemill's engine and trainer, and the plain one that transformers' users write.

As a script it is the plain side of `step.py`. Its argument is the job as JSON, and its result each step's figures.
"""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from parts.harness import Figures, send_result
from torch import Tensor

from tidemill.engine.config import EngineConfig
from tidemill.engine.embedded import Engine
from tidemill.engine.request import Request, Sampling
from tidemill.model.language_model import LanguageModel, load_module
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates


@dataclass(frozen=True)
class Work:
    prompts: list[list[int]]
    group_size: int
    max_new_tokens: int
    end_ids: frozenset[int]
    seed: int = 0
    later_tokens: int = 0
    """What an episode adds after its first turn."""

    @property
    def context_length(self) -> int:
        return max(map(len, self.prompts)) + self.max_new_tokens + self.later_tokens

    @property
    def repeated_prompts(self) -> list[list[int]]:
        return [prompt for prompt in self.prompts for _ in range(self.group_size)]

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        raise NotImplementedError("there are no stop strings")


class Loop:
    """Rewards are random and the learning rate is 0."""

    def __init__(self, work: Work) -> None:
        self.work, self.random = work, np.random.default_rng(work.seed)

    def step(self) -> Figures:
        started = _now()
        completions = self.sample()
        sampled = _now()
        rewards = self.random.random((len(self.work.prompts), self.work.group_size))
        advantages = (rewards - rewards.mean(1, keepdims=True)) / rewards.std(1, ddof=1, keepdims=True)
        figures = self.train(completions, advantages.ravel().tolist())
        times = {"seconds": _now() - started, "seconds_sampling": sampled - started}
        return times | figures | {"prompt_tokens": sum(map(len, self.work.repeated_prompts))}

    def sample(self) -> Any:
        raise NotImplementedError

    def train(self, completions: Any, advantages: list[float]) -> Figures:
        raise NotImplementedError


class TidemillLoop(Loop):
    def __init__(self, work: Work, model: LanguageModel, engine: EngineConfig, trainer: TrainerConfig) -> None:
        super().__init__(work)
        self._engine, self._trainer = Engine(model, work, engine), Trainer(model, trainer)
        self._config = trainer

    def sample(self) -> list[Request]:
        return self.complete(self.work.repeated_prompts)

    def complete(self, prompts: list[list[int]]) -> list[Request]:
        requests = [
            Request(prompt, Sampling(max_new_tokens=self.work.max_new_tokens, seed=int(self.random.integers(2**63))))
            for prompt in prompts
        ]
        for request in requests:
            self._engine.add(request)
        while self._engine.busy:
            self._engine.step()
        return requests

    def train(self, completions: list[Request], advantages: list[float]) -> Figures:
        return self.train_episodes([[completion] for completion in completions], advantages)

    def train_episodes(self, episodes: Sequence[Sequence[Request]], advantages: list[float]) -> Figures:
        """Each turn of an episode extends the one before."""
        samples = []
        for rollout, (turns, advantage) in enumerate(zip(episodes, advantages, strict=True)):
            positions = np.concatenate([np.arange(turn.prompt_length, len(turn.tokens)) for turn in turns])
            logprobs = np.concatenate([turn.logprobs for turn in turns], dtype=np.float32)
            samples.append(Sample(np.array(turns[-1].tokens), positions, 1.0, logprobs, advantage, rollout))
        self._engine.release_cache()
        report = self._trainer.step(
            samples, plan_updates(samples, self._config, self.work.max_new_tokens), learning_rate=0.0
        )
        self._engine.publish(self._engine.version + 1)
        counts = {"response_tokens": report["tokens"], "tokens_through_trainer": report["computed_tokens"]}
        return counts | {key: report[key] for key in ("grad_norm", "logprob_gap")}

    @property
    def tokens_through_engine(self) -> int:
        """In all steps so far."""
        return self._engine.computed_tokens


class PlainLoop(Loop):
    """`generate`, and padded micro-batches that make logits for the completions alone. All weights are in `dtype`."""

    def __init__(self, work: Work, module: Any, dtype: torch.dtype, micro_batch: int) -> None:
        super().__init__(work)
        torch.manual_seed(work.seed)
        self._module, self._micro_batch = module.to(dtype).eval(), micro_batch
        self._adam = torch.optim.AdamW(module.parameters(), lr=0.0, fused=True)
        self._width = width = max(map(len, work.prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in work.repeated_prompts]
        self._prompts = torch.tensor(padded, device=module.device)
        self._end_ids = torch.tensor(sorted(work.end_ids), device=module.device)

    def sample(self) -> Tensor:
        return self._module.generate(
            input_ids=self._prompts.clamp(min=0),
            attention_mask=self._prompts >= 0,
            do_sample=True,
            top_k=0,
            max_new_tokens=self.work.max_new_tokens,
            eos_token_id=sorted(self.work.end_ids),
            pad_token_id=0,
        )

    def train(self, completions: Tensor, advantages: list[float]) -> Figures:
        ends = torch.isin(completions[:, self._width :], self._end_ids).long()
        trained = ends.cumsum(1) - ends == 0
        weights = (
            trained * completions.new_tensor(advantages, dtype=torch.float32)[:, None] / trained.sum(1, keepdim=True)
        )
        whole = completions, torch.cat([self._prompts >= 0, trained], dim=1), weights / len(completions)
        for tokens, mask, weight in zip(*(each.split(self._micro_batch) for each in whole), strict=True):
            logits = self._module(
                input_ids=tokens[:, :-1],
                attention_mask=mask[:, :-1],
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, :-1],
                logits_to_keep=weight.shape[1],
                use_cache=False,
            ).logits
            logprobs = logits.float().log_softmax(-1).gather(2, tokens[:, self._width :, None])[..., 0]
            (-(logprobs - logprobs.detach()).exp() * weight).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(self._module.parameters(), 1.0)
        self._adam.step()
        self._adam.zero_grad()
        return {"response_tokens": int(trained.sum()), "grad_norm": float(norm)}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    job = json.loads(sys.argv[1])
    work = Work(**job["work"] | {"end_ids": frozenset(job["work"]["end_ids"])})
    loop = PlainLoop(work, load_module(Path(job["model"])), torch.float32, job["micro_batch"])
    send_result([loop.step() for _ in range(job["steps"])])


if __name__ == "__main__":
    main()
