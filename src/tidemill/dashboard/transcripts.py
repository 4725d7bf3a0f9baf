"""From a task's rows to what the page shows: each rollout's turns, each with what came of it. No I/O.

The page shows exactly this text, so a search of it finds nothing that is hidden.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from tidemill.dashboard.ledger import Failure
from tidemill.dashboard.messages import Message, Row, added_messages, as_text, from_json, reply

_BROKEN = ("failed", "dropped")

Part = Literal["answers", "thinking", "prompts", "observations", "details"]


@dataclass
class Turn:
    number: int
    """From 1."""
    prompt: list[Message]
    """The chat that it starts, or none if it goes on from the turn before."""
    reply: Message | None
    """None if its task broke before anything was sampled."""
    is_cut_off: bool
    reward: float | None
    info: dict[str, str]
    """Each entry as `name=value`, by its name."""
    observations: list[Message] = field(default_factory=list)
    """What followed the reply, but for the results that its calls have."""


@dataclass
class Rollout:
    run: int
    reward: float | None
    reward_parts: dict[str, float]
    advantage: float | None
    tokens: int
    ending: str
    error: str
    turns: list[Turn]

    def texts(self) -> Iterator[tuple[Part, str]]:
        yield "details", self.error
        for turn in self.turns:
            for message in turn.prompt:
                calls = (text for call in message.calls for text in (call.text, call.result or ""))
                yield from (("prompts", text) for text in (message.content, message.thinking, *calls))
            if turn.reply:
                yield from (("thinking", turn.reply.thinking), ("answers", turn.reply.content))
                for call in turn.reply.calls:
                    yield from (("answers", call.text), ("observations", call.result or ""))
            yield from (("observations", each.content) for each in turn.observations)
            yield from (("details", entry) for entry in turn.info.values())


@dataclass
class Group:
    step: int
    split: str
    task: str
    source: str
    row: int
    runs: list[Rollout]
    """Its rollouts. It has none if it has failed in a release that recorded no such task."""
    outcome: str = ""
    """`failed` or `dropped`, if it was."""
    error: str = ""
    prompt: list[Message] = field(default_factory=list)
    """The chat that all its rollouts start with, if they agree."""

    def share(self) -> None:
        """Move what all the rollouts have in common to the group."""
        firsts = [rollout.turns[0] for rollout in self.runs]
        if firsts and all(turn.prompt == firsts[0].prompt for turn in firsts):
            self.prompt = firsts[0].prompt
            for turn in firsts:
                turn.prompt = []
        if self.outcome and len(errors := {rollout.error for rollout in self.runs}) == 1 and "" not in errors:
            self.error = errors.pop()
            for rollout in self.runs:
                rollout.error = ""


def group_of(rows: list[Row], is_raw: bool = False) -> Group:
    """With `is_raw`, the prompts and the replies are the text that the model saw and wrote."""
    rows = sorted(rows, key=lambda row: (row["run"], row["turn"]))
    rollouts = [_rollout(list(its), is_raw) for _, its in groupby(rows, lambda row: row["run"])]
    is_broken = all(each.ending in _BROKEN and each.reward is None for each in rollouts)
    outcome = rollouts[0].ending if is_broken else ""
    first = rows[0]
    return Group(first["step"], first["split"], first["task"], first["source"], first["row"], rollouts, outcome)


def unrecorded_group(failure: Failure) -> Group:
    return Group(
        failure.step, failure.split, failure.task, failure.source, failure.row, [], failure.outcome, failure.error
    )


def _rollout(rows: list[Row], is_raw: bool) -> Rollout:
    # A user's workflow may give any turn a `reward`. If only the last has one, that is the rollout's and no turn's.
    is_own = all(row["turn_reward"] is None for row in rows) and any(row["reward"] is not None for row in rows[:-1])
    turns = [_turn(row, row["reward" if is_own else "turn_reward"], is_raw) for row in rows]
    if not is_raw:
        _join(turns, rows)
    last = {name: value for row in rows for name, value in row.items() if value not in (None, "")}
    return Rollout(
        run=last["run"],
        reward=last.get("reward"),
        reward_parts={name: part for row in rows for name, part in json.loads(row["reward_parts"] or "{}").items()},
        advantage=last.get("advantage"),
        tokens=sum(row["response_tokens"] for row in rows),
        ending=last.get("ending", ""),
        error=last.get("error", ""),
        turns=turns,
    )


def _turn(row: Row, reward: float | None, is_raw: bool) -> Turn:
    is_answered = bool(row["response"] or row["finish_reason"] or row["ending"] not in _BROKEN)
    return Turn(
        number=row["turn"] + 1,
        prompt=[Message("prompt", row["prompt"])] if is_raw and row["prompt"] else added_messages(row),
        reply=None if not is_answered else Message("assistant", row["response"]) if is_raw else reply(row),
        is_cut_off=row["finish_reason"] == "length",
        reward=reward,
        info={name: f"{name}={as_text(value)}" for name, value in json.loads(row["info"] or "{}").items()},
    )


def _join(turns: list[Turn], rows: list[Row]) -> None:
    """Move what each prompt adds to the turn that it answers, and each tool's result to its call."""
    opening = turns[0].prompt
    for earlier, turn, row in zip(turns, turns[1:], rows[1:], strict=False):
        if (added := _follow_up(row, turn.prompt, opening)) is None:
            opening = turn.prompt
        else:
            earlier.observations, turn.prompt = added, []
    for turn, row in zip(turns, rows, strict=True):
        turn.prompt = _with_results(turn.prompt)
        following = turn.observations or from_json(row["final_observation"])
        turn.observations = _with_results([turn.reply, *following])[1:] if turn.reply else following


def _follow_up(row: Row, messages: list[Message], opening: list[Message]) -> list[Message] | None:
    """The messages that follow the previous reply, or None if the turn starts a new chat.

    A template that rewrites earlier turns gives a prompt that does not `continue`, but it still has the chat's opening.
    """
    if row["continues"]:
        return messages
    if not row["messages"]:  # they are from the template's text, which has the whole chat
        replies = [index for index, each in enumerate(messages) if each.role == "assistant"]
        goes_on = replies and messages[: len(opening)] == opening
        return messages[replies[-1] + 1 :] if goes_on else None
    question = next((each.content.strip() for each in reversed(opening) if each.role == "user"), "")
    has_opening = row["prompt"].count(question) > sum(each.content.count(question) for each in messages)
    is_whole = any(each.role in ("system", "assistant") for each in messages)
    return messages if messages[0].role == "tool" or (has_opening and not is_whole) else None


def _with_results(messages: list[Message]) -> list[Message]:
    """Give each result to the call with its id, or else to the first that waits. Returns the other messages."""
    others: list[Message] = []
    for message in messages:
        calls = others[-1].calls if others and message.role == "tool" else []
        if waiting := [call for call in calls if call.result is None]:
            next((call for call in waiting if call.id == message.call_id), waiting[0]).result = message.content
        else:
            others.append(message)
    return others
