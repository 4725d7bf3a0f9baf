import math
import os
import re
import shutil
import stat
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from tests import gated, project
from tests.cluster.slurm import ask, field, preempt, queue, real_slurm, start_again
from tests.waiting import until
from tidemill.cluster import BlockState, Job
from tidemill.cluster.config import FleetConfig, walltime_seconds
from tidemill.cluster.providers import slurm
from tidemill.run.monitor import live

pytestmark = pytest.mark.isolated

SLURM = "fleet.provider=slurm"
SLOW_SBATCH = """#!/bin/sh
script=$(cat); kill -9 $PPID; sleep 1
printf %s "$script" | {real} --hold "$@" > {folder}/job
"""
SUBMIT = """
from tidemill.cluster import Job, config
from tidemill.cluster.providers import slurm
with (provider := slurm.SlurmProvider(config.FleetConfig())).cancelling_at_exit():
    provider.submit(Job(command=["true"], environment={}, nodes=1, cpus=1, gpus=0, log="/dev/null"))
"""


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, real_slurm(patch) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    ask("scancel", f"--user={os.getuid()}")
    until(lambda: not queue())


@pytest.fixture
def config(tmp_path, model_folder):
    return gated.make(tmp_path / "project", model_folder, tmp_path / "gates")


def submit(log, *command, **options):
    provider = slurm.SlurmProvider(config := FleetConfig(**options))
    provider.check()
    size = {"nodes": config.nodes_per_block, "cpus": config.cpus, "gpus": config.gpus}
    job = Job(command=command, environment={"GIVEN": "yes"}, log=log, **size)
    return provider, provider.submit(job)


def until_status(provider, job, state):
    return until(lambda: (found := provider.status([job])[job]).state == state and found)


def test_a_run_grows_survives_a_cancellation_and_a_time_limit_shrinks_and_leaves_the_queue_empty(config, tmp_path):
    options = ["train.steps=2", "train.tasks_per_step=3", "fleet.max_blocks=4", "fleet.max_idle_s=2"]
    assert not queue()
    with gated.training(config, tmp_path / "gates", SLURM, *options, "fleet.walltime=30", "fleet.drain_s=140") as run:
        tasks = run.until_busy(3)
        assert queue() == dict.fromkeys(tasks, "RUNNING")
        cancelled, warned, kept = tasks
        assert_token_is_hidden(run, kept)

        ask("scontrol", "update", f"JobId={warned}", "TimeLimit=3")
        ask("scancel", cancelled)
        until(lambda: len(run.nodes_of(tasks[cancelled])) == 2)
        until(lambda: [each for each in run.blocks("DRAINING") if each["id"] == warned])
        (log,) = run.out.glob(f"blocks/*/{next(each['name'] for each in run.blocks('DRAINING'))}.log")
        assert "SIGTERM: draining" in log.read_text()
        run.let_go(tasks[warned])
        until(lambda: warned not in queue())

        run.let_go(tasks[cancelled])
        until(lambda: list(queue()) == [kept])
        assert "no longer needed" in [each["reason"] for each in run.blocks("COMPLETED", "DRAINING")]
        assert "TIMEOUT" not in ask("squeue", "--states=all", "--format=%T")
        ledger = run.finish()
    gated.assert_each_trained_once(ledger, 6)
    assert {str(entry["row"]): entry["interruptions"] for entry in ledger if "interruptions" in entry} == {
        tasks[cancelled]: 1
    }
    assert set(queue().values()) <= {"COMPLETING"}
    until(lambda: not queue())


def assert_token_is_hidden(run, job):
    (token,) = {
        each.info["environ"]["RAY_AUTH_TOKEN"]
        for each in psutil.process_iter(["environ"])
        if "RAY_AUTH_TOKEN" in (each.info["environ"] or {})
    }
    assert not [each for each in psutil.process_iter(["cmdline"]) if token in " ".join(each.info["cmdline"] or [])]
    assert token not in ask("scontrol", "write", "batch_script", job, "-") + ask("scontrol", "show", "job", job)
    assert not [file for file in run.out.rglob("*") if file.is_file() and token.encode() in file.read_bytes()]
    assert {stat.S_IMODE(each.stat().st_mode) & 0o077 for each in [run.out / ".live", *run.out.glob("blocks/*")]} == {0}


def test_a_killed_run_leaves_no_job_running_or_queued(config, tmp_path):
    options = ["fleet.max_blocks=2", "fleet.cpus=8", "fleet.nodes_per_block=2", "fleet.runners_per_node=1"]
    with gated.training(config, tmp_path / "gates", SLURM, *options, "train.tasks_per_step=4") as run:
        until(lambda: sum(each["running_tasks"] for each in run.status()["runners"]) == 2)
        (running,), (waiting,) = run.blocks("RUNNING"), run.blocks("PENDING")
        assert (len(running["nodes"]), waiting["reason"]) == (2, "Resources")
        assert "Resources" in project.command("status", run.out).stdout
        run.process.kill()
        until(lambda: not queue())
    until(lambda: not [each for each in psutil.process_iter(["name"]) if each.info["name"] == "raylet"])


