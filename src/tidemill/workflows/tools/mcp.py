"""The tools of an MCP server, through the official SDK, version 1 or 2.

Each episode has a session of its own. For a command that is a new process in a new folder, and neither outlives the
episode, however this process ends. A server that fails raises `RunError`: that is not the model's doing.
"""

import asyncio
import contextlib
import json
import os
import re
import shlex
import tempfile
from collections.abc import AsyncIterator, Awaitable
from functools import partial
from pathlib import Path
from typing import Any

from tidemill.cluster.runtime import reaper
from tidemill.core.errors import InputError, RunError, first_line, quote
from tidemill.core.process.waiting import in_thread, unless_raised
from tidemill.workflows.agents.program import (
    SUPERVISOR,
    checked_command,
    inherited_variables,
    supervisor_input,
    supervisor_variables,
)
from tidemill.workflows.config import McpServer
from tidemill.workflows.tools.mcp_content import result_text, tool_schema
from tidemill.workflows.tools.toolbox import Tool

_URL = re.compile(r"\w+://")
_LAST_LINES = 10
# A runner is replaced if a cancelled attempt takes long to end.
_EXITING_S, _EXITING_IF_CANCELLED_S = 2.0, 0.1
# The one descriptor that the SDK lets us choose is standard error, so that becomes the supervisor's input. The SDK's
# pipes go to the server as descriptors 3 and 4, and the report goes to a file. The shell stays, since the SDK may kill
# the process that it has started.
_REDIRECTED = 'trap : TERM; ("$@" 3<&0 4>&1 <&2 >"$0" 2>/dev/null); exit'


@contextlib.asynccontextmanager
async def mcp_tools(server: McpServer) -> AsyncIterator[list[Tool]]:
    connection = _Connection(server)
    try:
        yield await connection.tools()
    finally:
        await connection.close()


