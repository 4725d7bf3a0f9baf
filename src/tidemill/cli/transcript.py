"""An episode in a terminal, turn by turn. What a user or a model wrote is indented, so that it passes for no label."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tidemill.chat.messages import as_json
from tidemill.core.experience import Message
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.terminal import one_line

_ENDINGS = {
    "turns": "The episode has reached its turn limit.",
    "tokens": "The episode has reached workflow.max_episode_tokens.",
    "context": "The episode has filled the context.",
    "time": "The episode has reached workflow.max_episode_s.",
    "replies": "The episode is not over. Add another --reply to go on.",
}


def show_episode(display: Display, rollout: Mapping[str, Any], *, with_prompt: bool) -> None:
    turns = rollout["turns"]
    for number, turn in enumerate(turns, 1):
        is_new_chat = any(message["role"] in ("system", "assistant") for message in turn["messages"])
        if number > 1 and turn["messages"] and not is_new_chat:
            _show_messages(display, turn["messages"], "observation")
        elif number > 1 or with_prompt:
            _show_prompt(display, turn)
        if turn["finish_reason"] or turn["response"]:
            _show_reply(display, turn, f"turn {number}" if turns[1:] or rollout["ending"] == "replies" else "reply")
    _show_messages(display, rollout["final_observation"], "observation")
    if ending := _ENDINGS.get(rollout["ending"]):
        display.say(ending, "yellow")
    if rollout["ending"] not in ("failed", "dropped"):
        _show_text(display, "error", rollout["error"], "red")
        so_far = " so far" if rollout["ending"] == "replies" else ""
        display.say(f"reward{so_far} {number_text(rollout['reward'])}{parts_text(rollout['reward_parts'])}", "bold")


def number_text(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def parts_text(parts: Mapping[str, float]) -> str:
    named = ", ".join(f"{one_line(name, 60)} {number_text(value)}" for name, value in parts.items())
    return f"   ({named})" if named else ""


def _show_prompt(display: Display, turn: Mapping[str, Any]) -> None:
    if turn["prompt"]:
        _show_text(display, f"prompt, {turn['prompt_tokens']:,} tokens", turn["prompt"])
    else:
        _show_messages(display, turn["messages"], "user")


def _show_reply(display: Display, turn: Mapping[str, Any], title: str) -> None:
    cut = ", cut off" if turn["finish_reason"] == "length" else ""
    display.say(f"{title}, {turn['response_tokens']:,} tokens{cut}", "bold green")
    _show_text(display, "thinking", turn["reasoning_content"], "dim")
    _show_text(display, "content", turn["content"])
    for call in turn["tool_calls"]:
        _show_text(display, f"call of {one_line(call['name'], 80)}", as_json(call["arguments"]))
    if turn["turn_reward"] is not None:
        info = f"   info {as_json(turn['info'])}" if turn["info"] else ""
        display.say(f"turn reward {number_text(turn['turn_reward'])}{info}", "cyan")


def _show_messages(display: Display, messages: Sequence[Message], user: str) -> None:
    """`user` is what to call the messages of that role."""
    for message in messages:
        result = f"result of {message['name']}" if message.get("name") else "result"
        label = {"user": user, "tool": result}.get(message["role"], message["role"])
        _show_text(display, one_line(str(label), 80), message["content"] or " ")


def _show_text(display: Display, label: str, text: str, style: str | None = None) -> None:
    if text:
        display.say(f"{label}:", "cyan")
        display.say(textwrap.indent(text.rstrip("\n"), "  "), style)
