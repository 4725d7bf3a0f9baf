"""A batch's metrics. No I/O. A mean of no values is None."""

import json
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tidemill.core import numbers
from tidemill.core.errors import RunError
from tidemill.core.scores import TIMED_OUT
from tidemill.core.warnings import warnings_among
from tidemill.rollout.results import mean_by_name, reward_statistics
from tidemill.run.batches.batch import Batch, Divergence, Group, TrainingRollout
from tidemill.run.folder.record import ledger_entry


def batch_metrics(batch: Batch) -> dict[str, Any]:
    metrics = _group_metrics(batch, batch.groups)
    for source in sorted({group.source for group in batch.groups} - {""}):
        its = [group for group in batch.groups if group.source == source]
        counted = {"tasks": len(its)} if batch.split == "train" else {}
        metrics |= prefixed(f"mixture/{source}", counted | _group_metrics(batch, its))
    metrics |= warning_metrics(batch)
    if batch.split != "train":
        return metrics
    whole: dict[str, Any] = {"replacements": len(batch.replacements), "left_behind": len(batch.left_behind)}
    whole |= {"time_limit": batch.timeout_s, "replaced_runners": batch.replaced_runners}
    whole["restored"] = sum(group.is_restored for group in batch.groups)
    return metrics | prefixed("rollout", whole | _past_the_bound([each for each in batch.kept if each.status.ok]))


def warning_metrics(batch: Batch) -> dict[str, int]:
    """For each warning from a runner, in how many tasks."""
    names = [group.status.metrics[0] for group in batch.groups if group.status.ok]
    return Counter(kind for its in names for kind in warnings_among(its))


def staleness_metrics(
    rollouts: Sequence[TrainingRollout], versions: Mapping[int, Mapping[int, int]], step: int, bound: int
) -> dict[str, float]:
    """`versions` counts each rollout's tokens by policy version. Raises if any token is staler than the bound.

    A token's staleness is 0 if it is from the weights that the step begins with.
    """
    tokens: Counter[int] = Counter()
    for each in rollouts:
        its = {step - 1 - version: count for version, count in versions[each.rollout].items()}
        if its and max(its) > bound:
            raise RunError(
                f"The task {each.group} has a token that is {max(its)} versions old at step {step}, and "
                f"train.max_staleness is {bound}. If its workflow means to use old answers, set their `versions` to "
                "None."
            )
        tokens.update(its)
    mean = statistics.fmean(list(tokens), list(tokens.values())) if tokens else None
    return {} if mean is None else {"staleness": mean, "max_staleness": max(tokens)}


def prefixed(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _group_metrics(batch: Batch, groups: Sequence[Group]) -> dict[str, Any]:
    if batch.split == "sampled":
        return prefixed("eval", _divergence(groups))
    rewards = [reward for group in groups for reward in group.rewards.values() if reward is not None]
    turns, rollouts = [turn for group in groups for turn in group.turns], sum(len(group.rewards) for group in groups)
    outcomes = [ledger_entry(batch, group)["outcome"] for group in groups]
    parts = mean_by_name(group.status.metrics[0] for group in groups if group.status.ok)
    parts = {name: value for name, value in parts.items() if not warnings_among([name])}
    is_scored = batch.needs_rewards or any(turn["reward_parts"] for turn in turns)
    missing = rollouts - len(rewards) if is_scored else 0
    timeouts = _reward_timeouts(groups) if TIMED_OUT in parts else None
    endings = Counter(turn["ending"] for turn in turns if turn["ending"])
    shared = {
        "response_length": _mean([turn["response_tokens"] for turn in turns]),
        "truncated": _mean([turn["finish_reason"] == "length" for turn in turns]),
        "turns": len(turns) / rollouts if rollouts else None,
        "failed_tasks": outcomes.count("failed"),
        "dropped_tasks": outcomes.count("dropped"),
        "retries": sum(group.status.attempts - 1 for group in groups),
        "timeouts": sum(group.status.timeouts for group in groups),
        "interruptions": sum(group.status.interruptions for group in groups),
    } | {f"endings/{name}": count / endings.total() for name, count in sorted(endings.items())}
    if batch.split == "eval":
        # One greedy rollout has no spread, and passes or doesn't.
        named = {f"parts/{name}": value for name, value in parts.items() if name not in reward_statistics([0])}
        means = {"reward": _mean(rewards)}
        if rewards and (unscored := sum(set(group.rewards.values()) <= {None} for group in groups)):
            means["reward_with_unscored"] = _mean(rewards + [min(0, *rewards)] * unscored)
        counts = {"missing_rewards": missing} | ({} if timeouts is None else {"reward_timeouts": timeouts})
        return prefixed("eval", means | counts | shared | named)
    reward = {"mean": _mean(rewards), "std": statistics.pstdev(rewards) if rewards else None, "missing": missing}
    if timeouts is not None:
        reward["timeouts"] = timeouts
    if penalties := [penalty for group in groups for penalty in group.penalties.values()]:
        reward["overlong_penalty"] = _mean(penalties)
    rollout = {
        "groups_without_spread": sum(group.lacks_spread for group in groups),
        "prompt_tokens": sum(turn["prompt_tokens"] for turn in turns),
        "response_tokens": sum(turn["response_tokens"] for turn in turns),
        "came_again": sum(group.left_behind_at is not None for group in groups),
    }
    metrics = prefixed("reward", reward) | prefixed("reward/parts", parts) | prefixed("rollout", rollout | shared)
    return metrics | prefixed("distill", _divergence(groups))


def _past_the_bound(groups: Sequence[Group]) -> dict[str, float | None]:
    """Nothing unless the step has taken what was ready, or a resume has sampled a group again."""
    if all(group.min_version is None and not group.resampled for group in groups):
        return {}
    stale = [group.stale_tokens(range(len(group.turns))) for group in groups]
    sampled = sum(turn["response_tokens"] for group in groups for turn in group.turns)
    return {
        "stale_tokens": sum(stale) / sampled if sampled else None,
        "partly_stale_groups": _mean([*map(bool, stale)]),
        "resampled_groups": _mean([bool(group.resampled) for group in groups]),
    }


def _reward_timeouts(groups: Sequence[Group]) -> int:
    """How many rollouts have reached `reward.timeout_s`."""
    turns = ((group.task, turn) for group in groups for turn in group.turns if turn["reward_parts"])
    return len({(task, turn["run"]) for task, turn in turns if json.loads(turn["reward_parts"]).get(TIMED_OUT)})


def _divergence(groups: Sequence[Group]) -> dict[str, float]:
    def per_token(name: str, parts: list[Divergence]) -> float:
        return sum(getattr(part, name) for part in parts) / sum(part.tokens for part in parts)

    by_turn: dict[int, list[Divergence]] = {}
    for scores in (each for group in groups for each in group.teacher_scores):
        for turn, part in scores.divergences.items():
            by_turn.setdefault(turn, []).append(part)
    every = [part for parts in by_turn.values() for part in parts]
    sampled = sum(len(each.log_ratios) for group in groups for each in group.teacher_scores)
    unscored = {"unscored": share} if sampled and (share := 1 - sum(part.tokens for part in every) / sampled) else {}
    if not every:
        return unscored
    turns = {f"kl/turn_{turn + 1}": per_token("kl", parts) for turn, parts in sorted(by_turn.items())}
    return {"kl": per_token("kl", every), "entropy": per_token("entropy", every)} | turns | unscored


def _mean(values: list[float]) -> float | None:
    return numbers.mean(values) if values else None