def test_a_wrong_partition_or_a_missing_sbatch_is_one_message_before_anything_starts(config, tmp_path):
    wrong = project.command("train", config, f"--set={SLURM}", "--set=fleet.partition=gpu")
    missing = project.command("train", config, f"--set={SLURM}", env=os.environ | {"PATH": str(tmp_path)})
    assert "invalid partition specified: gpu" in wrong.stderr and "sbatch: command not found" in missing.stderr
    for finished in (wrong, missing):
        assert (finished.returncode, finished.stdout, finished.stderr.count("Error")) == (2, "", 1)
    assert not (config.parent / "runs").exists()


def test_a_set_up_line_that_fails_ends_the_run_with_one_message(config):
    setup = """fleet.setup=['echo "$RAY_AUTH_TOKEN"', 'module load cuda']"""
    finished = project.command("train", config, f"--set={SLURM}", f"--set={setup}", "--set=fleet.max_blocks=2")
    assert finished.returncode == 1 and "Traceback" not in finished.stderr
    for words in ("Error", "FAILED (NonZeroExitCode)", "module: command not found", "127: module load cuda", "<token>"):
        assert (finished.stdout + finished.stderr).count(words) == 1, finished.stderr
    assert not queue()


@pytest.mark.parametrize("name", ["a 'b' $(c) %j.log", "back\\slash %j.log"])
def test_odd_paths_and_arguments_and_an_enclosing_jobs_variables_do_no_harm(tmp_path, monkeypatch, name):
    inherited = {"SLURM_MEM_PER_NODE": "1", "SQUEUE_PARTITION": "other", "SBATCH_EXPORT": "NONE"}
    for variable, value in (inherited | {"SBATCH_ARRAY_INX": "1-2", "SLURM_CPU_BIND": "mask_cpu:0x100"}).items():
        monkeypatch.setenv(variable, value)
    program = "import os, sys; print(sys.argv[1], os.environ['GIVEN'], os.environ.get('SLURM_MEM_PER_NODE'))"
    options = ["--comment two words", "-p main", "--job-name=mine"]
    provider, job = submit(tmp_path / name, sys.executable, "-c", program, "`x`; y", sbatch_options=options)
    until_status(provider, job, BlockState.COMPLETED)
    assert "`x`; y yes None" in (tmp_path / name).read_text().splitlines()
    assert "Comment=two words" in ask("scontrol", "show", "job", job)


@pytest.mark.parametrize("text", ["90", "4:30", "4:30:00", "1-2", "1-2:03", "0-0:0:1", "0:61", "0", "unlimited"])
def test_a_wall_time_is_read_as_sbatch_reads_it(text):
    job = ask("sbatch", "--parsable", "--hold", f"--time={text}", "--wrap=true").strip()
    limit = re.search(r"TimeLimit=(?:UNLIMITED|(?:(\d+)-)?(\d+):(\d+):(\d+))", ask("scontrol", "show", "job", job))
    days, hours, minutes, seconds = map(int, limit.groups("0"))
    theirs = timedelta(days, hours=hours, minutes=minutes, seconds=seconds).total_seconds() if limit[2] else math.inf
    assert walltime_seconds(text) == theirs


def test_a_request_larger_than_the_partition_shows_its_reason_and_is_then_given_up(tmp_path, monkeypatch):
    provider, job = submit(tmp_path / "log", "true", nodes_per_block=3)
    until(lambda: provider.status([job])[job].reason.startswith("Partition"))
    monkeypatch.setattr(slurm, "_UNSCHEDULABLE_TIMEOUT_S", 0)
    assert "it can never start: Partition" in until_status(provider, job, BlockState.FAILED).reason
    assert not queue()


def test_a_reason_with_spaces_a_forgotten_job_and_an_unreachable_controller_are_distinguished(cluster, tmp_path):
    ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    provider, job = submit(tmp_path / "log", "true", nodes_per_block=2)
    until(lambda: " " in provider.status([job])[job].reason)
    assert list(provider.status([job, "999999"])) == [job]
    provider.cancel(["999999"])

    cluster.controller.terminate()
    cluster.controller.wait()
    with pytest.raises(ConnectionError, match="Unable to contact slurm controller"):
        provider.status([job])
    cluster.start_controller()
    assert provider.status([job])[job].state == BlockState.PENDING

    provider.status([])  # as after an sbatch that had timed out, and yet gone through
    assert provider.status([job])[job].state == BlockState.CANCELLED
    subprocess.run(["scontrol", "update", "NodeName=n2", "State=RESUME"])  # unless the restart has forgotten the drain


