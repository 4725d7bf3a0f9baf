"""Creates the provider that `[fleet]` names. Ray is imported only then, since checking a config doesn't need it."""

import contextlib
import inspect
import math
import os
from collections.abc import Iterator, Sequence

from tidemill.cluster.config import FleetConfig
from tidemill.cluster.provider import Provider
from tidemill.cluster.providers.local import LocalProvider
from tidemill.cluster.providers.sbatch_options import sbatch_warnings
from tidemill.cluster.providers.slurm import SlurmProvider
from tidemill.cluster.runtime import ray_internals
from tidemill.core.errors import InputError, UserCodeError, listing, quote
from tidemill.core.user_code import load_object, user_traceback

BUILT_IN = ("local", "slurm", "ray")


def check_provider(config: FleetConfig) -> None:
    """Raise for any error in the provider's options that can be found before Ray starts."""
    if config.provider == "slurm":
        SlurmProvider(config).check()
    elif config.provider not in BUILT_IN:
        _user_class(config)


def provider_warnings(config: FleetConfig) -> list[str]:
    return [*sbatch_warnings(config, os.environ)] if config.provider == "slurm" else []


@contextlib.contextmanager
def open_provider(config: FleetConfig, spare_gpus: Sequence[str]) -> Iterator[Provider]:
    """`spare_gpus` are the CUDA ids of this machine's unused GPUs, which the `local` provider hands out."""
    if config.provider == "ray":
        from tidemill.cluster.providers.placement_groups import PlacementGroupProvider

        yield PlacementGroupProvider(config.node_resources(), config.nodes_per_block)
        return
    with _reporting_max_resources(config):
        if config.provider == "local":
            yield LocalProvider(config.setup, spare_gpus)
        elif config.provider == "slurm":
            with (slurm := SlurmProvider(config)).cancelling_at_exit():
                yield slurm
        else:
            try:
                provider = _user_class(config)(**config.args)
            except Exception as error:
                raise UserCodeError(f"fleet.provider can't be made:\n{user_traceback(error)}") from None
            yield provider


def _user_class(config: FleetConfig) -> type[Provider]:
    name = str(config.provider)
    if ":" not in name:
        hint = 'Name your own as "file.py:Class".'
        raise InputError(f"fleet.provider: no provider {quote(name)}. Built in: {listing(BUILT_IN)}. {hint}")
    provider_class = load_object(name)
    if not isinstance(provider_class, type) or not all(
        hasattr(provider_class, each) for each in ("submit", "status", "cancel")
    ):
        raise InputError(f"fleet.provider: {name} must be a class with the methods submit, status and cancel.")
    try:
        inspect.signature(provider_class).bind(**config.args)
    except TypeError as error:
        raise InputError(f"fleet.args don't suit {provider_class.__name__}: {error}.") from None
    return provider_class


@contextlib.contextmanager
def _reporting_max_resources(config: FleetConfig) -> Iterator[None]:
    """Report the fleet's largest size to Ray, unless the cluster's own autoscaler has reported one."""
    from tidemill.cluster.state import autoscaling_limit, live_nodes

    if autoscaling_limit() is not None:
        yield
        return
    groups = [(node.total, 1) for node in live_nodes()]
    groups.append((config.node_resources(), config.max_blocks * config.nodes_per_block))
    # Ray takes no fractions here, and a block's memory is not known until it has joined.
    ray_internals.report_node_groups(
        [
            ({name: math.floor(each[name]) for name in each if _is_reported(name)}, max_count)
            for each, max_count in groups
        ]
    )
    try:
        yield
    finally:
        ray_internals.report_node_groups([])


def _is_reported(resource: str) -> bool:
    return not resource.startswith("node:") and resource not in ("memory", "object_store_memory")
