"""A vLLM or SGLang server as an engine, whose requests go on across weight updates.

No HTTP request spans an update. The update ends those in progress, and each completion is then requested again from
where it had got to, with what is left of its budget. So the version of every token is known.
"""

import asyncio
import contextlib
import json
import resource
from asyncio import FIRST_COMPLETED
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx2

from tidemill.core.errors import InputError, RunError, TaskDropped, first_line
from tidemill.core.process import clock
from tidemill.core.process.restarts import RestartBudget
from tidemill.core.process.waiting import cancel
from tidemill.engine.request import Request, Sampling, Vocabulary
from tidemill.engine.servers import BACKENDS
from tidemill.engine.servers.backend import Call, PartialCompletion, Rendezvous, WeightInfo
from tidemill.serving.retries import ServerUnavailable, retry

# For a connection, and for the answer to a health check. A server with thousands of requests is slow at both.
_PATIENCE_S = 60.0
# In a row. Refused ones pass in less time than a server needs to start again, which it would do with other weights.
_MISSED_CHECKS = 5
_COLLECTIVE_S = 180.0
_ATTEMPTS = 3
_UNAVAILABLE = (502, 503, 504)
_ADAPTER = "tidemill-"


class _Refused(RunError):
    """The server works, and has refused the request."""


class _Interrupted(Exception):
    """An update has ended the request, which gave nothing."""


