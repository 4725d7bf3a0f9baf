"""What goes onto each node of a block, and whether a config's fleet can work at all. It needs no Ray."""

import math
import os
from dataclasses import dataclass, replace

from tidemill.cluster.providers import check_provider
from tidemill.cluster.runtime.private import is_connected
from tidemill.core.errors import InputError
from tidemill.model.config import ModelConfig
from tidemill.rollout.scheduler.amounts import check_amounts, fit_on
from tidemill.run.config import RunConfig


@dataclass(frozen=True)
class NodePlan:
    runners: int
    engines: int
    gpus_per_engine: float
    engine_model: ModelConfig


def plan_node(config: RunConfig) -> NodePlan:
    fleet, each_runner = config.fleet, config.scheduler.runner_resources
    check_amounts(each_runner)
    node = fleet.node_resources()
    # Unless it is stated, a node's memory is not known before the node has come.
    needs = {name: amount for name, amount in each_runner.items() if amount and (name != "memory" or name in node)}
    room = {name: fit_on(name, amount, node) for name, amount in needs.items()}
    runners = fleet.runners_per_node or max(1, min([fleet.cpus, *room.values()]))
    for name, fit in room.items():
        if fit < runners:
            key = {"CPU": "cpus", "GPU": "gpus"}.get(name, "resources")
            raise InputError(
                f"scheduler.runner_resources: a node's {runners} runners need {needs[name] * runners:g} of {name}, "
                f"and a block's node has {node.get(name, 0):g}, with room for {fit}. Raise fleet.{key}."
            )

    held = needs.get("GPU", 0)
    free_gpus = fleet.gpus - (math.ceil(runners / fit_on("GPU", held, {"GPU": 1})) if 0 < held < 1 else runners * held)
    each = config.engine.gpus
    engines = int(free_gpus // each) if fleet.engines_per_node is None else fleet.engines_per_node
    if each > 1 and engines * each > free_gpus:
        raise InputError(f"fleet.engines_per_node: {engines} servers need {engines * each} GPUs. Raise fleet.gpus.")
    share = each / math.ceil(engines / free_gpus) if engines and free_gpus else 0.0
    model = replace(config.model, device="cuda" if share else "cpu", threads=max(1, fleet.cpus // max(1, engines)))
    return NodePlan(runners, engines, share, model)


def check_fleet(config: RunConfig) -> None:
    fleet, ranks = config.fleet, config.train.ranks
    if ranks > 1 and not (config.engine.separate_engines or (fleet.provider and plan_node(config).engines)):
        raise InputError(f"train.ranks is {ranks}, and a sharded trainer can't sample. Set engine.replicas, say to 1.")
    if not fleet.provider:
        return
    for key in ("min_blocks", "init_blocks"):
        if getattr(fleet, key) > fleet.max_blocks:
            raise InputError(f"fleet.{key} is {getattr(fleet, key)}, above fleet.max_blocks, {fleet.max_blocks}.")
    for name, amount in fleet.resources.items():
        if name in ("CPU", "GPU") or amount < 0 or amount % 1:
            rule = "Its amounts are whole numbers from 0, and CPUs and GPUs are set by fleet.cpus and fleet.gpus"
            raise InputError(f"fleet.resources has {name} = {amount:g}. {rule}.")
    fleet.drain_seconds()
    plan_node(config)
    if fleet.provider == "ray" and not (config.cluster.address or is_connected()):
        raise InputError('fleet.provider is "ray", which needs a cluster that scales itself. Set cluster.address.')
    wanted = fleet.max_blocks * fleet.nodes_per_block * fleet.gpus
    if fleet.provider == "local" and wanted and wanted > len(spare := spare_gpus(config)):
        raise InputError(f"fleet: the blocks may need {wanted} of GPU, and this machine has {len(spare)} to spare.")
    check_provider(fleet)


def spare_gpus(config: RunConfig) -> list[str]:
    """The GPUs of this machine that local blocks may have: all except the first ones, which ranks and replicas take."""
    if not config.fleet.gpus:
        return []
    import torch

    from tidemill.model.device import choose_device

    named, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    gpus = named.split(",")[:count] if named else [*map(str, range(count))]
    taken = config.train.ranks + (0 if config.engine.colocate else config.engine.replicas * config.engine.gpus)
    return gpus[taken:] if choose_device(config.model.device).type == "cuda" else gpus
