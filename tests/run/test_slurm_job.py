"""Whole runs from `examples/slurm/nodes.sbatch`, on a real Slurm whose nodes have a network namespace each."""

import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from tests import gated, project
from tests.cluster.hosts import separate_hosts
from tests.cluster.slurm import ask, field, preempt, queue, real_slurm, start_again
from tests.waiting import until
from tidemill.run.monitor import live

pytestmark = pytest.mark.isolated

SCRIPT = Path(__file__).parents[2] / "examples/slurm/nodes.sbatch"
SHARDED = ["train.ranks=2", "engine.replicas=1", "train.steps=2", "train.tasks_per_step=1"]
# Without GPUs, all models go on the first node. So each Ray node declares one, and this command places the models as
# it does on GPUs, and then has them compute on the CPU.
TIDEMILL = """#!{python}
from dataclasses import replace
from tidemill.cli.app import main
from tidemill.run import components

def place_actors(config, device, *nodes, real=components.place_actors):
    def on_cpu(placements):
        return [replace(each, model=replace(each.model, device="cpu")) for each in placements]

    placed = real(config, "cuda", *nodes)
    return replace(placed, ranks=on_cpu(placed.ranks), engines=on_cpu(placed.engines))

components.place_actors = place_actors
main()
"""


class Job:
    def __init__(self, config, *overrides, script=SCRIPT, gpus="--gres=none"):
        self.out, self._log = config.parent / "runs/config", config.parent / "job.log"
        self._log.unlink(missing_ok=True)
        options = ["--parsable", gpus, "--cpus-per-task=2", "--nodes=3", f"--output={self._log}"]
        self.id = ask("sbatch", *options, script, config, *(f"--set={each}" for each in overrides)).strip()

    @property
    def printed(self):
        return " ".join(self._log.read_text().split())

    def status(self):
        assert self.id in queue(), self.printed
        return live.ask(self.out) or {"run": {}}

    def processes(self):
        found = psutil.process_iter(["environ", "cmdline"])
        return [each for each in found if (each.info["environ"] or {}).get("SLURM_JOB_ID") == self.id]

    def finish(self):
        """Returns its exit status, once it has ended and left nothing behind."""
        until(lambda: self.id not in queue(), 240)
        print(self._log.read_text())
        until(lambda: not self.processes() and not ray_processes(), 30)
        return int(re.search(r" ExitCode=(\d+):0", ask("scontrol", "show", "job", self.id))[1])


def ray_processes():
    return [each for each in psutil.process_iter(["name"]) if re.match("ray|gcs_server", each.info["name"])]


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    (command := tmp_path / "tidemill").write_text(TIDEMILL.format(python=sys.executable))
    command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    with separate_hosts(3) as hosts, real_slurm(monkeypatch, hosts):
        yield [each.address for each in hosts]
        ask("scancel", f"--user={os.getuid()}")
        until(lambda: not queue())


def started_tasks(gates):
    return [each.stem for each in gates.glob("*.nodes")]


def rank_addresses(job):
    status = job.status()
    nodes = {
        each["node_id"] for each in status["actors"] if (each["class_name"], each["state"]) == ("Learner", "ALIVE")
    }
    return {node["ip"] for node in status["nodes"] if node["id"] in nodes}


def assert_demands_a_hidden_token(job):
    environments = [each.info["environ"] for each in job.processes()]
    (token,) = {each["RAY_AUTH_TOKEN"] for each in environments if each.get("RAY_AUTH_MODE") == "token"}
    for raylet in (raylets := [each for each in ray_processes() if each.name() == "raylet"]):
        assert (raylet.environ()["RAY_AUTH_TOKEN"], raylet.environ()["RAY_USAGE_STATS_ENABLED"]) == (token, "0")
    commands = " ".join(word for each in psutil.process_iter(["cmdline"]) for word in each.info["cmdline"] or [])
    assert len(raylets) == 3 and "ray/dashboard/dashboard.py" not in commands
    assert token not in commands + job.printed + ask("scontrol", "show", "job", job.id)


def test_ranks_on_two_nodes_save_before_the_time_limit_and_resume_when_requeued(hosts, config, gates):
    job = Job(config, *SHARDED)
    (first,) = until(lambda: job.status() and started_tasks(gates), 240)
    (gates / first).touch()
    until(lambda: job.status()["run"].get("step") == 1)

    assert sorted(node["ip"] for node in job.status()["nodes"]) == hosts and len(rank_addresses(job)) == 2
    assert_demands_a_hidden_token(job)

    assert not list(job.out.glob("checkpoints/*"))
    ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=9")
    until(lambda: field(job.id, "State") == "PENDING", 240)
    assert len(list(job.out.glob("checkpoints/step-000001/weights-*-of-00002.safetensors"))) == 2

    (gates / "all").touch()
    ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    start_again(job.id)
    assert job.finish() == 0 and re.search(r"Requeuing job .* Resuming after step 1\.", job.printed)
    gated.assert_each_trained_once(project.lines(job.out / "ledger.jsonl"), 2)
    metrics = project.lines(job.out / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2] and (job.out / "model/model.safetensors").exists()
    assert all(line["train/logprob_gap"] < 1e-4 and line["train/grad_norm"] > 0 for line in metrics)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("srun", "gpus"), [("", "--gpus=3"), ("srun --nodes=1 --ntasks=1 ", "--gres=gpu:1")])
def test_a_job_that_is_preempted_resumes_even_if_the_warning_kills_its_nodes(hosts, config, gates, srun, gpus):
    script = config.with_name("nodes.sbatch")
    script.write_text(SCRIPT.read_text().replace("#SBATCH --gres=gpu:8\n", "").replace("\nexec ", f"\nexec {srun}"))
    job = Job(config, *SHARDED, script=script, gpus=gpus)
    until(lambda: job.status() and started_tasks(gates), 240)
    preempt(job.id)
    start_again(job.id)
    (gates / "all").touch()
    assert job.finish() == 0 and "Traceback" not in job.printed and "Error:" not in job.printed
    gated.assert_each_trained_once(project.lines(job.out / "ledger.jsonl"), 2)


def test_the_job_fails_if_a_rank_s_node_dies(hosts, config, gates):
    job = Job(config, *SHARDED)
    until(lambda: job.status() and started_tasks(gates), 240)
    (far,) = rank_addresses(job) - {hosts[0]}
    (raylet,) = [each for each in ray_processes() if f"--node_ip_address={far}" in each.cmdline()]
    raylet.kill()
    assert job.finish() == 1
    assert f"Error: The node at {far} has left the run." in job.printed and "Traceback" not in job.printed
