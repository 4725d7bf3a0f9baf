import os
import socket

import pytest
import torch

from tests.run.config.test_config import SMALLEST, load
from tidemill import TidemillError
from tidemill.cluster import Job
from tidemill.cluster.config import walltime_seconds
from tidemill.cluster.providers.local import LocalProvider
from tidemill.cluster.runtime.connection import joined, own_address
from tidemill.run.config.node_plan import check_fleet, plan_node, spare_gpus

pytestmark = pytest.mark.usefixtures("no_ray")


def config(tmp_path, *overrides):
    return load(tmp_path, SMALLEST, "fleet.provider=local", *overrides)


@pytest.mark.parametrize(
    ("overrides", "plan"),
    [
        (["fleet.cpus=8"], (8, 0, 0)),
        (["fleet.cpus=8", "scheduler.runner_resources={CPU=3}"], (2, 0, 0)),
        (["fleet.cpus=8", "fleet.gpus=2"], (8, 2, 1)),
        (["fleet.gpus=2", "fleet.engines_per_node=3"], (1, 3, 0.5)),
        (["fleet.cpus=2", "fleet.gpus=3", "scheduler.runner_resources={GPU=0.6}"], (2, 1, 1)),
    ],
)
def test_a_node_gets_the_runners_that_fit_and_an_engine_for_each_free_gpu(tmp_path, overrides, plan):
    found = plan_node(config(tmp_path, *overrides))
    assert (found.runners, found.engines, found.gpus_per_engine) == plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["fleet.min_blocks=2"], "above fleet.max_blocks"),
        (["fleet.resources={GPU=1}"], "set by fleet.cpus and fleet.gpus"),
        (["scheduler.runner_resources={licence=1}"], "need 1 of licence.*Raise fleet.resources"),
        (["fleet.walltime=2h"], "hours:minutes:seconds"),
        (["fleet.walltime=2", "fleet.drain_s=100"], "might drain as soon as it starts"),
        (["fleet.provider=ray"], "Set cluster.address"),
        (["fleet.provider=pbs"], 'Built in: "local", "slurm" and "ray"'),
        (["fleet.provider=json:loads"], "must be a class with the methods"),
        (["fleet.gpus=100"], "may need 100 of GPU"),
    ],
)
def test_a_fleet_that_could_never_work_is_refused(tmp_path, overrides, message):
    with pytest.raises(TidemillError, match=message):
        check_fleet(config(tmp_path, *overrides))


def test_a_wall_time_may_have_days_hours_minutes_and_seconds_and_is_rounded_up_to_minutes():
    texts = ["90", "1:30", "1:30:00", "1-2", "1-2:03", "1-2:03:04", "0", "unlimited"]
    assert list(map(walltime_seconds, texts)) == [5400, 120, 5400, 93600, 93780, 93840, float("inf"), float("inf")]


def test_local_nodes_each_get_gpus_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    provider = LocalProvider([], spare_gpus(config(tmp_path, "fleet.gpus=1", "model.device=cpu")))
    os.mkfifo(said := tmp_path / "said")
    command = ["sh", "-c", f'echo "$CUDA_VISIBLE_DEVICES" > {said}; sleep 60']
    with os.fdopen(os.open(said, os.O_RDWR)) as lines:
        jobs = [
            provider.submit(Job(command=command, environment={}, nodes=nodes, cpus=1, gpus=1, log=tmp_path / "log"))
            for nodes in (2, 1)
        ]
        try:
            assert sorted(lines.readline().strip() for _ in range(3)) == ["4", "5", "6"]
        finally:
            provider.cancel(jobs)


@pytest.mark.parametrize("address", ["head", "ray://head:10001", "head:99999", ":6379", "head:port"])
def test_an_address_of_the_wrong_form_is_refused(address):
    with pytest.raises(TidemillError, match='as "host:6379"'), joined(address, "cluster.address"):
        pass


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(TidemillError, match=f"nothing answers at {address}"), joined(address, "cluster.address"):
            pass


def test_the_host_must_be_an_address_of_this_machine():
    assert own_address("localhost") == "127.0.0.1"
    with pytest.raises(TidemillError, match=r"is not this machine, whose addresses are .*127\.0\.0\.1"):
        own_address("192.0.2.200")
