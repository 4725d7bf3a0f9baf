"""What a trial has found: its episodes, its figures and the advice that a run would give. No I/O."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tidemill.core.errors import quote
from tidemill.core.numbers import mean
from tidemill.rollout.results import mean_by_name
from tidemill.run.batches.batch import Group
from tidemill.run.batches.metrics import batch_metrics
from tidemill.run.config.file import sections_of
from tidemill.run.evaluation.accuracy import pass_rates
from tidemill.run.folder.record import recorded_rollouts
from tidemill.run.monitor.advice import signs_in_a_trial
from tidemill.run.trial.plan import Trial
from tidemill.run.trial.play import Played

Report = dict[str, Any]
"""As `--json` prints it."""


def report_of(trial: Trial, played: Played, pass_mark: float) -> Report:
    groups, tasks = played.batch.groups, [_task(played, group) for group in played.batch.groups]
    config = sections_of(trial.inputs.config)
    config["train"]["tasks_per_step"] = sum(not group.status.dropped for group in groups)
    advice = signs_in_a_trial(config, batch_metrics(played.batch), is_sampled=not trial.player.replies)
    if unused := played.unused_replies:
        advice.append(f"The episode has ended with {unused} of the {len(trial.player.replies)} replies unused.")
    advice += _of_rewritten(trial.player.replies, tasks[0]["rollouts"])
    episodes = [each for task, group in zip(tasks, groups, strict=True) if group.status.ok for each in task["rollouts"]]
    figures = _rewards(groups, episodes, pass_mark) | _lengths(groups, episodes) if episodes else {}
    return (
        {"model": played.title, "unfinished_tasks": sum(not group.status.ok for group in groups)}
        | figures
        | {"advice": advice, "tasks": tasks}
    )


def _task(played: Played, group: Group) -> dict[str, Any]:
    rollouts, error = recorded_rollouts(played.batch, group), group.status.message
    if played.lacks_replies and (group.status.ok or group.status.dropped):
        rollouts, error = [each | {"ending": "replies", "error": ""} for each in rollouts], None
    named = {"source": group.source} if group.source else {}
    return named | {"row": group.row, "place": group.place, "error": error, "rollouts": rollouts}


def _of_rewritten(replies: Sequence[str], rollouts: Sequence[dict[str, Any]]) -> list[str]:
    turns = (turn for rollout in rollouts for turn in rollout["turns"] if turn["finish_reason"])
    for typed, turn in zip(replies, turns, strict=False):
        if turn["finish_reason"] == "end" and turn["response"].strip() != typed.strip():
            return [
                f"By its chat template, the model would write {quote(turn['response'])} for {quote(typed)}, so that "
                'is the text that your code gets. For the answer alone, have it take `message`, and read its "content".'
            ]
    return []


def _rewards(groups: Sequence[Group], episodes: Sequence[dict[str, Any]], pass_mark: float) -> dict[str, Any]:
    by_task = [[reward for reward in group.rewards.values() if reward is not None] for group in groups]
    counts = {"rollouts": len(episodes), "unscored_rollouts": len(episodes) - sum(map(len, by_task))}
    if not (scored := [*filter(None, by_task)]):
        return counts
    return counts | {
        "reward": mean(map(mean, scored)),
        "reward_parts": mean_by_name(each["reward_parts"] for each in episodes),
        "pass_rate": pass_rates(scored, pass_mark)[1]._asdict(),
        "groups": len(scored),
        "groups_with_a_pass": sum(max(rewards) >= pass_mark for rewards in scored),
        "groups_with_spread": len(scored) - sum(group.lacks_spread for group in groups),
    }


def _lengths(groups: Sequence[Group], episodes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    turns = [turn for each in episodes for turn in each["turns"]]
    lengths = {
        "turns": [len(each["turns"]) for each in episodes],
        "prompt_tokens": [each["turns"][0]["prompt_tokens"] for each in episodes],
        "response_tokens": [turn["response_tokens"] for turn in turns],
        "sequence_tokens": [turn["length"] for group in groups for turn in group.turns if turn["length"]],
    }
    if not any(lengths["response_tokens"]):  # a server has not counted them
        lengths = {"turns": lengths["turns"]}
    return {
        "truncated": statistics.fmean(turn["finish_reason"] == "length" for turn in turns),
        "endings": dict(Counter(each["ending"] for each in episodes if each["ending"]).most_common()),
    } | {name: {"median": statistics.median(its), "max": max(its)} for name, its in lengths.items()}
