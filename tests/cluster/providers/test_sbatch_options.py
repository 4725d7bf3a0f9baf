"""What needs no Slurm. `test_slurm.py` has what a real one makes of these options."""

import os

import pytest

from tidemill import TidemillError
from tidemill.cluster import BlockState
from tidemill.cluster.config import FleetConfig
from tidemill.cluster.providers import slurm
from tidemill.cluster.providers.sbatch_options import sbatch_environment, sbatch_options, sbatch_warnings

NEVER = """QOSMinGRES QOSMaxGRESPerNode AccountNotAllowed QOSNotAllowed QOSMinCpuNotSatisfied QOSMaxGRESPerJob
QOSMaxWallDurationPerJobLimit AssocMaxCpuPerNode AssocMaxGRESMinutesPerJob AssocMaxNodePerJobLimit MaxMemPerLimit
DependencyNeverSatisfied ReservationDeleted InvalidQOS PartitionTimeLimit JobHoldMaxRequeue""".split()  # noqa: SIM905
NEVER += ["Job's QOS not permitted to use this partition (a allows b not c)", "Reservation a was deleted"]
CLEARING = """Priority Resources Dependency BeginTime Reservation Licenses JobHeldUser JobHeldAdmin PartitionDown
QOSMaxGRESPerUser QOSMaxNodePerUserLimit QOSMaxJobsPerUserLimit QOSGrpGRES QOSGrpCPURunMinutesLimit AssocMaxJobsLimit
AssocGrpGRESMinutes MaxNodePerAccount MaxJobsPerAccount MaxGRESRunMinsPerUser Constraints""".split()  # noqa: SIM905
CLEARING += ["ReqNodeNotAvail, Reserved for maintenance", "job requeued in held state"]


def options(*given, **environment):
    return sbatch_options(FleetConfig(gpus=2, sbatch_options=list(given)), "name", environment)


@pytest.mark.parametrize(
    "option",
    [
        "--gres=gpu:a100:1",
        "--gres scratch:1,gpu",
        "--gres=gres/gpu:1",
        "--gres=shard:4",
        "--gres=none",
        "-G1",
        "-G a100:1",
        "-vG 1",
        "--gpus=1",
        "--gpus-per-node 1",
        "--gpus-per-socket=1",
        "--gpus-per-t=1",
        "--tres-per-task=cpu=4,gres/gpu=1",
        "--tres-per-task=gres/gpu:a100:1",
    ],
)
def test_an_option_that_asks_for_gpus_replaces_ours(option):
    assert "gpu:2" not in " ".join(options(option))


@pytest.mark.parametrize(
    "variable", ["GRES=gpu:1", "GPUS=1", "GPUS_PER_NODE=1", "GPUS_PER_TASK=1", "TRES_PER_TASK=gres/gpu=1"]
)
def test_a_variable_that_asks_for_gpus_is_left_out_and_named(variable):
    name, value = variable.split("=", 1)
    environment = {f"SBATCH_{name}": value}
    assert "--gres=gpu:2" in options(**environment)
    assert sbatch_environment(FleetConfig(gpus=2), environment) == {}
    assert [f"SBATCH_{name}" in each for each in sbatch_warnings(FleetConfig(gpus=2), environment)] == [True]
    assert sbatch_environment(FleetConfig(), environment) == environment


def test_a_variable_keeps_what_is_not_a_gpu():
    environment = {"SBATCH_GRES": "gpu:1,scratch:5", "SBATCH_TRES_PER_TASK": "cpu=4,gres/gpu=1"}
    assert "--gres=gpu:2,scratch:5" in options(**environment)
    kept = {"SBATCH_GRES": "scratch:5", "SBATCH_TRES_PER_TASK": "cpu=4"}
    assert sbatch_environment(FleetConfig(gpus=2), environment) == kept