class _Connection:
    """The session has a task of its own, since the SDK cancels the task that holds one and wraps that task's errors."""

    def __init__(self, server: McpServer) -> None:
        try:
            import mcp
        except ImportError:
            raise InputError("workflow.mcp_servers needs its extra: pip install '.[mcp]'") from None
        self._sdk: Any = mcp
        self._refusal, self._log, self._exiting_s = "", "", _EXITING_IF_CANCELLED_S
        if isinstance(server, dict) or (isinstance(server, str) and _URL.match(server)):
            url, headers = _url_and_headers(server if isinstance(server, dict) else {"url": server})
            self._name, transport = url.partition("?")[0], self._over_http(url, headers)
        else:
            command = checked_command(server, "workflow.mcp_servers")
            self._name, transport = quote(shlex.join(command), 200), self._over_stdio(command)
        self._session: Any = None
        self._is_ready, self._is_over = asyncio.Event(), asyncio.Event()
        self._holding = asyncio.create_task(self._hold(transport))

    async def tools(self) -> list[Tool]:
        try:
            await self._while_held(self._is_ready.wait())
            listed, cursors = list[dict[str, Any]](), list[str | None]([None])
            while len(set(cursors)) == len(cursors):
                asking = self._session.list_tools(params=self._sdk.types.PaginatedRequestParams(cursor=cursors[-1]))
                page = _as_json(await self._while_held(asking))
                listed += page["tools"]
                cursors.append(page.get("nextCursor") or None)
        except Exception as error:
            raise await self._failure("can't be used", error) from None
        if not listed:
            raise RunError(f"The MCP server {self._name} has no tools.")
        return [
            Tool(
                tool_schema(each["name"], each.get("description"), each["inputSchema"]),
                partial(self._call, each["name"]),
            )
            for each in listed
        ]

    async def close(self) -> None:
        self._is_over.set()
        if (task := asyncio.current_task()) and not task.cancelling():
            self._exiting_s = _EXITING_S
        if not (self._is_ready.is_set() or self._holding.cancelling()):
            self._holding.cancel()
        await asyncio.shield(asyncio.gather(self._holding, return_exceptions=True))

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            return result_text(_as_json(await self._while_held(self._session.call_tool(name, arguments))))
        except Exception as error:
            # The SDK raises alike for a call that a server refuses and for a server that is gone.
            with contextlib.suppress(Exception):
                await self._while_held(self._session.list_tools())
                if not self._refusal:
                    return f"Error: {error}"
            raise await self._failure(f"has failed during a call of {quote(name)}", error) from None

    async def _hold(self, transport: contextlib.AbstractAsyncContextManager[Any]) -> None:
        async with transport as streams, self._sdk.ClientSession(*streams[:2]) as self._session:
            await self._session.initialize()
            self._is_ready.set()
            await self._is_over.wait()

    async def _while_held(self, work: Awaitable[Any]) -> Any:
        return await unless_raised(work, asyncio.shield(self._holding))

    async def _failure(self, what: str, error: BaseException) -> RunError:
        await self.close()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        last = "".join(f"\n{line}" for line in self._log.splitlines()[-_LAST_LINES:])
        return RunError(f"The MCP server {self._name} {what}: {self._refusal or first_line(error)}{last}")

    @contextlib.asynccontextmanager
    async def _over_stdio(self, command: list[str]) -> AsyncIterator[Any]:
        folder, (theirs, ours) = Path(tempfile.mkdtemp(prefix="mcp-", dir=reaper.scratch_folder())), os.pipe()
        (work := folder / "work").mkdir()
        report, variables = folder / "report", inherited_variables()
        arguments = ["-c", _REDIRECTED, str(report), *SUPERVISOR]
        shell = self._sdk.StdioServerParameters(
            command="/bin/sh", args=arguments, env=supervisor_variables(variables), cwd=work
        )
        try:
            with os.fdopen(theirs) as their_end, os.fdopen(ours, "wb") as our_end:
                async with self._sdk.stdio_client(shell, their_end) as streams:
                    try:
                        their_end.close()
                        our_end.write(supervisor_input(command, variables, stdin=3, stdout=4))
                        our_end.flush()
                        yield streams
                    finally:  # If it is cancelled while it ends a server, the SDK waits for that for ever.
                        asyncio.get_running_loop().call_later(self._exiting_s, our_end.close)
        finally:
            with contextlib.suppress(OSError, ValueError):  # after a cancellation, it may not have been written yet
                self._log = json.loads(report.read_bytes())["stderr"]
            await in_thread(reaper.remove, folder)

    @contextlib.asynccontextmanager
    async def _over_http(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        from mcp.client.streamable_http import streamable_http_client
        from mcp.shared._httpx_utils import create_mcp_http_client

        async def note_refusal(response: Any) -> None:
            if response.request.method == "POST" and response.is_error:
                hint = " Name the variable that has its key in key_variable." * (response.status_code == 401)
                self._refusal = f"HTTP {response.status_code} {response.reason_phrase}.{hint}"

        async with create_mcp_http_client(headers) as client:
            client.event_hooks["response"].append(note_refusal)
            async with streamable_http_client(url, http_client=client) as streams:
                yield streams


def _as_json(result: Any) -> dict[str, Any]:
    """By the protocol's names, which both versions of the SDK share."""
    return result.model_dump(mode="json", by_alias=True, exclude_unset=True)


def _url_and_headers(server: dict[str, str]) -> tuple[str, dict[str, str]]:
    if server.keys() - {"url", "key_variable"} or not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", server.get("url", "")):
        raise InputError(
            'workflow.mcp_servers: write a URL as "https://host/mcp", with no key in it, '
            'or as { url = "https://host/mcp", key_variable = "NAME" }.'
        )
    if "key_variable" not in server:
        return server["url"], {}
    if not re.fullmatch(r"[!-~]+", key := os.environ.get(server["key_variable"], "").strip()):
        raise InputError("workflow.mcp_servers: key_variable names an environment variable that holds no key.")
    return server["url"], {"Authorization": f"Bearer {key}"}
