import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tests import project
from tests.waiting import unavailable
from tidemill.cluster.runtime.private import private_ray

pytestmark = pytest.mark.slow

# The namespace has what looks like a way out, so that a program would try it. Nothing is at the other end.
NAMESPACE = """
ip link set lo up && ip link add out0 type veth peer name out1 && ip address add 192.0.2.2/24 dev out0 &&
ip link set out0 up && ip link set out1 up && ip route add default via 192.0.2.1 && exec "$@"
"""
LOOPBACK = re.compile(r"(::ffff:)?127\.\d+\.\d+\.\d+|::1")


def addresses_used(tmp_path, program, **environment):
    """Every internet address that `program`, or any process of its, binds, connects or sends to, with the call."""
    tools = ["unshare", "ip", "strace"]
    if (
        not all(map(shutil.which, tools))
        or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
    ):
        unavailable(f"needs root, and {', '.join(tools)}")
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "trace",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "HF_HUB_OFFLINE"))}
    command = ["unshare", "--net", "sh", "-c", NAMESPACE, "sh", *trace, sys.executable, "-c", program]
    subprocess.run(command, env=inherited | environment, check=True)
    pattern = r'^\d+ +(\w+)\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    return set(re.findall(pattern, (tmp_path / "trace").read_text(errors="replace"), re.M))


def test_the_trace_sees_what_a_child_process_does(tmp_path):
    child = "import socket; socket.socket().bind(('192.0.2.2', 0)); socket.socket().connect_ex(('192.0.2.2', 9))"
    program = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert addresses_used(tmp_path, program) == {("bind", "192.0.2.2"), ("connect", "192.0.2.2")}


def test_a_local_run_with_a_local_fleet_uses_no_address_but_loopback_and_leaves_home_alone(tmp_path, model_folder):
    # A hub model that has been downloaded before.
    cached = tmp_path / "hub/models--owner--tiny"
    shutil.copytree(model_folder, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    (home := tmp_path / "home").mkdir()
    reward = f"import os\ndef score(response):\n    assert os.environ['HOME'] == '{home}'\n    return len(response)\n"
    config = project.make(tmp_path / "project", "owner/tiny", reward=reward)

    # Ray is imported first, as a user's program may have done.
    program = f"import ray, tidemill; tidemill.train('{config}', overrides=['fleet.provider=local'])"
    used = addresses_used(tmp_path, program, HOME=str(home), HF_HUB_CACHE=str(tmp_path / "hub"))

    assert {("bind", "127.0.0.1"), ("connect", "127.0.0.1")} <= used
    assert {(call, address) for call, address in used if not LOOPBACK.fullmatch(address)} == set()
    assert list(home.iterdir()) == []


def test_each_private_ray_demands_a_token_of_its_own_and_restores_the_environment(no_ray):
    before, tokens = dict(os.environ), []
    for _ in range(2):
        with private_ray():
            tokens.append(os.environ["RAY_AUTH_TOKEN"])
            assert ray.get(ray.remote(lambda: str(Path.home())).remote()) == str(Path.home())
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            if len(tokens) == 2:
                program = f"import ray; ray.init('{ray.get_runtime_context().gcs_address}')"
                stale = os.environ | {"RAY_AUTH_TOKEN": tokens[0]}
                stranger = subprocess.run([sys.executable, "-c", program], env=stale, capture_output=True, text=True)
                assert stranger.returncode != 0 and "AuthenticationError" in stranger.stderr
        assert not ray.is_initialized()
    assert {name: os.environ.get(name) for name in ("RAY_AUTH_TOKEN", "HOME")} == {
        name: before.get(name) for name in ("RAY_AUTH_TOKEN", "HOME")
    }
