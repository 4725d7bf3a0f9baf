"""Where a job's Ray can't form. `tests/run/test_slurm_job.py` has the runs on a real Slurm."""

import os

import pytest

from tidemill.cluster.config import ClusterConfig
from tidemill.cluster.runtime import slurm_job
from tidemill.cluster.runtime.connection import connecting
from tidemill.cluster.runtime.private import is_connected
from tidemill.cluster.state import live_nodes
from tidemill.core.errors import InputError, RunError

pytestmark = pytest.mark.usefixtures("no_ray")


def node_addresses():
    with connecting(ClusterConfig(address="slurm"), expects_other_machines=False) as connect:
        connect()
        return [node.ip for node in live_nodes()]


@pytest.fixture
def in_job(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_JOB_NUM_NODES": "3"}.items():
        monkeypatch.setenv(name, value)


def test_it_is_refused_on_a_login_node(in_job, monkeypatch):
    monkeypatch.delenv("SLURMD_NODENAME")
    with pytest.raises(InputError, match="this is not a node of a Slurm job"):
        node_addresses()


def test_it_is_refused_without_srun(in_job, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="srun: command not found"):
        node_addresses()


@pytest.mark.isolated
def test_a_job_of_one_node_has_a_ray_on_loopback(in_job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    assert node_addresses() == ["127.0.0.1"]


@pytest.mark.isolated
@pytest.mark.parametrize(
    ("srun", "wait_s", "message"),
    [("exit 3", 120, "has ended with status 3"), ("exec sleep 600", 0, "2 of the job's 3 nodes did not join")],
)
def test_nothing_runs_unless_all_nodes_join(in_job, monkeypatch, tmp_path, srun, wait_s, message):
    (tmp_path / "srun").write_text(f"#!/bin/sh\n{srun}\n")
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(slurm_job, "START_S", wait_s)
    monkeypatch.setattr(slurm_job, "_EXIT_TIMEOUT_S", 0)
    with pytest.raises(RunError, match=message):
        node_addresses()
    assert not is_connected()
