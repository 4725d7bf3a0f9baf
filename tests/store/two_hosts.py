"""A store and its client in two network namespaces, joined by a virtual cable. Run it in a namespace of its own."""

import subprocess
import sys
from pathlib import Path

import torch

from tests.store.processes import within
from tidemill import store

HERE, THERE = "192.0.2.1", "192.0.2.2"
VALUES = torch.arange(10 * 2**20, dtype=torch.int32).view(10, -1)


def sh(commands):
    subprocess.run(commands, shell=True, check=True)


def far_side():
    print("started", flush=True)
    address = input()
    sh(f"ip address add {THERE}/24 dev far && ip link set far up")
    client = store.connect(address)
    client.put({"x": VALUES, "text": list("abcdefghij")}, global_step=0)
    rows = client.get_columns(client.get_meta(["x", "text"], 10, 0, "train"))
    assert rows["x"].equal(VALUES) and rows["text"] == list("abcdefghij")
    assert client._context.mapped_units.file(0) is None
    print("holding", flush=True)
    input()
    with within(10):
        try:
            client.get_meta(["x"], 1, 1, "train", timeout=None)
        except store.UnavailableError:
            print("cut off", flush=True)


def near_side():
    command = ["unshare", "--net", sys.executable, "-m", "tests.store.two_hosts", "far"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as far:
        assert far.stdout.readline() == "started\n"
        sh(f"ip link set lo up && ip link add near type veth peer name far netns {far.pid}")
        sh(f"ip address add {HERE}/24 dev near && ip link set near up")
        with store.serve(units=2, lease_s=2, host=HERE) as server, store.connect(server.address) as client:
            print(server.address, file=far.stdin)
            assert far.stdout.readline() == "holding\n"
            with Path("/proc/self/net/dev").open() as counters:
                carried = next(line.split() for line in counters if "near:" in line)
            assert min(int(carried[1]), int(carried[9])) > VALUES.nbytes

            # No connection is closed: the packets just stop.
            sh(f"nsenter --net=/proc/{far.pid}/ns/net ip neighbour replace {HERE} lladdr 02:00:00:00:00:01 dev far")
            sh(f"ip neighbour replace {THERE} lladdr 02:00:00:00:00:02 dev near")
            print("cut", file=far.stdin)
            assert client.get_columns(client.get_meta(["x"], 10, 0, "train", timeout=20))["x"].equal(VALUES)
            assert far.stdout.readline() == "cut off\n"
    assert far.returncode == 0


if __name__ == "__main__":
    far_side() if sys.argv[1:] == ["far"] else near_side()
