import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill.workflows.tool_calls import read_reply

KINDS = {"code": {"type": "string"}, "count": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": {"properties": KINDS}}}]
CALL = ("order", {"code": "7", "count": 7})
AS_JSON = '{"name": "order", "arguments": {"code": "7", "count": 7}}'
AS_XML = "<function=order>\n<parameter=code>\n7\n</parameter>\n<parameter=count>\n7\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("parser", "text", "content", "count"),
    [
        ("hermes", f"One <tool_call>\n{AS_JSON}\n</tool_call>two<tool_call>{AS_JSON}", "One two", 2),
        ("hermes", f"<think><tool_call>{AS_JSON}</tool_call></think>No.", None, 0),
        ("hermes", f" {AS_JSON} ", None, 0),
        ("qwen3_xml", f"Well\n<tool_call>\n{AS_XML}\n</tool_call>", "Well", 1),
        ("json", AS_JSON.replace("arguments", "parameters"), "", 1),
        ("json", f"[{AS_JSON}, {AS_JSON}]", "", 2),
        ("json", '{"name": "Alice", "age": 4}', None, 0),
        ("json", f"<tool_call>{AS_JSON}</tool_call>", "", 1),
    ],
)
def test_calls_are_read_and_other_text_is_left_as_it_is(parser, text, content, count):
    assert read_reply(text, parser, TOOLS) == (text if content is None else content, [CALL] * count, None)


@pytest.mark.parametrize(
    "body",
    ["", "[]", '{"name": 1}', '{"name": "a", "arguments": [1]}', "[" * 100_000]
    + ['{"name": "a", "arguments": {"x": VALUE}}'.replace("VALUE", each) for each in ("NaN", "1e999", '"\\ud800"')],
    ids=lambda body: body[:50],
)
def test_a_malformed_call_is_reported_and_does_not_raise(body):
    reply = read_reply(f"<tool_call>{body}</tool_call>", "hermes", TOOLS)
    assert (reply.calls, reply.error.startswith("The tool call is malformed")) == ([], True)


PIECES = ["<tool_call>", "</tool_call>", "<function=", "<parameter=", "</think>", ">", "order", "count", "{", AS_JSON]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)), st.sampled_from(["hermes", "qwen3_xml", "json"]))
def test_any_text_gives_calls_that_are_json_or_itself(pieces, parser):
    reply = read_reply(text := "".join(pieces), parser, TOOLS)
    assert json.dumps(reply.calls, allow_nan=False) != "[]" or reply.content == text
