"""Experiences as rows of the store. What the trainer couldn't use is refused here, where its task can still fail.

Each turn is a row. Turns that extend one another are joined into one sequence, so that a rollout's cost is linear in
its tokens. The last row of a sequence has all its tokens, with only the sampled ones in the mask, and the others have
none. A row that continues another keeps only the new part of its prompt.
"""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tidemill.chat.messages import as_json, normalized
from tidemill.core.errors import InputError
from tidemill.core.experience import EID, Experience
from tidemill.core.numbers import as_float
from tidemill.core.scores import finite_number
from tidemill.core.text_files import encodable
from tidemill.core.warnings import warnings_among

Row = dict[str, Any]

SUMMARY_FIELDS = ["run", "turn", "reward", "prompt", "response", "prompt_tokens", "response_tokens", "finish_reason"]
SUMMARY_FIELDS += ["message", "continues", "ending", "error", "length"]
SUMMARY_FIELDS += ["messages", "final_observation", "turn_reward", "info", "reward_parts", "feedback"]
"""The fields that the advantages and the run's record need."""

# The fields with an entry for each token, and that entry for the tokens between two turns, which were not sampled.
_FILL = {"logprobs": 0.0, "versions": -1, "action_mask": False, "turns": -1}
# No context bounds a final observation, or feedback.
_LONGEST_OBSERVATION = 100_000


def to_columns(experiences: Sequence[Experience]) -> dict[str, list[Any]]:
    rows = [_row(experience) for experience in experiences]
    for sequence in _sequences(rows):
        if len(sequence) > 1:
            _join(sequence)
    return {name: [row[name] for row in rows] for name in rows[0]} | {"length": [len(row["tokens"]) for row in rows]}


def summaries(experiences: Sequence[Experience]) -> list[Row]:
    """The summary fields of each turn, as the store would give them."""
    columns = to_columns(experiences) if experiences else {}
    return [{name: columns[name][index] for name in SUMMARY_FIELDS} for index in range(len(experiences))]


def unscored_summaries(sampled: Iterable[tuple[int, Experience]]) -> list[Row]:
    """Of the completions that a failed call had sampled, each with its rollout."""
    turns: dict[int, list[Experience]] = defaultdict(list)
    for rollout, each in sampled:
        turns[rollout].append(replace(each, reward=None, eid=EID(run=rollout, step=len(turns[rollout]))))
    with contextlib.suppress(Exception):  # the workflow may have changed them in any way
        return summaries([each for rollout in sorted(turns) for each in turns[rollout]])
    return []


def messages_json(messages: Any, longest: int | None = None) -> str:
    """Empty if there are none, or if a model of the user's own takes something else for a chat."""
    try:
        chat = [each | {"content": each["content"][:longest]} for each in map(normalized, messages or ())]
    except (ValueError, TypeError):
        return ""
    return _json(chat)


def oldest_versions(columns: dict[str, list[Any]], default: int) -> list[int]:
    """Each row's policy version, which is that of its oldest sampled token."""
    sampled = [
        versions[mask & (versions >= 0)]
        for versions, mask in zip(columns["versions"], columns["action_mask"], strict=True)
    ]
    return [int(versions.min()) if len(versions) else default for versions in sampled]


