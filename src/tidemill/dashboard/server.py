"""The dashboard's HTTP server, on loopback. A request names a run from the list, and never a path.

Its routes are internal: they serve only the page, and may change with it.
"""

import contextlib
import json
import re
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tidemill.core.errors import InputError, TidemillError, quote
from tidemill.dashboard.evaluations import Choice
from tidemill.dashboard.rollouts import Query
from tidemill.dashboard.runs import Run, Runs
from tidemill.run.monitor.terminal import new_console, printable

_HOST, _DEFAULT_PORT = "127.0.0.1", 8650
# Any port is allowed, since ssh may forward another.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def serve(folders: Sequence[Path], port: int | None) -> None:
    """Serve the dashboard until it is interrupted."""
    runs, console = Runs(folders), new_console()
    with _listener(port) as listener:
        count = len(runs.find())
        found = f"{count} run{'s' * (count > 1)}" if count else "No run yet. One will show when it starts"
        url = f"http://{_HOST}:{listener.getsockname()[1]}/"
        console.print(printable(f"The dashboard is at {url}\n{found}. Press Ctrl-C to stop.", console))
        config = uvicorn.Config(application(runs), log_config=None, log_level="error", lifespan="off", ws="none")
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def application(runs: Runs) -> Starlette:
    def overviews(_: Request) -> Response:
        return _json([{"name": name} | run.overview() for name, run in runs.find().items()])

    def run_route(path: str, answer: Callable[[Run, dict[str, str]], Any]) -> Route:
        def endpoint(request: Request) -> Response:
            if not (run := runs.named(name := request.query_params.get("run", ""))):
                return _json({"error": f"There is no run {quote(name)}."}, 404)
            try:
                return _json(answer(run, dict(request.query_params)))
            except msgspec.ValidationError as error:
                return _json({"error": f"That filter can't be used: {error}"}, 400)
            except (TidemillError, OSError) as error:
                return _json({"error": str(error)}, 503)

        return Route(f"/internal/{path}", endpoint)

    parse = partial(msgspec.convert, strict=False)
    routes = [
        Route("/internal/runs", overviews),
        run_route("curves", lambda run, _: run.curves()),
        run_route("groups", lambda run, params: run.groups(parse(params, Query))),
        run_route("steps", lambda run, params: run.steps(parse(params, Query))),
        run_route("task", lambda run, params: run.task_rewards(parse(params, Query))),
        run_route("evaluations", lambda run, params: run.evaluations(parse(params, Choice))),
        run_route("failures", lambda run, _: run.failures()),
        run_route("cluster", lambda run, _: run.cluster()),
        run_route("config", lambda run, _: run.config()),
        Mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True)),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=_security_middleware)])


async def _security_middleware(request: Request, call_next: RequestResponseEndpoint) -> Response:
    # Against DNS rebinding, by which a web site could point its own name at this machine and read the runs.
    if _LOCAL_HOST.fullmatch(request.headers.get("host", "")):
        response = await call_next(request)
    else:
        response = _json({"error": "Open the dashboard as 127.0.0.1 or localhost."}, 403)
    response.headers.update(_HEADERS)
    return response


def _listener(port: int | None) -> socket.socket:
    # With the protocol named, asyncio sets TCP_NODELAY.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((_HOST, _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is not None:
            listener.close()
            raise InputError(f"--port {port} can't be used: {error.strerror}. Give another.") from None
        listener.bind((_HOST, 0))
    listener.listen()
    return listener


def _json(value: Any, status: int = 200) -> Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeError:  # a file's name or a traceback may have a lone surrogate
        body = json.dumps(value).encode()
    return Response(body, status, media_type="application/json")
