"""The OpenAI-compatible endpoint of a runner's agents, on loopback. A key names one rollout, and ends with it.

It has a thread of its own, so an async agent that makes a blocking call still gets its answer.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from functools import cache

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tidemill.core.waiting import unless_raised
from tidemill.workflows.api.openai_format import ApiError, events, read_request
from tidemill.workflows.api.session import AgentSession

MAX_BODY_BYTES = 8 * 2**20
_HOST = "127.0.0.1"
# Longer than any client keeps an idle connection, or one might be closed just as it is used again.
_KEEP_ALIVE_S = 3600


class ChatEndpoint:
    def __init__(self) -> None:
        self._sessions: dict[str, AgentSession] = {}
        routes = [Route("/v1/models", self._models), Route("/v1/chat/completions", self._chat, methods=["POST"])]
        app = Starlette(routes=routes, exception_handlers={ApiError: _error_response, HTTPException: _error_response})
        config = uvicorn.Config(
            app, log_config=None, log_level="error", lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE_S
        )
        # With the protocol named, asyncio turns off the delay of small packets.
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind((_HOST, 0))
        listener.listen(config.backlog)
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}/v1"
        threading.Thread(target=uvicorn.Server(config).run, args=([listener],), name="endpoint", daemon=True).start()

    @contextlib.contextmanager
    def register(self, session: AgentSession) -> Iterator[str]:
        """Serve the session for the length of the block. Yields its API key."""
        self._sessions[key := f"tm-{secrets.token_hex(24)}"] = session
        try:
            yield key
        finally:
            del self._sessions[key]
            session.ended.set_result(None)

    async def _models(self, request: Request) -> Response:
        self._session_of(request)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "tidemill"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Response:
        session, body = self._session_of(request), bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
        # An answer that the agent never gets must not be trained on, or take the engine's time.
        answering = session.answer(chat := read_request(bytes(body)))
        completion = await unless_raised(answering, _raise_on_disconnect(request), _raise_on_end(session))
        if chat.stream:
            return Response("".join(events(chat, completion)), media_type="text/event-stream")
        return JSONResponse(completion)

    def _session_of(self, request: Request) -> AgentSession:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (session := self._sessions.get(key)):
            return session
        raise _wrong_key()


@cache
def process_endpoint() -> ChatEndpoint:
    """Returns this process's one endpoint, and starts it on first use."""
    # Without this, an agent's client would send its requests, with the key, to any configured HTTP proxy.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [exempt, _HOST]))
    return ChatEndpoint()


async def _raise_on_disconnect(request: Request) -> None:
    await request.receive()  # after the body, the only message is the disconnection
    raise ApiError(400, "The client has hung up.")


async def _raise_on_end(session: AgentSession) -> None:
    await asyncio.wrap_future(session.ended)
    raise _wrong_key()


def _wrong_key() -> ApiError:
    return ApiError(401, "The key is wrong, or its rollout has ended. Use the api_key that you get.", "invalid_api_key")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, "There are only GET /v1/models and POST /v1/chat/completions.")
    assert isinstance(error, ApiError)
    return JSONResponse(error.body, error.status, {"x-should-retry": "false"})
