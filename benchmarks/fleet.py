"""A SIMULATION: the same load and queue delays through Tidemill's strategy, Parsl's real one and a fixed fleet.

    make bench-env
    .venv/bin/python benchmarks/fleet.py [--cases steady bursty ...] [--seeds 3] [--json]

No node is started, and the clock is simulated. `fleet_world.py` has the cluster and the loads. A figure is the median
over the seeds. A side is stopped after twelve hours, or half an hour in which no episode has ended. In the JSON,
`ours` and `peer` are node-hours, and the peer is whichever of Parsl's strategies finishes on fewer.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

from fleet_world import CASES, IDLE_S, SLOTS, Node, World

from tidemill.cluster import Block, BlockState, Strategy
from tidemill.cluster.autoscale.load import Load
from tidemill.cluster.config import FleetConfig

HERE = Path(__file__).absolute().parent
PEER_PYTHON = HERE.parent / ".venv-bench/bin/python"
PARSL = ["simple", "htex_auto_scale"]


def tidemill(case: str, seed: int) -> dict[str, float]:
    world = World(CASES[case], seed)
    strategy = Strategy(slots_per_block=SLOTS, max_blocks=world.case.max_nodes, max_idle_s=IDLE_S)
    load = Load(FleetConfig().patience)
    world.on_batch = lambda: load.note_batch(world.outstanding)

    def steer() -> None:
        held = [node for node in world.nodes.values() if not node.is_draining]
        waits_s = [node.starts_at - node.submitted_at if node.serves else math.inf for node in held]
        outstanding = load.outstanding(world.outstanding, len(held) * SLOTS, waits_s, world.now)
        decision = strategy.decide(outstanding, list(map(_block, world.nodes.values())), world.now)
        for name in decision.remove:
            world.drain(name)
        for _ in range(decision.add):
            world.submit()

    return world.run(steer)


def _block(node: Node) -> Block:
    state = BlockState.DRAINING if node.is_draining else BlockState.RUNNING if node.serves else BlockState.PENDING
    return Block(node.id, state, node.submitted_at, len(node.episodes), node.idle_since)


def fixed(case: str, seed: int) -> dict[str, float]:
    """Just enough nodes for the peak, asked for at the start and held to the end."""
    world = World(CASES[case], seed)
    peak = world.case.in_flight or max(world.case.batches)
    for _ in range(min(world.case.max_nodes, -(-peak // SLOTS))):
        world.submit()
    return world.run(lambda: None)


def parsl(case: str, seed: int, strategy: str) -> dict[str, float]:
    command = [PEER_PYTHON, HERE / "fleet_parsl.py", case, str(seed), strategy]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"No result: Parsl failed:\n{finished.stderr[-3000:]}")
    return json.loads(finished.stdout)


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in runs) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    arguments = parser.parse_args()
    if not PEER_PYTHON.exists():
        sys.exit("No result: run `make bench-env` first")

    print("A simulation: no node is started, and the clock is not real.")
    results, seeds = {}, range(arguments.seeds)
    for case in arguments.cases:
        sides = {side.__name__: medians([side(case, seed) for seed in seeds]) for side in (tidemill, fixed)}
        sides |= {f"parsl_{name}": medians([parsl(case, seed, name) for seed in seeds]) for name in PARSL}
        for side, figures in sides.items():
            print(f"{case}, {side}:", ", ".join(f"{name} {value:,.1f}" for name, value in figures.items()), flush=True)
        finished = {side: each["node_hours"] for side, each in sides.items() if each["percent_done"] == 100}
        ours, peer = finished["tidemill"], min(hours for side, hours in finished.items() if side.startswith("parsl"))
        results[case] = {"ours": ours, "peer": peer, "ratio": peer / ours, "sides": sides}
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
