"""Whole runs whose nodes come and go."""

import json
import signal
import subprocess
import threading

import psutil
import pytest

from tests import gated, project
from tests.cluster.nodes import Nodes, external_ray, hiding
from tests.waiting import is_gone, until
from tidemill import TidemillError, train
from tidemill.cluster import drain, snapshot
from tidemill.cluster.autoscale import block_table
from tidemill.cluster.runtime.connection import joined
from tidemill.run.monitor import live

pytestmark = pytest.mark.isolated

PROVIDER = """
import os, pathlib, signal, subprocess
from tidemill.cluster import BlockState, JobStatus

class Processes:
    def __init__(self, prefix, switches):
        self.prefix, self.switches, self.jobs = prefix, pathlib.Path(switches), {}

    def submit(self, job):
        if (self.switches / "refuse").exists():
            raise RuntimeError("out of budget")
        with job.log.open("w") as log:
            environment = os.environ | job.environment
            process = subprocess.Popen([*self.prefix, *job.command], env=environment, stdout=log, stderr=log)
        self.jobs[str(process.pid)] = process
        return str(process.pid)

    def status(self, ids):
        if (self.switches / "silent").exists():
            raise TimeoutError("the line is dead")
        if (self.switches / "broken").exists():
            raise SystemExit("no quota")
        return {id: JobStatus(BlockState.RUNNING) for id in ids if self.jobs[id].poll() is None}

    def cancel(self, ids):
        for id in ids:
            self.jobs[id].kill()
            self.jobs[id].wait()
"""


def own_provider(config, gates, prefix=()):
    (config.parent / "provider.py").write_text(PROVIDER)
    arguments = f"{{ prefix = {json.dumps(prefix)}, switches = {json.dumps(str(gates))} }}"
    return ["fleet.provider=provider.py:Processes", f"fleet.args={arguments}"]


@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_blocks_on_another_host_with_no_shared_files_bring_engines_that_have_the_current_weights(
    config, gates, model_folder, far_host, rank
):
    provider = own_provider(config, gates, [*far_host, *hiding(config.parent, model_folder, "/dev/shm")])
    options = ["fleet.engines_per_node=1", "train.steps=3", "train.tasks_per_step=1", "train.learning_rate=0.01"]
    with gated.training(config, gates, *provider, *options, f"model.lora.rank={rank}") as run:
        ((job, first),) = run.until_busy(1).items()
        assert sorted(node["ip"] for node in run.status()["nodes"]) == ["192.0.2.1", "192.0.2.2"]
        run.let_go(first)
        until(lambda: run.status()["run"]["step"] == 1 and run.until_busy(1)[job] != first)

        # The job is killed, and forgotten, while its provider doesn't answer.
        run.let_go("silent")
        until(lambda: "the line is dead" in run.printed)
        below = psutil.Process(int(job)).children(recursive=True)
        psutil.Process(int(job)).kill()
        until(lambda: run.blocks("DRAINING") and all(is_gone(each.pid) for each in below))
        assert len(run.status()["blocks"]) == 1
        (gates / "silent").unlink()
        assert job not in run.until_busy(1)
        ledger = run.finish()

    gated.assert_each_trained_once(ledger, 3)
    assert [entry.get("interruptions") for entry in ledger] == [None, 1, None]
    for line in project.lines(run.out / "metrics.jsonl"):
        assert line["reward/parts/by_replica"] == 1 and line["rollout/computed_tokens"] > 0
        assert line["train/tokens"] > 0 and line["train/logprob_gap"] < 1e-4