def _row(experience: Experience) -> Row:
    import torch  # the driver imports this module for the fields' names

    tokens = torch.as_tensor(experience.tokens, dtype=torch.int32)
    if tokens.ndim != 1 or not 1 <= experience.prompt_length <= len(tokens):
        raise InputError("An experience needs one sequence of tokens, and a prompt_length from 1 to its length.")
    length = len(tokens) - experience.prompt_length

    def per_token(name: str, dtype: torch.dtype, default: int | None = None) -> torch.Tensor:
        value = getattr(experience, name)
        if value is None and default is not None:
            return torch.full([length], default, dtype=dtype)
        if value is None or (tensor := torch.as_tensor(value, dtype=dtype)).shape != (length,):
            raise InputError(f"An experience's {name} needs an entry for each of the {length} tokens after its prompt.")
        return tensor

    reward = None if experience.reward is None else as_float(experience.reward)
    if reward is not None and not math.isfinite(reward):
        raise InputError(f"An experience's reward is {reward}. It must be finite, or None to leave the rollout out.")
    mask, info = per_token("action_mask", torch.bool, default=1), experience.info
    parts = {str(name): finite_number(value) for name, value in (experience.metrics or {}).items()}
    return {
        "tokens": tokens,
        "logprobs": per_token("logprobs", torch.float32),
        "versions": per_token("versions", torch.int32, default=-1),
        "action_mask": mask,
        "turns": torch.full([length], int(experience.eid.step), dtype=torch.int32),
        "temperature": float(experience.temperature),
        "allowed": list(experience._allowed),
        "run": int(experience.eid.run),
        "turn": int(experience.eid.step),
        "reward": reward,
        "prompt": str(experience.prompt_text or ""),
        "response": str(experience.response_text or ""),
        "message": _message(experience),
        "prompt_tokens": int(experience.prompt_length),
        "response_tokens": int(mask.sum()),
        "finish_reason": str(experience.finish_reason or ""),
        "continues": False,
        "ending": str(info.get("ending", "")),
        "error": encodable(str(info.get("error", ""))),
        "messages": messages_json(experience._added_messages),
        "final_observation": messages_json(info.get("final_observation"), _LONGEST_OBSERVATION),
        "turn_reward": finite_number(info.get("turn_reward")),
        "info": _json(info.get("step_info")),
        "feedback": encodable(str(info.get("feedback") or "")[:_LONGEST_OBSERVATION]),
        "reward_parts": _json({k: v for k, v in parts.items() if v is not None and not warnings_among([k])}),
    }


def _json(value: Any) -> str:
    return encodable(as_json(value)) if value else ""


def _message(experience: Experience) -> str:
    """The reply's parts as JSON. Empty if it is all content."""
    parts = {name: value for name, value in (experience.message or {}).items() if name != "role" and value}
    is_plain = not experience.message or parts == {"content": experience.response_text}
    return "" if is_plain else json.dumps({"content": ""} | parts, default=str)


def _sequences(rows: Sequence[Row]) -> list[list[Row]]:
    """Groups each rollout's rows into lists in which every turn extends the one before."""
    by_rollout: dict[int, list[list[Row]]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["turn"]):
        sequences = by_rollout[row["run"]]
        if sequence := next((each for each in reversed(sequences) if _extends(row, each[-1])), None):
            sequence.append(row)
        else:
            sequences.append([row])
    return [sequence for sequences in by_rollout.values() for sequence in sequences]


def _extends(row: Row, earlier: Row) -> bool:
    length = len(earlier["tokens"])
    fits = length <= row["prompt_tokens"] and row["temperature"] == earlier["temperature"]
    return fits and row["tokens"][:length].equal(earlier["tokens"])


def _join(sequence: list[Row]) -> None:
    """Moves the tokens of all the rows to the last one, in place."""
    offset, tokens = sequence[0]["prompt_tokens"], sequence[-1]["tokens"]
    joined = {name: sequence[0][name].new_full([len(tokens) - offset], fill) for name, fill in _FILL.items()}
    joined["allowed"] = [each for row in sequence for each in row["allowed"]]
    earlier_tokens, earlier_text = 0, ""
    for row in sequence:
        start, end, text = row["prompt_tokens"], len(row["tokens"]), row["prompt"] + row["response"]
        for name in _FILL:
            joined[name][start - offset : end - offset] = row[name]
        row |= {name: row[name].new_empty(0) for name in ("tokens", *_FILL)}
        row |= {"prompt_tokens": start - earlier_tokens, "continues": earlier_tokens > 0, "allowed": []}
        row["prompt"] = row["prompt"].removeprefix(earlier_text)
        earlier_tokens, earlier_text = end, text
    sequence[-1] |= joined | {"tokens": tokens}
