"""The endpoint of a runner's agents, on loopback. A key names one rollout, and ends with it.

It has a thread of its own, so an async agent that makes a blocking call still gets its answer.
"""

import asyncio
import contextlib
import json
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
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from tidemill.core.experience import Experience
from tidemill.core.process.waiting import unless_raised
from tidemill.serving.wrapper import Listener
from tidemill.workflows.api.anthropic_messages import AnthropicMessage
from tidemill.workflows.api.chat_completions import ChatCompletion
from tidemill.workflows.api.request import ApiError, Exchange
from tidemill.workflows.api.responses import OpenAIResponse
from tidemill.workflows.api.session import AgentSession
from tidemill.workflows.api.stream import ReplyEvents

MAX_BODY_BYTES = 8 * 2**20
_APIS: dict[str, type[Exchange]] = {
    "/chat/completions": ChatCompletion,
    "/responses": OpenAIResponse,
    "/messages": AnthropicMessage,
}
_HOST = "127.0.0.1"
# Longer than any client keeps an idle connection, or one might be closed just as it is used again.
_KEEP_ALIVE_S = 3600


class ChatEndpoint:
    def __init__(self) -> None:
        self._sessions: dict[str, AgentSession] = {}
        routes = [Route("/models", self._models), *(Route(path, self._reply, methods=["POST"]) for path in _APIS)]
        # Anthropic's clients add /v1 themselves, also to a base_url that has it.
        mounts = [Mount(prefix, routes=routes) for prefix in ("/v1/v1", "/v1")]
        app = Starlette(routes=mounts, exception_handlers={ApiError: _error_response, HTTPException: _error_response})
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
        for_anthropic = {"type": "model", "display_name": "policy", "created_at": "1970-01-01T00:00:00Z"}
        return JSONResponse({"object": "list", "data": [model | for_anthropic], "has_more": False})

    async def _reply(self, request: Request) -> Response:
        session, body = self._session_of(request), bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
        exchange = _api_of(request)(bytes(body), session.stored)

        async def answer(listener: Listener | None = None) -> list[Experience]:
            return await unless_raised(session.answer(exchange.request, listener), _raise_on_end(session))

        # An answer that the agent never gets must not be trained on, or take the engine's time.
        if not exchange.request.is_streamed:
            whole = exchange.whole(await unless_raised(answer(), _raise_on_disconnect(request)))
            return Response(json.dumps(whole), media_type="application/json")  # it may repeat a request's Infinity
        reply = ReplyEvents(exchange, answer)
        try:
            await unless_raised(reply.start(), _raise_on_disconnect(request))
        except BaseException:
            reply.close()
            raise
        return _EventResponse(reply)

    def _session_of(self, request: Request) -> AgentSession:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        for key in (request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""):
            if session := self._sessions.get(key):
                return session
        raise _wrong_key()


class _EventResponse(StreamingResponse):
    def __init__(self, reply: ReplyEvents) -> None:
        super().__init__(reply.events(), media_type="text/event-stream")
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.closing(self._reply), contextlib.suppress(ApiError):
            await unless_raised(self.stream_response(send), _raise_on_disconnect(Request(scope, receive)))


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


def _api_of(request: Request) -> type[Exchange]:
    usual = AnthropicMessage if "anthropic-version" in request.headers else ChatCompletion
    return next((api for path, api in _APIS.items() if request.url.path.endswith(path)), usual)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = ", ".join(f"/v1{path}" for path in _APIS)
        error = ApiError(error.status_code, f"There are only GET /v1/models and POST {routes}.")
    assert isinstance(error, ApiError)
    return JSONResponse(_api_of(request).error(error), error.status, {"x-should-retry": "false"})
