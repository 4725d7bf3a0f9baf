"""The trainer's share of the options of `[train]`."""

from dataclasses import dataclass
from typing import Literal

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Options):
    algorithm: Literal["grpo"] = option("grpo", "The advantage and the loss.")
    learning_rate: float = option(1e-6, "AdamW's peak learning rate.", ge=0)
    schedule: Literal["constant", "linear", "cosine"] = option(
        "constant", "How the learning rate falls after the warm-up. It would reach 0 one step after the last."
    )
    warmup_steps: int = option(0, "Steps over which the learning rate rises to its peak.", ge=0)
    weight_decay: float = option(0.0, "AdamW's weight decay, on matrices only.", ge=0)
    adam_beta1: float = option(0.9, "AdamW's decay of the mean gradient.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "AdamW's decay of the mean squared gradient.", ge=0, lt=1)
    max_grad_norm: float = option(1.0, "The gradient is scaled down to this norm. 0 turns that off.", ge=0)
    clip_low: float = option(0.2, "The importance ratio is clipped below at 1 minus this.", ge=0, le=1)
    clip_high: float = option(0.2, "The importance ratio is clipped above at 1 plus this.", ge=0)
    micro_batch_tokens: int | None = option(
        None,
        "The most tokens in one forward and backward pass, a shared prefix counted once. A longer sequence goes "
        "alone. By default 16,384 on CUDA and otherwise 1,024. Lower it to save memory: the gradient is the same.",
        resumable=True,
        ge=1,
    )
    activation_checkpointing: bool | None = option(
        None,
        "Compute each layer again in the backward pass, to save memory. By default, on CUDA only.",
        resumable=True,
    )
