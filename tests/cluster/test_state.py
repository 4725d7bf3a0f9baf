import dataclasses
import json
import os
import signal
import subprocess
import time

import pytest
import ray

from tests import project
from tests.cluster.nodes import Nodes, external_ray
from tests.waiting import until
from tidemill import TidemillError
from tidemill.cluster import drain, snapshot
from tidemill.cluster.autoscale.lease import on_node
from tidemill.cluster.config import FleetConfig
from tidemill.cluster.providers import open_provider
from tidemill.cluster.runtime import ray_internals
from tidemill.cluster.runtime.connection import joined
from tidemill.cluster.state import autoscaling_limit

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch, external_ray(patch, "--num-cpus=1") as address, joined(address, "test"):
        yield address


@pytest.fixture
def nodes(address):
    with Nodes() as nodes:
        yield nodes
    until(lambda: len(snapshot().nodes) == 1)


def holder(**options):
    class Holder:
        def pid(self):
            return os.getpid()

    return ray.remote(Holder).options(**{"num_cpus": 0} | options).remote()


def find(table, id):
    return next((each for each in table if each.id == id), None)


def test_a_node_joins_fills_up_and_dies(nodes):
    (head,) = snapshot().nodes
    assert (head.name, head.ip, head.draining, head.drain_deadline) == ("127.0.0.1", "127.0.0.1", False, None)
    assert snapshot().max_resources is None

    node = nodes.add("second", CPU=2, licence=3)
    state = snapshot()
    assert (state.total["CPU"], state.available["CPU"], state.available["licence"]) == (3, 3, 3)
    assert (find(state.nodes, node).name, find(state.nodes, node).total["CPU"]) == ("second", 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.total = {}

    actor = holder(name="licensee", num_cpus=0.5, resources={"licence": 3})
    pid = ray.get(actor.pid.remote())
    until(lambda: snapshot().available["licence"] == 0)
    state = snapshot()
    assert (state.total["licence"], state.available["CPU"]) == (3, 2.5)
    assert find(state.nodes, node).available["CPU"] == 1.5
    (listed,) = [each for each in state.actors if each.name == "licensee"]
    assert (listed.state, listed.pid, listed.node_id) == ("ALIVE", pid, node)
    assert listed.class_name.endswith("Holder")
    (worker,) = [each for each in state.workers if each.pid == pid]
    assert (worker.state, worker.node_id) == ("ALIVE", node)

    nodes.kill(node)
    until(lambda: find(snapshot().actors, listed.id).state == "DEAD" and not find(snapshot().nodes, node))
    state = snapshot()
    assert (state.total["CPU"], "licence" in state.total, "licence" in state.available) == (1, False, False)
    assert find(state.workers, worker.id).state == "DEAD"
    with pytest.raises(TidemillError, match="no live node"):
        drain(node)


@pytest.mark.parametrize("deadline_s", [None, 1000])
def test_a_draining_node_offers_nothing_gets_no_work_and_leaves_when_empty(nodes, deadline_s):
    node = nodes.add(CPU=2, licence=2)
    actor = holder(scheduling_strategy=on_node(node))
    pid = ray.get(actor.pid.remote())

    drain(node, deadline_s)
    state = snapshot()
    listed = find(state.nodes, node)
    assert listed.draining
    assert listed.drain_deadline == (deadline_s and pytest.approx(time.time() + deadline_s, abs=30))
    assert set(listed.available.values()) == {0}
    assert (state.total["CPU"], state.available["CPU"], state.available["licence"]) == (3, 1, 0)

    refused = holder(resources={"licence": 1})
    until(lambda: [each.shape for each in snapshot().demand] == [{"licence": 1}])
    assert ray.get(actor.pid.remote()) == pid
    ray.kill(actor)
    until(lambda: not find(snapshot().nodes, node))
    ray.kill(refused)


def test_demand_counts_tasks_and_actors_by_shape(address):
    until(lambda: not snapshot().demand)
    hog = holder(num_cpus=1)
    ray.get(hog.pid.remote())
    task = ray.remote(num_cpus=1)(lambda: None)
    tasks = [task.remote() for _ in range(30)]
    actors = [holder(num_cpus=1), holder(resources={"unicorn": 2}), holder(resources={"unicorn": 2})]

    def counts():
        return [(each.shape, each.ready + each.infeasible + each.backlog) for each in snapshot().demand]

    until(lambda: counts() == [({"CPU": 1}, 31), ({"unicorn": 2}, 2)])
    feasible, infeasible = snapshot().demand
    assert feasible.ready >= 2 and feasible.backlog > 0 and not feasible.infeasible
    assert (infeasible.ready, infeasible.infeasible) == (0, 2)
    assert [each.shape for each in snapshot(max_shapes=1).demand] == [{"CPU": 1}]
    assert snapshot(max_shapes=0).demand == ()

    for actor in [*actors, hog]:
        ray.kill(actor)
    ray.get(tasks)
    until(lambda: not snapshot().demand)


def test_a_placement_group_is_listed_while_it_waits_and_adds_no_keys(nodes):
    bundles = [{"CPU": 1, "licence": 1}, {"CPU": 0.5}]
    group = ray.util.placement_group(bundles, strategy="SPREAD", name="pair")
    (waiting,) = until(lambda: snapshot().pending_placement_groups)
    assert (waiting.id, waiting.name, waiting.strategy) == (group.id.hex(), "pair", "SPREAD")
    assert list(waiting.bundles) == bundles

    nodes.add(licence=1)
    until(lambda: snapshot().available["CPU"] == 0.5)
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0)
    actors = [holder(num_cpus=1, scheduling_strategy=inside) for _ in range(2)]
    until(lambda: [each.shape for each in snapshot().demand] == [{"CPU": 1}])
    state = snapshot()
    assert state.pending_placement_groups == ()
    assert not [name for each in (state, *state.nodes) for name in each.total | each.available if "group" in name]
    del actors
    ray.util.remove_placement_group(group)


