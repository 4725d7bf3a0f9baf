"""The process of a vLLM or SGLang server: starting it, and saying why it didn't start."""

import os
import re
import socket
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path

from tidemill.cluster.runtime.connection import interface_of
from tidemill.core.errors import InputError, ServerFailed
from tidemill.core.process import clock
from tidemill.engine.config import EngineConfig
from tidemill.engine.servers import BACKENDS
from tidemill.engine.servers.backend import Launch
from tidemill.serving.retries import retry

_LAST_LINES, _EARLIER_ERRORS = 10, 3
# The last line of a traceback, after what a logger has put before it.
_ERROR = re.compile(r"(?:^|[\])] )([\w.]+(?:Error|Exception): .*)", re.MULTILINE)


class ServerProcess:
    """Whoever makes one must see to it that its own children are killed when it exits."""

    def __init__(self, config: EngineConfig, launch: Launch, address: str, log: Path) -> None:
        """`address` is where its collectives listen."""
        self._backend, self._timeout_s, self._log = BACKENDS[config.kind], config.start_timeout_s, log
        self._context_length = launch.context_length
        command = command_line(config, launch)
        self._name = command[0]
        variables = {**socket_variables(address), **os.environ, **self._backend.environment(launch)}
        launch.key_file.write_text(f"api-key: {launch.key}\n")
        with log.open("w") as output:
            try:
                self._process = subprocess.Popen(
                    command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            except OSError as error:
                fix = f"Install {config.kind} in an environment of its own, and give its path in engine.command."
                raise InputError(f"{self._name} can't be run: {error.strerror}. {fix}") from None

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    async def until_ready(self, check: Callable[[], Awaitable[None]]) -> None:
        """`check` raises `ServerUnavailable` until the server is ready."""

        async def check_unless_exited() -> None:
            if self.has_exited:
                raise self._failure(f"has exited with {self._process.returncode} while starting.")
            await check()

        try:
            async with clock.timeout(self._timeout_s):
                await retry(check_unless_exited)
        except TimeoutError:
            fix = "If it is only slow, raise engine.start_timeout_s."
            raise self._failure(f"is not ready after {self._timeout_s:g} s. {fix}") from None

    def _failure(self, what: str) -> ServerFailed:
        log = self._log.read_text(errors="replace")
        if room := self._backend.context_that_fits(log):
            return ServerFailed(
                f"{self._name} has memory for a context of {room} tokens, and the run's is {self._context_length}. "
                f"Set model.context_length to {room}, or less."
            )
        lines = log.splitlines()
        last = "\n".join(lines[-_LAST_LINES:])
        # A server has several processes. The cause is mostly in one that has failed before the one that ends the log.
        errors = [each for each in dict.fromkeys(_ERROR.findall(log)) if each not in last][-_EARLIER_ERRORS:]
        return ServerFailed("\n".join([f"{self._name} {what} From {self._log}:", *(f"{e}\n..." for e in errors), last]))


def command_line(config: EngineConfig, launch: Launch) -> list[str]:
    backend, own = BACKENDS[config.kind], config.command or [config.kind, "serve"]
    flags, (flag, share) = backend.flags(launch), backend.shared_memory_flag
    if launch.sleeps and not any(word.replace("_", "-").startswith(flag) for word in own):
        flags += [flag, share]
    return [*own, *map(str, flags)]


def socket_variables(address: str) -> dict[str, str]:
    """The environment in which gloo and NCCL listen on that address alone."""
    interface = interface_of(address)
    return {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL")} if interface else {}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