def test_a_job_of_an_account_that_the_partition_no_longer_allows_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_UNSCHEDULABLE_TIMEOUT_S", 0)
    ask("scontrol", "create", "PartitionName=closing", "Nodes=ALL")
    provider, job = submit(tmp_path / "log", "true", partition="closing", sbatch_options=["--hold"])
    ask("scontrol", "update", "PartitionName=closing", "AllowAccounts=others")
    ask("scontrol", "release", job)
    assert "it can never start: Job's account" in until_status(provider, job, BlockState.FAILED).reason


@pytest.mark.parametrize(
    ("options", "variable", "nodes", "gpus"),
    [
        (["-G 2"], None, 2, 1),
        (["--gres=scratch:1"], None, 1, 1),
        ([], "SBATCH_GPUS_PER_NODE", 1, 1),
        (["--gpus-per-task=2"], None, 1, 2),
    ],
)
def test_each_node_gets_the_gpus_asked_for_and_a_signal_to_the_steps(
    tmp_path, monkeypatch, options, variable, nodes, gpus
):
    if variable:
        monkeypatch.setenv(variable, "2")
    program = "trap 'echo warned; exit' TERM; echo gpus=$CUDA_VISIBLE_DEVICES; while sleep 0.1; do :; done"
    log = tmp_path / "log"
    _, job = submit(log, "sh", "-c", program, sbatch_options=options, nodes_per_block=nodes, gpus=1)
    until(lambda: log.exists() and log.read_text().count("gpus=") == nodes)
    assert [each.count(",") + 1 for each in re.findall(r"gpus=(\S+)", log.read_text())] == [gpus] * nodes
    until(lambda: is_listening(job) or nodes > 1)
    ask("scancel", "--signal=TERM", job)
    until(lambda: "warned" in log.read_text())


def is_listening(job):
    found = psutil.process_iter(["cmdline", "environ"])
    tasks = [each for each in found if (each.info["environ"] or {}).get("SLURM_JOB_ID") == job]
    return any(each.info["cmdline"][:1] == ["/bin/sh"] and "SLURM_STEP_ID" in each.info["environ"] for each in tasks)


def test_a_job_whose_submission_outlives_the_run_is_cancelled(tmp_path):
    (slow := tmp_path / "sbatch").write_text(SLOW_SBATCH.format(real=shutil.which("sbatch"), folder=tmp_path))
    slow.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run([sys.executable, "-c", SUBMIT], env=environment).returncode == -9
    job = until(lambda: (tmp_path / "job").exists() and (tmp_path / "job").read_text().strip())
    until(lambda: "CANCELLED" in ask("squeue", "--states=all", f"--jobs={job}", "--format=%T"), 30)


def test_the_example_s_block_drains_and_its_head_saves_and_resumes_when_they_are_preempted(config, tmp_path):
    gates, out, log = tmp_path / "gates", config.parent / "runs/config", tmp_path / "job.log"
    options = [SLURM, "train.steps=2", "train.tasks_per_step=1", "fleet.sbatch_options=['--nodelist=n2']"]
    options += ["fleet.walltime=60", "fleet.drain_s=900"]
    example = Path(__file__).parents[3] / "examples/slurm/train.sbatch"
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    sbatch = ["sbatch", "--parsable", f"--output={log}", "--gres=none", "--mem=0", "--nodelist=n1"]
    head = ask("env", path, *sbatch, example, config, *(f"--set={each}" for each in options)).strip()

    (first,) = until(lambda: [each.stem for each in gates.glob("*.nodes")], 240)
    (block,) = set(queue()) - {head}
    preempt(block)
    (block_log,) = out.glob("blocks/*/block-1.log")
    drain = until(lambda: re.search(r"draining for up to (\d+) s", block_log.read_text()))
    assert int(drain[1]) <= 290, "the grace time is 300 s"
    (gates / first).touch()
    until(lambda: (live.ask(out) or {"run": {}})["run"].get("step") == 1)

    preempt(head)
    start_again(head)
    (gates / "all").touch()
    until(lambda: not queue(), 240)
    printed = " ".join(log.read_text().split())
    assert (field(head, "State"), field(head, "RestartCnt")) == ("COMPLETED", "1"), printed
    assert re.search(r"The last checkpoint is \S* ?\S*1\. .*Requeuing job .* Resuming after step 1\.", printed), printed
    gated.assert_each_trained_once(ledger := project.lines(out / "ledger.jsonl"), 2)
    assert "interruptions" not in ledger[0]