@pytest.fixture
def far_host():
    """The start of a command that runs in a network namespace of its own, at 192.0.2.2. We are 192.0.2.1 to it."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read -r _"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        far.stdout.readline()
        there = f"nsenter --net --target {far.pid}"
        for command in (
            f"ip link add near type veth peer name far netns {far.pid}",
            "ip address add 192.0.2.1/24 dev near && ip link set near up",
            f"{there} sh -c 'ip address add 192.0.2.2/24 dev far && ip link set far up && ip link set lo up'",
        ):
            subprocess.run(command, shell=True, check=True)
        yield there.split()
        subprocess.run(["ip", "link", "delete", "near"], check=True)


def test_status_finds_a_run_whose_head_takes_the_first_share_and_ctrl_c_leaves_nothing(config, gates, tmp_path):
    options = ["fleet.provider=local", "fleet.head_runners=1", "fleet.max_blocks=3", "fleet.cpus=2"]
    with gated.training(config, gates, *options, "train.tasks_per_step=3", out=tmp_path / "runs/one") as run:
        until(lambda: sum("task" in each["state"] for each in run.status()["runners"]) == 3)
        status = json.loads(project.command("status", "--json", cwd=tmp_path).stdout)
        assert [(each["state"], each["running_tasks"]) for each in status["blocks"]] == [("RUNNING", 2)]
        assert (len(status["nodes"]), status["run"]["running_tasks"], status["store"]["rows"]) == (2, 3, 0)
        assert status["max_resources"]["CPU"] == status["total"]["CPU"] + 4
        (block_node,) = status["blocks"][0]["nodes"]
        assert {each["class_name"] for each in status["actors"] if each["node_id"] == block_node} == {"Runner"}

        watch = subprocess.Popen([*project.TIDEMILL, "status", run.out, "--watch"], stdout=subprocess.PIPE, text=True)
        assert any("block-1" in line and "RUNNING" in line for line in watch.stdout)
        assert any("task=" in line for line in watch.stdout) and any("Run: " in line for line in watch.stdout)
        below = psutil.Process(run.process.pid).children(recursive=True)
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait() == 130
        watch.communicate()
        assert watch.returncode == 0
    until(lambda: all(is_gone(each.pid) for each in below), 10)
    assert "No run is going" in project.command("status", run.out).stderr


def test_a_fleet_that_can_get_no_more_blocks_saves_and_stops_with_the_providers_error(config, gates, monkeypatch):
    monkeypatch.setattr(block_table, "_ROUNDS_LATER", 2)
    out, options = gates.parent / "run", [*own_provider(config, gates), "train.tasks_per_step=1", "fleet.drain_s=0"]

    def take_the_block_away():
        (gates / until(lambda: list(gates.glob("*.nodes")))[0].stem).touch()
        until(lambda: len(list(gates.glob("*.nodes"))) == 2)
        (gates / "refuse").touch()
        psutil.Process(int(live.ask(out)["blocks"][0]["id"])).terminate()

    threading.Thread(target=take_the_block_away, daemon=True).start()
    with pytest.raises(TidemillError, match=r"(?s)job after job has failed.*provider\.py.*out of budget"):
        train(config, out=out, overrides=options)
    assert [each.name for each in (out / "checkpoints").iterdir()] == ["step-000001"]
    assert "SIGTERM: draining" in next(out.glob("blocks/*/block-1.log")).read_text()


def test_a_provider_with_a_fault_ends_the_run_with_its_traceback(config, gates):
    (gates / "broken").touch()
    with pytest.raises(TidemillError, match=r"(?s)fails again and again.*provider\.py.*no quota"):
        train(config, overrides=own_provider(config, gates, ["sh", "-c", "exec sleep 600"]))


@pytest.fixture
def address(monkeypatch):
    with external_ray(monkeypatch, "--num-cpus=0") as address:
        yield address


@pytest.fixture
def nodes(address):
    with joined(address, "test"), Nodes() as nodes:
        yield nodes


def test_a_cluster_that_scales_itself_is_asked_for_resources_and_gets_them_back(address, nodes, config, gates):
    options = [f"cluster.address={address}", "fleet.provider=ray", "fleet.max_blocks=2", "fleet.max_idle_s=1"]
    with gated.training(config, gates, *options, "fleet.resources={licence=1}", "train.steps=1") as run:
        until(lambda: len(snapshot().pending_placement_groups) == 2)
        assert snapshot().pending_placement_groups[0].bundles == ({"CPU": 1, "licence": 1},)
        until(lambda: "no node has 1 of CPU or 1 of licence yet" in run.printed)

        first, second = (nodes.add(prefix=hiding(config.parent), licence=1) for _ in range(2))
        one, other = run.until_busy(2).values()
        run.let_go(one)
        until(lambda: snapshot().available["licence"] == 1)

        drain(run.nodes_of(other)[0], deadline_s=0)
        until(lambda: set(run.nodes_of(other)) == {first, second})
        gated.assert_each_trained_once(run.finish(), 2)
    until(lambda: snapshot().available.get("licence") == snapshot().total["licence"] == 1)


def test_a_node_ends_itself_when_its_run_is_killed_though_the_ray_lives_on(address, config, gates):
    with gated.training(config, gates, f"cluster.address={address}", "fleet.provider=local") as run:
        run.until_busy(1)
        (log,) = run.out.glob("blocks/*/*.log")
        below = psutil.Process(run.process.pid).children(recursive=True)
        run.process.kill()
        until(lambda: all(is_gone(each.pid) for each in below), 30)
    assert "The run has let this node go" in log.read_text()
    assert "No run is going" in project.command("status", run.out).stderr
