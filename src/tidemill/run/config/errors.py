"""What is wrong with a config, in words that name the key and the fix. No I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import accumulate
from typing import Any

from pydantic_core import ErrorDetails

from tidemill.core.errors import listing, nearest, quote
from tidemill.run.config import LABELLED, OPTIONS, SECTIONS

_HINTS = {
    "[\u2018\u2019\u201c\u201d]": " Use straight quotes.",
    "\xa0": " It has a no-break space: type an ordinary one.",
    r"\\": " Put text with backslashes, such as a Windows path, in single quotes.",
    r"=\s*[A-Za-z]": " Text needs quotes, and true and false are in lower case.",
}


def not_toml(text: str, error: ValueError) -> str:
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    hint = next((hint for sign, hint in _HINTS.items() if re.search(sign, line)), "")
    shown = f"\n    {line.strip()[:200]}" if line.strip() else ""
    return f"not valid TOML: {error}.{hint}{shown}"


def misplaced(name: str, value: Any) -> str:
    if name in SECTIONS:
        first = next(key for key in OPTIONS if key.startswith(f"{name}.")).rpartition(".")[2]
        return f"{name} is a section. Write [{name}], and under it a line such as {first} = ..."
    guess = next((each for each in SECTIONS if each.endswith(f".{name}")), None) or nearest(name, SECTIONS)
    if not isinstance(value, Mapping) or ("." in name and not (guess and nearest(name, [guess, *OPTIONS]) == guess)):
        return _unknown(name)
    return f"no section [{name}]. " + (f"Did you mean [{guess}]?" if guess else f"There are {listing(SECTIONS)}.")


def _unknown(key: str) -> str:
    section, _, name = key.rpartition(".")
    siblings = [each.removeprefix(f"{section}.") for each in OPTIONS if each.startswith(f"{section}.")]
    if elsewhere := [each for each in OPTIONS if each.endswith(f".{name}")]:
        guess = nearest(key, elsewhere) or elsewhere[0]
    elif sibling := nearest(name, siblings):
        guess = f"{section}.{sibling}"
    elif siblings:
        return f"no option {key}. Those of [{section}] are {listing(siblings)}."
    else:
        by_name = {each.rpartition(".")[2]: each for each in OPTIONS}
        guess = nearest(key, OPTIONS) or by_name.get(nearest(name, by_name) or "", "")
    return f"no option {key}. " + (f"Did you mean {guess}?" if guess else f"The sections are {listing(SECTIONS)}.")


def key_at(location: Sequence[int | str]) -> str:
    return next((key for key in accumulate(map(str, location), "{}.{}".format) if key not in SECTIONS), "")


def _invalid_under_label(key: str, error: ErrorDetails) -> str:
    place, inner = ".".join(map(str, error["loc"])), error["loc"][2:]
    if key == "mixture" and len(inner) > 1:
        is_unknown = (own := key_at(inner)) not in OPTIONS
        fault = _unknown(own) if is_unknown else invalid(own, error["input"], {**error, "loc": inner})
        return f"[mixture.{error['loc'][1]}]: {fault}"
    names = listing(each.name for each in fields(LABELLED[key]))
    if not inner or error["type"] in ("unexpected_keyword_argument", "dataclass_type"):
        return f"{place} can't stand there. Write each as [{key}.LABEL], which takes {names}."
    return f"{place} is missing." if error["type"] == "missing" else f"{place}: {error['msg']}."


def invalid(key: str, value: Any, error: ErrorDetails) -> str:
    if key in LABELLED:
        return _invalid_under_label(key, error)
    if key == "reward.parts":
        place = ".".join(map(str, error["loc"][:4]))
        faults = {"missing": "is missing", "unexpected_keyword_argument": "is no option"}
        fault = faults.get(error["type"], f"is {quote(error['input'])}")
        return f"{place} {fault}. Write each part as [reward.parts.LABEL], with a name, and perhaps a weight and args."
    if error["type"] == "missing" or value is None:
        return f"{key} is missing. {OPTIONS[key].metadata['description']}"
    demand = "It should be a path" if error["type"] == "path_type" else error["msg"].replace("Input", "It", 1)
    if len(error["loc"]) > key.count(".") + 1 and isinstance(value, list | dict) and error["input"] is not value:
        return f"{key} has {quote(error['input'])}. {demand}."
    quoted = isinstance(value, str) and error["type"] in ("int_type", "float_type") and value[-1:].isdigit()
    return f"{key} is {quote(value)}. {demand}{', with no quotes' if quoted else ''}."
