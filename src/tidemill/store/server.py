"""Starting and stopping a store's processes."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tidemill.cluster.runtime.private import private_ray
from tidemill.core.errors import first_line
from tidemill.store.config import StoreConfig
from tidemill.store.controller.actor import Controller
from tidemill.store.controller.quota import QuotaServer
from tidemill.store.errors import StoreError, UnavailableError
from tidemill.store.protocol.address import Address
from tidemill.store.unit.actor import Unit

if TYPE_CHECKING:
    from tidemill.store.transferqueue import ZMQServerInfo

LONGEST_LEASE_S = 10**6
_STOP_TIMEOUT_S = 2.0

_running: set[ExitStack] = set()
_private_ray = ExitStack()


class Server:
    """A running store. Close it, or use it as a context manager."""

    address: str
    """What `connect` takes, in any process. It holds the token, so keep it out of logs."""

    def __init__(self, address: Address, stack: ExitStack, actors: list[Any]) -> None:
        self.address = address.text()
        self._stack = stack
        self._actors = actors

    @property
    def controller_infos(self) -> "dict[str, ZMQServerInfo]":
        """For `transferqueue.TransferQueueClient`. Like `address`, the infos hold the token."""
        from tidemill.store.transferqueue.messages import server_infos

        return server_infos(self.address, "controller")

    @property
    def storage_infos(self) -> "dict[str, ZMQServerInfo]":
        from tidemill.store.transferqueue.messages import server_infos

        return server_infos(self.address, "storage")

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    *,
    units: int = StoreConfig.units,
    controllers: int = 1,
    capacity_bytes: int = StoreConfig.capacity_bytes,
    lease_s: float = 60,
    host: str | None = None,
    unit_nodes: Sequence[str] = (),
) -> Server:
    """Start a store on the Ray that this process is connected to, or on a private one if there is none.

    A consumer that misses its heartbeats for `lease_s` loses its rows. The processes run on this node, and listen on
    `host`, which by default is the node's address in Ray. With `unit_nodes`, the units are placed on those Ray nodes
    round-robin.
    """
    for name, value in {"units": units, "controllers": controllers, "capacity_bytes": capacity_bytes}.items():
        if not isinstance(value, int) or not 1 <= value < 2**60:
            raise StoreError(f"{name} must be an integer of at least 1, and not {value!r:.80}.")
    if not isinstance(lease_s, int | float) or not 0.1 <= lease_s <= LONGEST_LEASE_S:
        raise StoreError(f"lease_s must be from 0.1 to a million seconds, and not {lease_s!r:.80}.")
    if host in ("", "*", "0.0.0.0", "::"):
        raise StoreError("host goes into the store's address, so it must be one that clients can connect to.")

    stack = ExitStack()
    with ExitStack() as on_failure:
        on_failure.callback(stack.close)
        stack.enter_context(_on_ray(stack))
        import ray  # only now: a private Ray sets variables that Ray reads on import

        from tidemill.cluster.autoscale.lease import on_node
        from tidemill.cluster.runtime import watchdog

        token, here = secrets.token_hex(32), ray.get_runtime_context().get_node_id()
        hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        hosts |= {here: host} if host else {}
        if unknown := [node for node in unit_nodes if node not in hosts]:
            raise StoreError(f"unit_nodes: Ray has no live node with the id {unknown[0]!r:.80}.")
        listening = {}

        def start(kind: type, node: str, *arguments: Any) -> Any:
            placed: Any = ray.remote(kind).options(num_cpus=0, scheduling_strategy=on_node(node))
            watchdog.watch(actor := placed.remote(token, *arguments))
            stack.callback(_kill, actor)
            listening[actor] = actor.listen.remote(hosts[node])
            return actor

        def endpoints(actors: list[Any]) -> list[str]:
            try:
                return ray.get([listening[actor] for actor in actors])
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None

        nodes = zip(range(units), cycle(unit_nodes or [here]), strict=False)
        unit_actors = [start(Unit, node, number, capacity_bytes // units) for number, node in nodes]
        controller_actors = [
            start(Controller, here, each, controllers, capacity_bytes, lease_s) for each in range(controllers)
        ]
        quota_server = endpoints([start(QuotaServer, here, capacity_bytes)])[0] if controllers > 1 else None
        address = Address(token, tuple(endpoints(controller_actors)), tuple(endpoints(unit_actors)))
        ray.get([controller.join.remote(list(address.units), quota_server) for controller in controller_actors])
        stack.callback(_stop, unit_actors)
        on_failure.pop_all()
    return Server(address, stack, list(listening))


async def until_broken(server: Server) -> NoReturn:
    """Raises `UnavailableError` once any of its processes has died."""
    watching = asyncio.gather(*(actor.watch.remote() for actor in server._actors))
    try:
        await watching
    except Exception as error:
        raise UnavailableError(f"A process of the store has died. Ray says: {first_line(error)}") from None
    raise AssertionError("watch never returns")


@contextmanager
def _on_ray(store: ExitStack) -> Iterator[None]:
    """Keep a store running until it is closed, even if it is unreferenced. A private Ray ends with the last store."""
    _running.add(store)
    try:
        _private_ray.enter_context(private_ray())
        yield
    finally:
        _running.remove(store)
        if not _running:
            _private_ray.close()


def _kill(actor: Any) -> None:
    import ray

    if ray.is_initialized():  # otherwise ray.kill would start a Ray
        ray.kill(actor)


def _stop(units: list[Any]) -> None:
    import ray

    if ray.is_initialized():
        ray.wait([unit.stop.remote() for unit in units], num_returns=len(units), timeout=_STOP_TIMEOUT_S)
