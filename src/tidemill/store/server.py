"""Starting and stopping a store's processes."""

import secrets
from contextlib import ExitStack
from typing import Any, Self

from tidemill.cluster.private import private_ray
from tidemill.store import wire
from tidemill.store.config import StoreConfig
from tidemill.store.controller import Controller
from tidemill.store.unit import Unit


class Server:
    """A running store. Close it, or use it as a context manager."""

    address: str
    """What `connect` takes, in any process. It holds the token, so keep it out of logs."""

    def __init__(self, units: int, capacity_bytes: int) -> None:
        if units < 1 or capacity_bytes < 1:
            raise wire.StoreError("A store needs at least one unit, and a capacity of at least one byte.")
        with ExitStack() as stack:
            stack.enter_context(private_ray())
            import ray

            def start(kind: type, *arguments: Any) -> Any:
                actor: Any = ray.remote(num_cpus=0)(kind).remote(token, capacity_bytes, *arguments)
                stack.callback(ray.kill, actor)
                return actor

            token = secrets.token_hex(32)
            actors = [start(Controller, units), *(start(Unit) for _ in range(units))]
            self.address = wire.format_address(token, ray.get([actor.listen.remote() for actor in actors]))
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(*, units: int = StoreConfig.units, capacity_bytes: int = StoreConfig.capacity_bytes) -> Server:
    """Start a store on the Ray that this process is connected to, or on a private one if there is none."""
    return Server(units, capacity_bytes)
