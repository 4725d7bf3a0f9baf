"""The options of `[train]` that concern the trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tidemill.core.options import Options, option

CHUNK_LOGITS = {"cpu": 2**26, "mps": 2**25, "cuda": 2**28}
"""How many logits are made at once: 256 MiB on a CPU, and 1 GiB on CUDA."""

_DEFAULTS = {"clip_low": 0.2, "clip_high": 0.2, "resample_rounds": 0, "overlong_share": 0.0}
_PAPER_DEFAULTS: dict[str, dict[str, float]] = {
    "dapo": {"clip_high": 0.28, "resample_rounds": 3, "overlong_share": 0.2},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4},
}


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Options):
    algorithm: Literal["grpo", "dr_grpo", "rloo", "dapo", "gspo", "distill", "sft"] = option(
        "grpo", "The advantage, the loss and how it is averaged. See [algorithms](algorithms.md)."
    )
    advantage: str | Callable[..., Any] | None = option(
        None, "Your own advantage function, as `file.py:function`. From Python, the function itself."
    )
    loss: str | Callable[..., Any] | None = option(None, "Your own per-token loss, named in the same way.")
    mini_batches: int = option(
        1, "A step's groups are split into this many mini-batches, with an optimiser step for each.", ge=1
    )
    epochs: int = option(1, "Passes over a step's rollouts.", ge=1)
    kl_coefficient: float = option(0.0, "The weight of the KL penalty towards the starting model.", ge=0)
    learning_rate: float = option(1e-6, "AdamW's peak learning rate.", ge=0)
    schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the learning rate falls after the warm-up. It would reach 0 one step after the last."
    )
    warmup_steps: int = option(0, "Steps over which the learning rate rises to its peak.", ge=0)
    weight_decay: float = option(0.0, "AdamW's weight decay, on matrices only.", ge=0)
    adam_beta1: float = option(0.9, "AdamW's decay of the mean gradient.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "AdamW's decay of the mean squared gradient.", ge=0, lt=1)
    max_grad_norm: float = option(1.0, "The gradient is clipped to this norm. 0 turns clipping off.", ge=0)
    clip_low: float | None = option(
        None, "The PPO ratio is clipped below at `1 - clip_low`. By default 0.2, or 0.0003 in `gspo`.", ge=0, le=1
    )
    clip_high: float | None = option(
        None,
        "The PPO ratio is clipped above at `1 + clip_high`. By default 0.2, or 0.28 in `dapo` and 0.0004 in `gspo`.",
        ge=0,
    )
    importance_cap: float = option(
        2.0, "The cap on a token's importance weight: its probability in the trainer over that in the sampler.", ge=1
    )
    resample_rounds: int | None = option(
        None,
        "Rounds of dynamic sampling, which replaces groups whose rewards are all equal. By default 0, or 3 in `dapo`.",
        ge=0,
    )
    overlong_share: float | None = option(
        None,
        "Over this last share of `rollout.max_new_tokens`, a penalty grows from 0 to 1. By default 0, or 0.2 in "
        "`dapo`.",
        ge=0,
        le=1,
    )
    micro_batch_tokens: int | None = option(
        None,
        "The most tokens in one forward and backward pass, a shared prefix counted once. A pass with a sequence of "
        "about that length or more [may have a few more](../how-to/fit-a-large-model.md#what-takes-the-memory). By "
        "default 16,384 on CUDA and otherwise 1,024. Lower it to save memory: the gradient is the same.",
        resumable=True,
        ge=1,
    )
    activation_checkpointing: bool | None = option(
        None,
        "Recompute each layer in the backward pass, to save memory. By default, on CUDA only.",
        resumable=True,
    )
    offload: bool = option(
        False,
        "Keep the float32 weights, the optimiser's state and the reference model in the host's memory, and step the "
        "optimiser on its CPU. With several ranks, the shards and their gradients are there too.",
        resumable=True,
    )
    flex_attention: bool = option(
        False, "On CUDA, use FlexAttention, which is compiled in the first steps.", resumable=True
    )

    def __post_init__(self) -> None:
        for name, default in (_DEFAULTS | _PAPER_DEFAULTS.get(self.algorithm, {})).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)

    def micro_batch_tokens_on(self, device: str) -> int:
        return self.micro_batch_tokens or (16_384 if device == "cuda" else 1024)

    def checkpoints_on(self, device: str) -> bool:
        return device == "cuda" if self.activation_checkpointing is None else self.activation_checkpointing
