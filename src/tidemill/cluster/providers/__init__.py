"""From `[fleet]` to its provider."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence

from tidemill.cluster.config import FleetConfig
from tidemill.cluster.provider import Provider
from tidemill.cluster.providers.local import LocalProvider
from tidemill.cluster.providers.slurm import SlurmProvider
from tidemill.cluster.runtime import ray_internals
from tidemill.core.errors import InputError, UserCodeError, listing, quote
from tidemill.core.user_code import load_object, user_traceback

BUILT_IN = ("local", "slurm", "ray")


def check_provider(config: FleetConfig) -> None:
    """What can be known before Ray starts."""
    if config.provider == "slurm":
        SlurmProvider(config).check()
    elif config.provider not in BUILT_IN:
        _own_class(config)


@contextlib.contextmanager
def open_provider(config: FleetConfig, spare_gpus: Sequence[str]) -> Iterator[Provider]:
    """`spare_gpus` are this machine's, as CUDA names them."""
    if config.provider == "ray":
        from tidemill.cluster.providers.placement_groups import Reservations

        yield Reservations(config.node_resources(), config.nodes_per_block)
        return
    with _reporting_room_to_grow(config):
        if config.provider == "local":
            yield LocalProvider(config.setup, spare_gpus)
        elif config.provider == "slurm":
            with (slurm := SlurmProvider(config)).cancelling_at_exit():
                yield slurm
        else:
            try:
                provider = _own_class(config)(**config.args)
            except Exception as error:
                raise UserCodeError(f"fleet.provider can't be made:\n{user_traceback(error)}") from None
            yield provider


def _own_class(config: FleetConfig) -> type[Provider]:
    name = str(config.provider)
    if ":" not in name:
        mend = 'Name your own as "file.py:Class".'
        raise InputError(f"fleet.provider: no provider {quote(name)}. Built in: {listing(BUILT_IN)}. {mend}")
    kind = load_object(name)
    if not isinstance(kind, type) or not all(hasattr(kind, each) for each in ("submit", "status", "cancel")):
        raise InputError(f"fleet.provider: {name} must be a class with the methods submit, status and cancel.")
    try:
        inspect.signature(kind).bind(**config.args)
    except TypeError as error:
        raise InputError(f"fleet.args don't suit {kind.__name__}: {error}.") from None
    return kind


@contextlib.contextmanager
def _reporting_room_to_grow(config: FleetConfig) -> Iterator[None]:
    """For `max_resources`, unless the cluster has an autoscaler of its own that has said."""
    from tidemill.cluster.state import live_nodes, room_to_grow

    if room_to_grow() is not None:
        yield
        return
    groups = [(node.total, 1) for node in live_nodes()]
    groups.append((config.node_resources(), config.max_blocks * config.nodes_per_block))
    # Ray takes no fractions here, and a block's memory is not known until it has come.
    ray_internals.report_node_groups(
        [({name: math.floor(each[name]) for name in each if _is_fixed(name)}, most) for each, most in groups]
    )
    try:
        yield
    finally:
        ray_internals.report_node_groups([])


def _is_fixed(resource: str) -> bool:
    return not resource.startswith("node:") and resource not in ("memory", "object_store_memory")
