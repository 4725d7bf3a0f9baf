"""Starting a private Ray, also where that is slow or fails."""

import os

import psutil
import pytest
import ray

from tests.waiting import is_gone
from tidemill import TidemillError
from tidemill.cluster.runtime import private
from tidemill.cluster.runtime.private import private_ray

pytestmark = pytest.mark.usefixtures("no_ray")

SERVICES = "import ray._private.services as services; services"


@pytest.fixture
def at_start_of(tmp_path, monkeypatch):
    """Has some code run first in each Python process with that word in its command."""

    def arrange(word, code):
        (tmp_path / "sitecustomize.py").write_text(f"import sys\nif {word!r} in ' '.join(sys.orig_argv):\n    {code}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return arrange


def test_it_has_no_python_process_for_a_dashboard_or_an_autoscaler():
    with private_ray():
        (head,) = [each for each in psutil.Process().children() if "tidemill.cluster.runtime.head" in each.cmdline()]
        python = psutil.Process().exe()
        assert len([each for each in head.children(recursive=True) if each.exe() == python]) == 2  # logs, runtime envs


@pytest.mark.slow
def test_it_starts_though_its_agents_take_longer_than_the_15_s_that_ray_allows(at_start_of):
    at_start_of("agent", "import time; time.sleep(0 if 'worker.py' in ' '.join(sys.orig_argv) else 17)")
    with private_ray():
        task = ray.remote(runtime_env={"env_vars": {"GIVEN": "yes"}})(lambda: os.environ["GIVEN"])
        assert ray.get(task.remote()) == "yes"


@pytest.mark.parametrize(
    ("code", "allowed_s", "cause"),
    [
        ("import ray._private.node as n, time; n.Node.start_raylet = lambda *_: time.sleep(600)", 3, " in 3 s"),
        (f"{SERVICES}.RAYLET_EXECUTABLE = 'false'", 300, ": its raylet has ended with status 1"),
        (f"{SERVICES}.GCS_SERVER_EXECUTABLE = 'false'", 300, ": its gcs_server has ended with status 1"),
        ("import os; os.write(2, b'No luck.'); os._exit(3)", 300, ": its process has ended with status 3. No luck"),
    ],
    ids=["too slow", "a dead raylet", "a dead GCS", "a dead head"],
)
def test_a_start_that_fails_gives_one_message_and_leaves_nothing(at_start_of, monkeypatch, code, allowed_s, cause):
    at_start_of("tidemill.cluster.runtime.head", code)
    monkeypatch.setattr(private, "START_S", allowed_s)
    scratch = private.new_scratch()
    monkeypatch.setattr(private, "new_scratch", lambda: scratch)
    with pytest.raises(TidemillError) as raised, private_ray():
        pass
    assert str(raised.value).startswith(f"Ray did not start{cause}. The load here is") and "\n" not in str(raised.value)
    commands = {each.pid: " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"])}
    assert all(is_gone(pid) for pid, command in commands.items() if str(scratch) in command)
    assert not scratch.exists() and not ray.is_initialized()
