"""The examples of the README and the docs, as they stand on their pages."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from tests import project

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES.remove(ROOT / "docs/config.md")  # a link, for the configs that earlier releases wrote, which name that path
TUTORIAL = ROOT / "docs/tutorial.md"
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
CODE = re.compile(r'"(\w+\.py):(\w+)"')


def code_blocks(page):
    """Each fenced block's language and text, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def blocks(language):
    """The blocks in one language, each with its page. The tutorial's depend on each other, and have their own test."""
    return [(page, text) for page in PAGES if page != TUTORIAL for kind, text in code_blocks(page) if kind == language]


def defines(code, name):
    return re.search(rf"^(def|class) {name}\b", code, re.MULTILINE)


def cases(examples):
    return [pytest.param(page, text, id=f"{page.stem}-{number}") for number, (page, text) in enumerate(examples)]


def commands():
    lines = [line for _, block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    lines += [line for page in PAGES for line in re.findall(r"`(python [^`]+)`", page.read_text())]
    return list(dict.fromkeys(filter(None, (tuple(shlex.split(line, comments=True)) for line in lines))))


# A setting that names a user's code may stand in a sentence.
CONFIGS = blocks("toml") + [
    (page, setting) for page in PAGES for setting in re.findall(r'`([\w.]+ = "\w+\.py:\w+")`', page.read_text())
]
# These pages' code needs its libraries, or a model that calls tools, and is run by the tests of those.
TESTED_ELSEWHERE = {
    *("train-an-agent", "train-a-command", "use-verifiers", "use-trl-and-openenv", "use-mcp-tools"),
    *("run-code", "use-reasoning-gym"),
}
NAMED = {(page, name) for page, config in CONFIGS for _, name in CODE.findall(config)}
PROGRAMS = [
    (page, code)
    for page, code in blocks("python")
    if page.stem not in TESTED_ELSEWHERE
    and not any(defines(code, name) for its_page, name in NAMED if its_page == page)
]


def whole_config(text):
    """An example's sections, and the least that a run needs beside them. It writes a task file into this folder."""
    config = {
        "model": {"name": MODELS[0], "threads": 1},
        "data": {"train": "train.jsonl"},
        "reward": {"name": "exact_match"},
        "rollout": {"group_size": 2, "max_new_tokens": 4},
        "train": {"steps": 1, "tasks_per_step": 2},
    }
    for section, given in tomllib.loads(text).items():
        config[section] = given if section == "reward" else config.get(section, {}) | given
    if "mixture" in config:
        del config["data"]
    if "auxiliary" in config:
        config["workflow"] = {"environment": "treasure"}
    project.write_lines(Path("train.jsonl"), [{"prompt": "2 + 2?", "question": "2 + 2?", "answer": "4", "secret": 4}])
    return config
