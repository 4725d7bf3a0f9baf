"""Episodes that have finished before their group, as bytes for the run's journal. Nothing here is a pickle.

A turn usually begins with the turn before it. Only what it adds is written, so the bytes grow as the episode does.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from tidemill.core.experience import EID, Experience
from tidemill.core.scores import Completion
from tidemill.store.codec.values import decode_values, encode_values

Played = tuple[list[Experience], Completion | None]
"""An episode's turns, and its answer if that is still to be scored."""

WORTH_KEEPING_S = 2.0
"""A quicker episode waits for its group."""

_TENSORS = {"tokens": "int64", "logprobs": "float32", "versions": "int32", "action_mask": "bool"}
_PLAIN = [each.name for each in fields(Experience) if each.name not in (*_TENSORS, "eid", "prompt_text")]


class FinishedEpisode(NamedTuple):
    rollout: int
    versions: tuple[int, int] | None
    """The oldest and the newest policy version of its tokens, if any is known."""
    data: bytes


class FinishedEpisodes:
    """Those of one task: what an earlier attempt has left, and where to send more."""

    def __init__(self, earlier: Mapping[int, bytes], send: Callable[[FinishedEpisode], None]) -> None:
        self._earlier, self._send = earlier, send

    def earlier(self, rollout: int) -> Played | None:
        return decode(self._earlier[rollout], rollout) if rollout in self._earlier else None

    def keep(self, rollout: int, played: Played, seconds: float) -> None:
        """Unless it has ended in an error, or holds more than plain values, such as a folder or an environment."""
        turns, answer = played
        if seconds < WORTH_KEEPING_S or not turns or "error" in turns[-1].info or (answer and answer.folder):
            return
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            self._send(FinishedEpisode(rollout, _version_range(turns), encode(played)))


def encode(played: Played) -> bytes:
    """Raises `ValueError` for what would not come back as it is."""
    turns, answer = played
    records, tokens_before, text_before = [], np.empty(0, np.int64), ""
    for turn in turns:
        arrays = {name: _array(turn, name) for name in _TENSORS}
        tokens, text = arrays["tokens"], turn.prompt_text or ""
        assert tokens is not None
        shared = len(tokens_before) if np.array_equal(tokens[: len(tokens_before)], tokens_before) else 0
        arrays["tokens"], shared_text = tokens[shared:], len(text_before) if text.startswith(text_before) else 0
        records.append(
            {name: getattr(turn, name) for name in _PLAIN}
            | {name: None if array is None else array.tobytes() for name, array in arrays.items()}
            | {"turn": turn.eid.step, "shared": shared, "shared_text": shared_text}
            | {"prompt_text": turn.prompt_text and text[shared_text:]}
        )
        tokens_before, text_before = tokens, text
    return encode_values([[records, answer]])[0]


def decode(data: bytes, rollout: int) -> Played:
    import torch

    ((records, answer),) = decode_values(data, 1)
    turns: list[Experience] = []
    for record in records:
        values: dict[str, Any] = {name: record[name] for name in (*_PLAIN, "prompt_text")}
        for name, dtype in _TENSORS.items():
            values[name] = None if record[name] is None else torch.from_numpy(np.frombuffer(record[name], dtype).copy())
        if record["shared"]:
            values["tokens"] = torch.cat([turns[-1].tokens, values["tokens"]])
        if record["shared_text"]:
            values["prompt_text"] = f"{turns[-1].prompt_text}{values['prompt_text']}"
        turns.append(Experience(**values, eid=EID(run=rollout, step=record["turn"])))
    return turns, answer and Completion(*answer)


def _array(turn: Experience, name: str) -> np.ndarray[Any, Any] | None:
    if (value := getattr(turn, name)) is None and name != "tokens":
        return None
    if (array := np.asarray(value, _TENSORS[name])).ndim != 1:
        raise ValueError(f"{name} is not one sequence")
    return array


def _version_range(turns: list[Experience]) -> tuple[int, int] | None:
    known = np.concatenate([[], *(its[its >= 0] for turn in turns if (its := _array(turn, "versions")) is not None)])
    return (int(known.min()), int(known.max())) if len(known) else None