class ServerClient:
    """Call `connect`, and then `load`. Requests wait until then."""

    def __init__(self, kind: str, url: str, key: str | None, vocabulary: Vocabulary) -> None:
        self._backend, self._vocabulary = BACKENDS[kind], vocabulary
        _allow_many_connections()
        self._name = f"The {kind} server at {url}"
        self._http = httpx2.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # No connection is kept, so that no request gets one that the server has closed meanwhile.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self._is_open = asyncio.Event()
        self._is_asleep = False
        self._pauses = 0
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._adapter: str | None = None
        self.version = 0

    async def connect(self, *, to_score: bool = False) -> None:
        """Learn the server's name for the model, and check that it takes a whole context.

        With `to_score`, it must take that as a prompt.
        """
        with self._reading():
            own, *adapters = (await self._get("/v1/models"))["data"]
            self._model = own["id"]
            self._old_adapters = [each["id"] for each in adapters if each["id"].startswith(_ADAPTER)]
            self._limits = self._backend.limits(await self._get(self._backend.limits_path))
        if (most := self._limits.prompt if to_score else self._limits.total) < self._vocabulary.context_length:
            raise InputError(
                f"{self._name} has room for {most} tokens in a sequence, and the run's context is "
                f"{self._vocabulary.context_length}. Set model.context_length to {most}, or less."
            )

    async def check_ready(self) -> None:
        """For a server that is starting. SGLang answers other requests before its warm-up, which a pause would end."""
        await self._get("/health")

    async def check(self) -> None:
        """Raises `ServerUnavailable` if the server misses several checks in a row."""
        await retry(lambda: self._get("/v1/models"), _MISSED_CHECKS)

    async def load(self, folder: Path, version: int, probe: Sequence[int], *, is_adapter: bool) -> list[float]:
        """Returns the log-probabilities of the probe under the new weights. Requests wait until `open`.

        It wakes a server that sleeps.
        """
        await (self._post(self._backend.wake_weights) if self._is_asleep else self.pause())
        try:
            if not is_adapter:
                for call in self._backend.load_weights(folder):
                    await self._post(call)
            # A new name for each version, or the server would use what it has cached of the old one.
            elif (name := _ADAPTER + folder.name) != self._adapter:
                await self._post(self._backend.load_adapter(name, folder))
                for old in self._old_adapters:
                    await self._post(self._backend.unload_adapter(old))
                self._adapter, self._old_adapters = name, [name]
        finally:
            await self._resume()
        return await self._probe(version, probe)

    async def pause(self) -> None:
        """End the requests in progress. They wait until `open`."""
        self._is_open.clear()
        self._pauses += 1
        await self._post(self._backend.pause)

    async def begin_update(self, rendezvous: Rendezvous | None) -> None:
        """After `pause`, and in place of `load`. The first time, the server joins the trainer at `rendezvous`."""
        if rendezvous:
            await self._post_in_time(self._backend.join(rendezvous))
            self._rendezvous = rendezvous
        await self._post(self._backend.begin_update)

    async def receive(self, weights: Sequence[WeightInfo]) -> None:
        await self._post_in_time(self._backend.receive(self._rendezvous, weights))

    async def end_update(self, version: int, probe: Sequence[int]) -> list[float]:
        """After the last bucket. Returns as `load` does."""
        for call in self._backend.end_update:
            await self._post(call)
        await self._resume()
        return await self._probe(version, probe)

    async def sleep(self, *, keeps_weights: bool) -> None:
        """Have the server free its GPU's memory, until the next `load`."""
        if not self._is_asleep:
            await self.pause()
            await self._drain()
            # SGLang refuses until its scheduler has let go of the aborted requests.
            await retry(lambda: self._post(self._backend.sleep(keeps_weights)), _MISSED_CHECKS, on=_Refused)
            self._is_asleep = True

    def open(self) -> None:
        self._is_open.set()

    async def complete(self, request: Request) -> None:
        if reason := self._backend.unsupported_reason(request.sampling):
            raise InputError(reason)
        limit = request.max_length(self._vocabulary.context_length)
        if request.prompt_length > (longest := self._limits.prompt):
            raise TaskDropped(f"the prompt has {request.prompt_length} tokens, and the server takes at most {longest}")
        lost_connections, empty_replies = RestartBudget(_ATTEMPTS), RestartBudget(_ATTEMPTS)
        while not request.finish_reason:
            await self._until_open()
            version, pauses, seed = self.version, self._pauses, int(request.random.integers(2**31))
            length = len(request.tokens)
            rest = replace(request.sampling, max_new_tokens=limit - length, seed=seed)
            try:
                reply = await self._generate(request, rest, version)
            except _Interrupted:
                continue
            except ServerUnavailable:
                if lost_connections.record_failure(0):
                    raise
                await self.check()  # if that passes, it was only the connection
                continue
            if not request.finish_reason and (excess := len(request.tokens) - longest) > 0:
                # The server wouldn't take them as a prompt. Unless they have been streamed, they are sampled again.
                if request.on_token:
                    request.finish_reason = "length"
                else:
                    del request.tokens[-excess:], request.logprobs[-excess:], request.versions[-excess:]
            # A weight update is a good reason for an empty reply, so it counts as progress.
            is_stuck = len(request.tokens) == length and pauses == self._pauses
            if is_stuck and empty_replies.record_failure(length + pauses):
                raise RunError(f"{self._name} has {_ATTEMPTS} times returned no token: {reply!r:.300}")

    async def score(self, tokens: Sequence[int]) -> list[float]:
        while True:
            await self._until_open()
            pauses = self._pauses
            with contextlib.suppress(_Interrupted):
                reply = await self._interruptibly(self._post(self._backend.score(self._model, self._adapter, tokens)))
                if pauses == self._pauses:
                    with self._reading():
                        return self._backend.scores(reply, tokens)

    async def close(self) -> None:
        await self._http.aclose()

    async def _generate(self, request: Request, sampling: Sampling, version: int) -> Any:
        """Make one HTTP request, and add its tokens. Returns the server's reply, or the last event of that."""

        def add(sampled: PartialCompletion) -> None:
            tokens, logprobs, was_aborted = sampled
            # Without these, they can't be trained on. And a server can only begin a grammar at its start.
            if not (was_aborted and (len(tokens) != len(logprobs) or request.constraint)):
                for token, logprob in zip(tokens, logprobs, strict=True):
                    if not request.finish_reason:
                        request.add(int(token), float(logprob), version, self._vocabulary)
            if request.constraint and not (was_aborted or request.finish_reason):
                raise ValueError("it has ended before its grammar")

        backend, start = self._backend, len(request.tokens)
        call = backend.generate(self._model, self._adapter, request.tokens, sampling, self._vocabulary.end_ids)
        if request.constraint:
            call = backend.constrained(call, request.constraint.grammar)
        elif request.on_token:
            return await self._interruptibly(
                self._stream(call, lambda event: add(backend.streamed(event, len(request.tokens) - start)))
            )
        reply = await self._interruptibly(self._post(call))
        with self._reading():
            add(backend.sampled(reply))
        return reply

    async def _until_open(self) -> None:
        while not self._is_open.is_set():
            await self._is_open.wait()

    async def _resume(self) -> None:
        await self._drain()
        if self._is_asleep:
            await self._post(self._backend.wake_rest)
            self._is_asleep = False
        await self._post(self._backend.resume)

    async def _drain(self) -> None:
        """Wait for the aborted requests for as long as they keep returning. The rest must not see the new weights."""
        pending = set(self._in_flight)
        with contextlib.suppress(TimeoutError):
            while pending:
                async with clock.timeout(self._backend.aborted_s):
                    _, pending = await asyncio.wait(pending, return_when=FIRST_COMPLETED)
        await cancel(pending)

    async def _probe(self, version: int, tokens: Sequence[int]) -> list[float]:
        self.version = version
        reply = await self._post(self._backend.score(self._model, self._adapter, tokens))
        with self._reading():
            return self._backend.scores(reply, tokens)

    async def _interruptibly(self, sending: Coroutine[Any, Any, Any]) -> Any:
        """For a request that an update may end."""
        pauses = self._pauses
        self._in_flight.add(task := asyncio.create_task(sending))
        try:
            await asyncio.wait([task])
        finally:
            self._in_flight.discard(task)
            task.cancel()
        if task.cancelled() or (task.exception() and pauses != self._pauses):
            raise _Interrupted
        return task.result()

    async def _post(self, call: Call) -> Any:
        return await self._send("POST", call.path, call.body)

    async def _post_in_time(self, call: Call) -> Any:
        """As `_post`, for a call in which the server waits for the trainer."""
        try:
            async with clock.timeout(_COLLECTIVE_S):
                return await self._post(call)
        except TimeoutError:
            raise RunError(f"{self._name} has not answered {call.path} in {_COLLECTIVE_S:g} s.") from None

    async def _get(self, path: str) -> Any:
        return await self._send("GET", path, None, _PATIENCE_S)

    async def _send(self, method: str, path: str, body: dict[str, Any] | None, timeout_s: float | None = None) -> Any:
        with self._connecting():
            timeout = httpx2.Timeout(timeout_s, connect=_PATIENCE_S)
            response = await self._http.request(method, path, json=body, timeout=timeout)
        return await self._reply_of(response, path)

    async def _stream(self, call: Call, receive: Callable[[Any], None]) -> Any:
        """As `_post`, for server-sent events. Returns the last."""
        last, body, timeout = None, call.body | {"stream": True}, httpx2.Timeout(None, connect=_PATIENCE_S)
        with self._connecting():
            async with self._http.stream("POST", call.path, json=body, timeout=timeout) as response:
                if not response.is_success:
                    await response.aread()
                    await self._reply_of(response, call.path)
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        with self._reading():
                            if "error" in (last := json.loads(line.removeprefix("data: "))):
                                raise _Refused(f"{self._name} has refused {call.path}: {last!s:.500}")
                            receive(last)
        return last

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            raise ServerUnavailable(f"{self._name} can't be reached: {first_line(error)}") from None

    async def _reply_of(self, response: httpx2.Response, path: str) -> Any:
        if response.status_code in _UNAVAILABLE:
            raise ServerUnavailable(
                f"{self._name} has answered {path} with {response.status_code}: {response.text:.200}"
            )
        if response.is_server_error and path != "/health":
            with contextlib.suppress(_Refused):  # the error is then this request's own
                await self._get("/health")
        try:
            reply = response.json()
        except ValueError:
            reply = response.text
        if not response.is_success or (isinstance(reply, dict) and reply.get("success") is False):
            fix = " Set TIDEMILL_SERVER_KEY to its key." if response.status_code in (401, 403) else ""
            raise _Refused(f"{self._name} has refused {path}, with {response.status_code}: {reply!s:.500}{fix}")
        return reply

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RunError(f"{self._name} has replied in another form than its kind does: {error!r:.200}") from None


def _allow_many_connections() -> None:
    """Each request in progress has a connection, and the usual limit is 1,024 open files."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
