"""From a step's rows in the store to what the trainer learns from."""

from typing import Any

import torch

from tidemill.core.errors import RunError
from tidemill.model.layout import Indices
from tidemill.rollout.runner.rows import TOKEN_FIELDS
from tidemill.serving.config import TeacherConfig
from tidemill.trainer.samples import Sample

_FIELDS = ["episode", "turn", "advantage", *TOKEN_FIELDS]


def fields_for(teacher: TeacherConfig) -> list[str]:
    return [*_FIELDS, "teacher_logprobs"] if teacher.name else _FIELDS


def positions_of(tokens: torch.Tensor, mask: torch.Tensor) -> Indices:
    """Of the trained tokens. The mask covers those after the prompt."""
    return (mask.nonzero()[:, 0] + len(tokens) - len(mask)).numpy()


def samples_of(
    columns: dict[str, Any], step: int, max_staleness: int, teacher: TeacherConfig
) -> tuple[list[Sample], dict[str, float]]:
    """And the metrics of their tokens' age. That is 0 for one from the weights that the step begins with."""
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    samples, ages = [], [torch.zeros(0)]
    # The store's order is that in which the runners happened to finish, and must not reach the sums.
    for row in sorted(rows, key=lambda row: (row["episode"], row["turn"])):
        run, advantage, tokens, mask = row["episode"], row["advantage"], row["tokens"], row["action_mask"]
        sampled, task = row["logprobs"][mask].numpy(), run.rpartition("/")[0]
        if teacher.name:
            taught = row["teacher_logprobs"][mask].numpy() - sampled
            advantage = teacher.kl_coef * taught + teacher.reward_weight * (advantage or 0.0)
        if advantage is None or not len(sampled):
            continue
        positions = positions_of(tokens, mask)
        samples.append(Sample(tokens.long().numpy(), positions, row["temperature"], sampled, advantage, run, task))
        ages.append(step - 1 - row["versions"][mask & (row["versions"] >= 0)])
        if len(ages[-1]) and (age := int(ages[-1].max())) > max_staleness:
            raise RunError(
                f"The task {task} has a token that is {age} versions old at step {step}, and train.max_staleness is "
                f"{max_staleness}. If its workflow means to use old answers, set their `versions` to None."
            )
    known = torch.cat(ages)
    return samples, {"staleness": float(known.mean()), "max_staleness": int(known.max())} if len(known) else {}
