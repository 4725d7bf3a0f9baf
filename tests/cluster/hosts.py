"""Network namespaces that stand for machines: each has its own loopback, and they meet on a bridge to nowhere else."""

import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple


class Host(NamedTuple):
    address: str
    prefix: list[str]
    """The start of a command that runs there."""


@contextmanager
def separate_hosts(count):
    """Only inside a network namespace, which is the first of the hosts."""

    def run(command):
        subprocess.run(command, shell=True, check=True)

    with ExitStack() as stack:
        run("ip link add hub type bridge")
        stack.callback(run, "ip link delete hub")
        run("ip address add 192.0.2.1/24 dev hub && ip link set hub up")
        hosts = [Host("192.0.2.1", [])]
        for number in range(2, count + 1):
            holder = ["unshare", "--net", "sh", "-c", "echo; read -r _"]
            far = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            far.stdout.readline()
            address, there, link = f"192.0.2.{number}", f"nsenter --net --target {far.pid}", f"link{number}"
            run(f"ip link add {link} type veth peer name far netns {far.pid}")
            stack.callback(run, f"ip link delete {link}")
            run(f"ip link set {link} master hub up")
            run(f"{there} sh -c 'ip address add {address}/24 dev far && ip link set far up && ip link set lo up'")
            hosts.append(Host(address, there.split()))
        yield hosts
