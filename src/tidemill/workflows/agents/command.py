"""An agent that is a command: what it is given, when it is ended, and what its output means."""

import asyncio
import contextlib
import json
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from tidemill.cluster.runtime import reaper
from tidemill.core.errors import InputError, quote
from tidemill.core.process.waiting import in_thread
from tidemill.core.scores import Score, read_score
from tidemill.data.memory_rows import as_json_value
from tidemill.workflows.agents.program import Program, checked_command, inherited_variables
from tidemill.workflows.episode import Episode, LimitReached

ASKING_S, FINISHING_S = 3.0, 60.0
"""How long after its last turn has been refused a command may go on asking, and go on at all."""

_CREDENTIAL = re.compile(r"(?=.*(OPENAI|ANTHROPIC|CLAUDE|CODEX)).*(_KEY|_TOKEN|_SECRET|_HEADERS)$")


class CommandFailed(Exception):
    """Like an error in an agent's code, and unlike a `TidemillError`, this ends only its own episode."""

    # The message has the program's own report, which our frames would only bury.
    __traceback__ = property(lambda _: None, lambda *_: None)


def as_json(value: Any) -> bytes:
    """Strict JSON, which any language reads: NaN is null, bytes are in Base64, and dates in ISO 8601."""
    return msgspec.json.encode(value, enc_hook=as_json_value) + b"\n"


@contextlib.asynccontextmanager
async def fresh_folder() -> AsyncIterator[Path]:
    """It is in another of its own, which goes with it."""
    outer = Path(tempfile.mkdtemp(dir=reaper.scratch_folder()))
    try:
        (folder := outer / "work").mkdir()
        yield folder
    finally:
        await in_thread(reaper.remove, outer)


async def run_command(command: str | list[str], row: Mapping[str, Any], url: str, key: str, folder: Path) -> str:
    """Returns its output. However this ends, the command and its children are gone by then."""
    (file := folder.with_name("row.json")).write_bytes(as_json(row))
    inherited = {name: value for name, value in inherited_variables().items() if not _CREDENTIAL.match(name)}
    variables = {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # it would send the key and the conversation to OpenAI
        **inherited,
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
        "TIDEMILL_ROW_FILE": str(file),
        "PWD": str(folder),
    }
    with file.open("rb") as stdin:
        program = Program(checked_command(command, "workflow.command"), variables, stdin.fileno(), folder)
    try:
        ended = await program.wait()
    finally:
        program.end()
        await program.wait()
    if ended.status:
        raise CommandFailed(f"The command {ended.described()}")
    return ended.stdout.strip()


async def raise_if_overstaying(episode: Episode) -> None:
    """Raises `LimitReached` once the episode has no turns or tokens left, and a command has had its time to finish."""
    refused, loop = asyncio.Event(), asyncio.get_running_loop()
    episode.on_refusal = lambda: loop.call_soon_threadsafe(refused.set)
    await refused.wait()
    start = loop.time()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FINISHING_S):
            while loop.time() - start < ASKING_S:
                refused.clear()
                await refused.wait()
    raise LimitReached


def reward_in(output: str) -> Score:
    line = output.rpartition("\n")[2]
    for parse in (float, json.loads):
        with contextlib.suppress(ValueError, RecursionError):
            return read_score(parse(line), "The command")
    raise InputError(
        f"The command's last line is {quote(line)}. Have it print its reward there, as a number or a JSON object, "
        "or add a [reward] to score its output or its folder."
    )
