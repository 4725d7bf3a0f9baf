"""Experiences as rows of the store. What the trainer couldn't use is refused here, where its task can still fail."""

import math
from collections.abc import Sequence
from typing import Any

from tidemill.core.errors import InputError
from tidemill.core.experience import Experience
from tidemill.rollout.runner.joining import join

TOKEN_FIELDS = ["tokens", "logprobs", "versions", "action_mask", "temperature"]
"""What the trainer reads of them. Those with an entry for each token cover the ones after the prompt."""
SUMMARY_FIELDS = ["run", "turn", "reward", "prompt", "response", "prompt_tokens", "response_tokens", "finish_reason"]
SUMMARY_FIELDS += ["continues", "ending", "error"]
"""What advantages and the run's record need."""


def to_columns(experiences: Sequence[Experience]) -> dict[str, list[Any]]:
    join(rows := [_row(experience) for experience in experiences])
    return {name: [row[name] for row in rows] for name in rows[0]}


def oldest_versions(columns: dict[str, list[Any]], default: int) -> list[int]:
    """Of each row's sampled tokens: a row is as stale as the oldest of them."""
    sampled = [
        versions[mask & (versions >= 0)]
        for versions, mask in zip(columns["versions"], columns["action_mask"], strict=True)
    ]
    return [int(versions.min()) if len(versions) else default for versions in sampled]


def _row(experience: Experience) -> dict[str, Any]:
    import torch

    tokens = torch.as_tensor(experience.tokens).to(torch.int32)
    if tokens.ndim != 1 or not 1 <= experience.prompt_length <= len(tokens):
        raise InputError("An experience needs one sequence of tokens, and a prompt_length from 1 to its length.")
    length = len(tokens) - experience.prompt_length

    def per_token(name: str, dtype: torch.dtype, default: int | None = None) -> torch.Tensor:
        value = getattr(experience, name)
        if value is None and default is not None:
            return torch.full([length], default, dtype=dtype)
        if value is None or torch.as_tensor(value).shape != (length,):
            raise InputError(f"An experience's {name} needs an entry for each of the {length} tokens after its prompt.")
        return torch.as_tensor(value).to(dtype)

    reward = None if experience.reward is None else float(experience.reward)
    if reward is not None and not math.isfinite(reward):
        raise InputError(f"An experience's reward is {reward}. It must be finite, or None to leave the run out.")
    mask = per_token("action_mask", torch.bool, default=1)
    return {
        "tokens": tokens,
        "logprobs": per_token("logprobs", torch.float32),
        "versions": per_token("versions", torch.int32, default=-1),
        "action_mask": mask,
        "turns": torch.full([length], int(experience.eid.step), dtype=torch.int32),
        "temperature": float(experience.temperature),
        "run": int(experience.eid.run),
        "turn": int(experience.eid.step),
        "reward": reward,
        "prompt": str(experience.prompt_text or ""),
        "response": str(experience.response_text or ""),
        "prompt_tokens": int(experience.prompt_length),
        "response_tokens": int(mask.sum()),
        "finish_reason": str(experience.finish_reason or ""),
        "continues": False,
        "ending": str(experience.info.get("ending", "")),
        "error": str(experience.info.get("error", "")).encode(errors="replace").decode(),
    }