def test_max_resources_has_the_blocks_of_a_fleet_while_it_is_there(address):
    config = FleetConfig(provider="local", max_blocks=3, nodes_per_block=2, cpus=4, resources={"licence": 1})
    with open_provider(config, []):
        assert snapshot().max_resources == {"CPU": 1 + 3 * 2 * 4, "licence": 6}
        assert autoscaling_limit() is None
    assert snapshot().max_resources is None


@pytest.mark.parametrize(
    ("options", "message"), [({"gpus": 2}, r"2 of GPU.*than 0"), ({"nodes_per_block": 4}, r"4 of CPU.*than 3")]
)
def test_a_block_that_a_cluster_can_never_grow_to_hold_is_refused(address, monkeypatch, options, message):
    with monkeypatch.context() as patch:
        patch.setattr(ray_internals, "_FLEET_GROUP", "workers")
        ray_internals.report_node_groups([({"CPU": 1}, 3)])
    try:
        with pytest.raises(TidemillError, match=message), open_provider(FleetConfig(provider="ray", **options), []):
            pass
    finally:
        ray_internals.report_node_groups([])


def test_the_command_shows_the_same_and_is_listed_as_a_job(address, tmp_path):
    actor = holder(name="\x1b[2J[red]odd", resources={"[bold]unicorn": 1})
    until(lambda: snapshot().demand)

    shown = json.loads(project.command("status", "--json", "--address", address).stdout)
    assert list(shown) == [each.name for each in dataclasses.fields(snapshot())]
    assert shown["total"] == snapshot().total
    (ours,) = [each for each in snapshot().jobs if each.pid == os.getpid()]
    assert (ours.state, ours.node_id) == ("ALIVE", ray.get_runtime_context().get_node_id())
    (its,) = [each for each in shown["jobs"] if each["state"] == "ALIVE" and each["id"] != ours.id]
    until(lambda: find(snapshot().jobs, its["id"]).state == "DEAD")

    tables = project.command("status", cwd=tmp_path, env=os.environ | {"RAY_ADDRESS": address}).stdout
    assert "1 [bold]unicorn" in tables and "\x1b" not in tables
    ray.kill(actor)

    stranger = project.command("status", "--address", address, env=os.environ | {"RAY_AUTH_TOKEN": "wrong"})
    assert stranger.returncode == 2 and "RAY_AUTH_TOKEN" in stranger.stderr and "Traceback" not in stranger.stderr


def test_the_command_prints_none_of_ray_s_own_messages(address, tmp_path, capsys):
    command, output = [*project.TIDEMILL, "status", "--json", "--watch", "--address", address], tmp_path / "output"
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as watch:
        try:
            until(output.read_text)
            actor = holder(resources={"griffin": 1})
            until(lambda: "griffin" in capsys.readouterr().out)  # Ray has told its drivers that it has none
            reports = output.read_text().count('"total"')
            until(lambda: output.read_text().count('"total"') > reports)
        finally:
            watch.send_signal(signal.SIGINT)
    ray.kill(actor)
    assert "griffin" in output.read_text() and "\x1b" not in output.read_text()


@pytest.mark.parametrize(
    "call",
    [
        lambda: drain("0" * 56),
        lambda: drain("nonsense"),
        lambda: drain(snapshot().nodes[0].id, -1),
        lambda: snapshot(-1),
    ],
)
def test_bad_arguments_are_refused(address, call):
    with pytest.raises(TidemillError):
        call()
    assert not any(node.draining for node in snapshot().nodes)
