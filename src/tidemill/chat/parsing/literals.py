"""Values as models write them: in JSON, in Python's notation or in Gemma's. Nothing is evaluated.

The last two are rewritten as JSON, in one pass. Every function raises `ValueError` for text that it can't read.
"""

import json
import re
from typing import Any

MAX_DEPTH = 64

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON = re.compile(
    r"""(?P<quote>'''|\"\"\"|'|")(?P<string>(?:\\.|[^\\])*?)(?:(?P<closed>(?P=quote))|\\?\Z)"""
    r"|(?P<word>[\w.-]++)(?:\s*+(?P<after>[(=]))?|(?P<trailing>,\s*+(?=[)\]}]))|[()]",
    re.DOTALL,
)
_PYTHON_ESCAPE = re.compile(r'\\(?:x(?P<byte>[0-9a-fA-F]{2})|(?P<json>["\\/bfnrt]|u[0-9a-fA-F]{4})|(?P<other>.))|"')
_GEMMA = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*+"?|(?P<word>[^\s{}\[\],:"<][^{}\[\],:"<]*+)(?P<key>:)?', re.DOTALL
)


def from_json(text: str) -> Any:
    try:
        return checked(json.loads(text, strict=False))  # models do write a line break inside a string
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None


def from_python(text: str) -> Any:
    """A call, `name(key=value)`, becomes `[name, {key: value}]`. Calls need no comma between them."""
    closers: list[str] = []
    calls = 0

    def rewrite(token: re.Match[str]) -> str:
        nonlocal calls
        if token["quote"]:
            return '"' + _PYTHON_ESCAPE.sub(_json_escape, token["string"]) + ('"' if token["closed"] else "")
        if token["after"] == "(":
            if closers:
                raise ValueError("a call can't be an argument")
            closers.append("}]")
            calls += 1
            is_separated = calls == 1 or text[max(0, token.start() - 80) : token.start()].rstrip().endswith(",")
            return f'{"" if is_separated else ","}["{token["word"]}", {{'
        if token["word"]:
            return f'"{token["word"]}":' if token["after"] else _CONSTANTS.get(token["word"], token["word"])
        if token[0] == "(":
            closers.append("]")
            return "["
        return "" if token["trailing"] else closers.pop() if closers else ")"

    return from_json(_PYTHON.sub(rewrite, text))


def from_gemma(text: str) -> Any:
    """Keys have no quotes, and strings lie between two special tokens, with no escapes."""

    def rewrite(token: re.Match[str]) -> str:
        if token["string"] is not None:
            return json.dumps(token["string"], ensure_ascii=False)
        if word := (token["word"] or "").strip():
            return f"{json.dumps(word)}:" if token["key"] else _CONSTANTS.get(word, word)
        return token[0]

    return from_json(_GEMMA.sub(rewrite, text))


def checked(value: Any) -> Any:
    """Refuses what a template or a client would choke on: deep nesting, infinity and half a surrogate pair."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        if not (level := [inner for each in containers for inner in each]):
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            return value
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _json_escape(escape: re.Match[str]) -> str:
    if escape["json"]:
        return escape[0]
    if escape["byte"]:
        return f"\\u00{escape['byte']}"
    return '\\"' if escape[0] == '"' else "'" if escape["other"] == "'" else f"\\{escape[0]}"
