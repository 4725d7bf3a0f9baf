"""Where a run's ranks and engines go, and with how many threads. No I/O.

Rank 0 is on the driver's node, like the store: that node has the model and the run's folder, and doesn't leave. On
CPUs everything is there. With GPUs the ranks fill one node after another, and the engines take what is left, or
share those of the ranks. A teacher or a judge has a GPU that is then free on the driver's node, or else shares that of
rank 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tidemill.cluster.autoscale.lease import on_node
from tidemill.cluster.state import Node
from tidemill.core.errors import DeviceError
from tidemill.model.config import ModelConfig
from tidemill.run.config import RunConfig
from tidemill.serving.actors.shell import Placement
from tidemill.serving.colocation import ColocatedPlacement


@dataclass(frozen=True)
class Placements:
    ranks: list[Placement]
    engines: list[Placement]
    auxiliary: dict[str, Placement]
    """The teacher and the auxiliary models, by section."""
    is_local: bool
    """Every rank is on the driver's node, and so is every server that they broadcast to."""


def place_actors(config: RunConfig, device: str, cores: int, own: Node, nodes: Sequence[Node]) -> Placements:
    """`cores` are those of the driver's node that the run may use."""
    ranks, engine = config.train.ranks, config.engine
    free = {node.id: int(node.available.get("GPU", 0)) for node in [own, *nodes]}
    if device == "cuda" and not free[own.id]:
        lack = "others hold those that Ray has here" if own.total.get("GPU") else "Ray has none to give on this node"
        raise DeviceError(f'model.device: torch sees a GPU, but {lack}. Free one, or set model.device = "cpu".')
    total_free = sum(free.values())

    def place(gpus: int, peers: int) -> Placement:
        # In a synchronous run, trainer and engines take turns at the cores.
        sharing = ranks + engine.replicas if config.train.max_staleness else peers
        model = replace(config.model, device=device, threads=config.model.threads or max(1, cores // sharing))  # type: ignore[arg-type]
        if device != "cuda":
            return Placement(model, 0, on_node(own.id))
        if (node := next((node for node, count in free.items() if count >= gpus), None)) is None:
            if engine.colocate:
                raise DeviceError(f"train.ranks = {ranks} needs as many GPUs. Ray has {total_free} free.")
            together = f", {engine.gpus} of them on one node for each engine" if engine.gpus > 1 else ""
            raise DeviceError(
                f"train.ranks = {ranks} and engine.replicas = {engine.replicas} need "
                f"{ranks + engine.replicas * engine.gpus} GPUs{together}. Ray has {total_free} free."
            )
        free[node] -= gpus
        # Soft, so that if the node dies, the replacement goes to any other that has room.
        return Placement(model, gpus, NodeAffinitySchedulingStrategy(node, soft=node != own.id))

    trainer = [place(1, ranks) for _ in range(ranks)]
    if engine.colocate:
        threads = config.model.threads or max(1, cores // max(1, engine.replicas))
        replicas = [_beside(trainer, number, engine.gpus, threads) for number in range(engine.replicas)]
    else:
        replicas = [place(engine.gpus, engine.replicas) for _ in range(engine.replicas)]
    attached = [Placement(replace(config.model, threads=1), 0, on_node(own.id), url=url) for url in engine.urls]
    others, sharing = {}, []
    for section, other in config.other_models.items():
        its = "cpu" if other.url or other.device == "cpu" else device
        model = ModelConfig(name=str(other.name), device=its, dtype=other.dtype, threads=config.model.threads or cores)  # type: ignore[arg-type]
        others[section] = Placement(model, int(its == "cuda" and free[own.id] > 0), on_node(own.id))
        free[own.id] -= int(others[section].gpus)
        sharing += [section] if its == "cuda" and not others[section].gpus else []
    if sharing:
        share = 10_000 // (len(sharing) + 1) / 10_000  # Ray's smallest part
        trainer[0] = replace(trainer[0], gpus=share)
        others |= {section: replace(others[section], gpus=share) for section in sharing}
    broadcasts = engine.weight_sync == "broadcast"
    is_local = all(each.strategy.node_id == own.id for each in trainer + (replicas if broadcasts else []))
    return Placements(trainer, replicas + attached, others, is_local and not (broadcasts and config.fleet.provider))


def _beside(trainer: Sequence[Placement], number: int, gpus: int, threads: int) -> Placement:
    ranks = range(number * gpus, (number + 1) * gpus)
    if len({trainer[rank].strategy.node_id for rank in ranks}) > 1:
        raise DeviceError(
            f"engine.gpus is {gpus}, and a server would share the GPUs of ranks {ranks[0]} to {ranks[-1]}, which are "
            "on several nodes. Choose a number that divides each node's free GPUs."
        )
    return ColocatedPlacement(replace(trainer[0].model, threads=threads), ranks=ranks)
