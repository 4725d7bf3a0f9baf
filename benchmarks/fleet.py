"""A SIMULATION: the same load and queue delays through Tidemill's strategy, Parsl's real one and a fixed fleet.

    make bench-env
    .venv/bin/python benchmarks/fleet.py [--cases steady bursty ...] [--seeds 3] [--json]

No node is started, and the clock is simulated. `parts/fleet/simulation.py` has the cluster and the loads. A figure is
the median over the seeds. A side is stopped after twelve hours, or half an hour in which no episode has ended. In the
JSON, `ours` and `peer` are node-hours, and the peer is whichever of Parsl's strategies finishes on fewer.
"""

import json
import math

from parts.fleet.simulation import CASES, IDLE_S, SLOTS, Node, Simulation
from parts.harness import Figures, comparison, medians, new_parser, require_peers, run_part, show

from tidemill.cluster import Block, BlockState, Strategy
from tidemill.cluster.autoscale.load import Load
from tidemill.cluster.config import FleetConfig

PARSL = ["simple", "htex_auto_scale"]


def tidemill(case: str, seed: int) -> Figures:
    simulation = Simulation(CASES[case], seed)
    strategy = Strategy(slots_per_block=SLOTS, max_blocks=simulation.case.max_nodes, max_idle_s=IDLE_S)
    load = Load(FleetConfig().patience)
    simulation.on_batch = lambda: load.record_batch(simulation.outstanding)

    def scale() -> None:
        held = [node for node in simulation.nodes.values() if not node.is_draining]
        waits_s = [node.starts_at - node.submitted_at if node.serves else math.inf for node in held]
        outstanding = load.outstanding(simulation.outstanding, len(held) * SLOTS, waits_s, simulation.now)
        decision = strategy.decide(outstanding, list(map(_block, simulation.nodes.values())), simulation.now)
        for name in decision.remove:
            simulation.drain(name)
        for _ in range(decision.add):
            simulation.submit()

    return simulation.run(scale)


def _block(node: Node) -> Block:
    state = BlockState.DRAINING if node.is_draining else BlockState.RUNNING if node.serves else BlockState.PENDING
    return Block(node.id, state, node.submitted_at, len(node.episodes), node.idle_since)


def fixed(case: str, seed: int) -> Figures:
    """Just enough nodes for the peak, asked for at the start and held to the end."""
    simulation = Simulation(CASES[case], seed)
    peak = simulation.case.in_flight or max(simulation.case.batches)
    for _ in range(min(simulation.case.max_nodes, -(-peak // SLOTS))):
        simulation.submit()
    return simulation.run(lambda: None)


def parsl(case: str, seed: int, strategy: str) -> Figures:
    return run_part("parts.fleet.peer", case, str(seed), strategy, is_peer=True)


def main() -> None:
    parser = new_parser(__doc__, cases=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    require_peers()

    print("A simulation: no node is started, and the clock is not real.")
    results, seeds = {}, range(arguments.seeds)
    for case in arguments.cases:
        sides = {side.__name__: medians([side(case, seed) for seed in seeds]) for side in (tidemill, fixed)}
        sides |= {f"parsl_{name}": medians([parsl(case, seed, name) for seed in seeds]) for name in PARSL}
        for side, figures in sides.items():
            show(f"{case}, {side}", figures, ",.1f")
        finished = {side: each["node_hours"] for side, each in sides.items() if each["percent_done"] == 100}
        peers = (hours for side, hours in finished.items() if side.startswith("parsl"))
        results[case] = comparison(finished["tidemill"], *peers) | {"sides": sides}
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