def test_an_option_that_gives_another_count_of_gpus_is_named():
    def warnings(option):
        return [*sbatch_warnings(FleetConfig(gpus=2, nodes_per_block=2, sbatch_options=[option]), {})]

    same = ["--gres=gpu:a100:2", "--gres=gpu:a:1,gpu:b", "-G4", "--gpus-per-node=a100:2", "--tres-per-task=gres/gpu=2"]
    assert not any(map(warnings, [*same, "--gres=shard:4", "--gpus-per-socket=1", "--gres=scratch:1", "--mem=1G"]))
    for option, count in {"--gres=gpu": 1, "--gres=none": 0, "-G a100:2": 1, "--gpus-per-task=4": 4}.items():
        assert f"gives a node {count} of GPU" in warnings(option)[0]


@pytest.mark.parametrize(
    ("walltime", "drain_s", "notice_s", "warnings"),
    [(1, None, 10, 1), (2, 60, 50, 1), (5, 240, 230, 1), (2, 30, 40, 0)],
)
def test_a_block_is_never_warned_as_it_starts_if_less_notice_avoids_that(walltime, drain_s, notice_s, warnings):
    config = FleetConfig(walltime=walltime, drain_s=drain_s)
    assert f"--signal=B:TERM@{notice_s}" in sbatch_options(config, "name", {})
    assert len([*sbatch_warnings(config, {})]) == warnings


def test_other_options_leave_ours_and_other_resources_join_it():
    others = ["--gpu-bind=closest", "--gres-flags=enforce-binding", "--tres-per-task=cpu=4", "--comment=--gpus", "-JG"]
    assert "--gres=gpu:2" in options(*others, SBATCH_GPU_BIND="closest")
    for found in (options("--gres=gpudisk:1", SBATCH_GRES="gpu:1"), options(SBATCH_GRES="gpudisk:1")):
        assert [each for each in found if each.startswith("--gres")][-1] == "--gres=gpu:2,gpudisk:1"


@pytest.mark.parametrize(
    ("given", "environment", "message"),
    [
        (["--qos", "low"], {}, "one whole option"),
        *[([each], {}, "SLURM_CLUSTERS") for each in ("-M other", "-vMother", "--clusters=a", "--cluster a")],
        *[([each], {}, "one job") for each in ("--array=1-2", "--arr=1", "-a1", "-W", "--wait", "--wrap=true")],
        ([], {"SBATCH_CLUSTERS": "other"}, "SBATCH_CLUSTERS is .other."),
        ([], {"SLURM_CLUSTERS": "a,b"}, "one cluster"),
    ],
)
def test_whatever_would_lose_the_job_is_refused(given, environment, message):
    with pytest.raises(TidemillError, match=message):
        options(*given, **environment)


def test_one_cluster_that_every_command_heeds_is_allowed():
    given = ["--cluster-constraint=a", "--wait-all-nodes=1"]
    assert set(given) < set(options(*given, SLURM_CLUSTERS="other", SBATCH_CLUSTERS="overridden"))


def test_only_a_reason_that_can_never_clear_ends_the_wait(tmp_path, monkeypatch):
    """With stand-ins for the commands, since most of these reasons take Slurm's accounting."""
    reasons = {str(job): reason for job, reason in enumerate(NEVER + CLEARING)}
    (tmp_path / "jobs").write_text("".join(f"{job}|PENDING|{reason}\n" for job, reason in reasons.items()))
    for name, line in {"squeue": "cat jobs", "scancel": 'echo "$@" > cancelled'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    provider = slurm.SlurmProvider(FleetConfig())
    assert {each.state for each in provider.status(list(reasons)).values()} == {BlockState.PENDING}

    monkeypatch.setattr(slurm, "_UNSCHEDULABLE_TIMEOUT_S", 0)
    failed = [each.reason for each in provider.status(list(reasons)).values() if each.state == BlockState.FAILED]
    assert failed == [f"it can never start: {reason}" for reason in NEVER]
    assert [reasons[job] for job in (tmp_path / "cancelled").read_text().split()[1:]] == NEVER
