"""A real Slurm on this machine, whose nodes each declare 8 CPUs and 2 GPUs.

It signals every process of a step, as sites without cgroups do. That is the harder case for us.
"""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.cluster.hosts import Host
from tests.waiting import unavailable, until

CONFIG = """
ClusterName=test
SlurmctldHost={host}({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=2
MinJobAge=3600
GresTypes=gpu,scratch
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
NODE = "NodeName=n{number} NodeHostname={host} NodeAddr={address} Port={port} CPUs=8 Gres=gpu:2,scratch:9"
GRES = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\nName=scratch Count=9 Flags=CountOnly\n"
TWO_ON_LOOPBACK = [Host("127.0.0.1", [])] * 2


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue():
    """The state of each job that hasn't ended."""
    return dict(line.split() for line in ask("squeue", "--noheader", "--format=%A %T").splitlines())


def field(job, name):
    return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:200").strip()


def preempt(job):
    """Submit a job that wants this one's nodes, and wait until Slurm has chosen it."""
    nodes = f"--nodelist={field(job, 'NodeList')}"
    ask("sbatch", "--partition=urgent", "--exclusive", nodes, "--output=/dev/null", "--wrap=true")
    until(lambda: field(job, "PreemptTime") != "N/A")


def start_again(job):
    """A job that is requeued would wait for two minutes."""
    until(lambda: field(job, "State") == "PENDING", 240)
    ask("scontrol", "update", f"JobId={job}", "StartTime=now+2")


class Slurm:
    def __init__(self, stack):
        self._stack = stack

    def start(self, *command):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def start_controller(self):
        self.controller = self.start("slurmctld", "-D")
        until(lambda: "UP" in subprocess.run(["scontrol", "ping"], capture_output=True, text=True).stdout)


@contextmanager
def real_slurm(monkeypatch, hosts=TWO_ON_LOOPBACK):
    """Only inside a network namespace. It has a node on each host, and its controller on the first."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        unavailable("needs Debian's slurmctld, slurmd, slurm-client and munge")
    # Slurm's name lookup finds nothing on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as stack:
        folder, slurm = Path(name), Slurm(stack)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        own, numbered = socket.gethostname().partition(".")[0], list(enumerate(hosts, 1))
        nodes = "\n".join(NODE.format(number=n, host=own, address=each.address, port=17000 + n) for n, each in numbered)
        (folder / "slurm.conf").write_text(
            CONFIG.format(host=own, controller=hosts[0].address, folder=folder, nodes=nodes)
        )
        (folder / "gres.conf").write_text(GRES)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{each}-file={folder}/munge.{each}" for each in ("key", "log", "pid", "seed")]
        slurm.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        slurm.start_controller()
        for number, host in numbered:
            slurm.start(*host.prefix, "slurmd", "-D", "-N", f"n{number}")
        until(lambda: ask("sinfo", "--noheader", "--format=%D %T").split() == [str(len(hosts)), "idle"])
        yield slurm
