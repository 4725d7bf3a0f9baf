"""What `tidemill check` says of a model's chat format."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tidemill.chat.messages import SAMPLED, ToolCall, assistant_message
from tidemill.chat.options import ChatOptions
from tidemill.chat.turns import EarlierTurn
from tidemill.run.monitor.display import Display

if TYPE_CHECKING:
    from tidemill.model.text import Tokenizer

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "A city's.", "parameters": _PARAMETERS}}
_VALUES: dict[str, Any] = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


def describe_format(tokenizer: Tokenizer, options: ChatOptions) -> str:
    renderer = tokenizer.chat.renderer(options)
    template, (opening, closing, _) = renderer.template, renderer.template.thinking[0]
    calls = f"tool calls as {renderer.format.name}" if renderer.format else "tool calls that can't be read"
    if options.tool_parser:
        calls += " (from workflow.tool_parser)"
    elif not template.has_tools:
        calls += " (the template has none of its own)"
    ends = " or ".join(tokenizer.decode([token], special=True) for token in sorted(tokenizer.end_ids))
    parts = [calls, f"thinking in {opening.strip()} ... {closing}", f"turns end at {ends}"]
    return "; ".join(parts if template.source else ["raw text, with no template", *parts])


def show_round_trip(display: Display, tokenizer: Tokenizer, options: ChatOptions) -> None:
    """A call of the first tool, or of a made-up one, through the same steps as in a run."""
    codec, options = tokenizer.chat, replace(options, tools=options.tools[:1] or [_TOOL])
    renderer, function = codec.renderer(options), options.tools[0]["function"]
    if renderer.format is None:
        return
    properties = (function.get("parameters") or {}).get("properties") or {}
    arguments = {key: _VALUES.get(str(schema.get("type")), "text") for key, schema in properties.items()}
    chat = [{"role": "user", "content": "A question."}]
    reasoning = "Some thinking." if renderer.thinks() else ""
    reply = assistant_message("", reasoning, [ToolCall(function["name"], arguments)], len(chat))

    prompt, tokens = codec.demonstration(chat, reply, options)
    text, message, _ = codec.response(tokens, options, prompt.opening, position=len(chat))
    earlier = EarlierTurn(len(chat), prompt.tokens + tokens, prompt.text, prompt.rendered, prompt.opening, text)
    chat += [message | {SAMPLED: prompt.opening + text}, {"role": "tool", "content": "Its result."}]
    following = codec.prompt(chat, options, earlier).tokens

    display.say("A tool round trip, as the model sees it:", "bold")
    display.say(tokenizer.decode(following, special=True))
    is_extended = following[: len(earlier.tokens)] == earlier.tokens
    cost = "extends the sampled ids" if is_extended else "starts a new sequence, as the template rewrites the call"
    display.say(f"The turn after the result {cost}.\n", "cyan")
