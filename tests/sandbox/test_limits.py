"""What a program can't reach or use up. Each program is harmless, and ends by itself if its limit doesn't hold."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.sandbox import users
from tests.waiting import is_gone, until
from tidemill.sandbox import sandbox
from tidemill.sandbox.config import SandboxConfig

USERS = [users.episode, pytest.param(users.unprivileged_episode, marks=pytest.mark.slow)]
as_each_user = pytest.mark.parametrize("episode", USERS)

FORK = """
import os, time
started = 0
try:
    while started < 12:
        os.fork() or (time.sleep(60), os._exit(0))
        started += 1
except OSError:
    pass
started
"""
FILL = """
import os
try:
    for number in range(6):
        with open(f"{folder}/{{number}}", "wb") as file:
            file.write(bytes(2**20))
except OSError as error:
    print(error.strerror)
"""
FOUR_TIMES_40_MB = """
import os, time
for _ in range(4):
    if not os.fork():
        held = b"x" * 40_000_000
        break
time.sleep(60)
"""
PROCESSES = "import os; sum(map(str.isdigit, os.listdir('/proc')))"


@as_each_user
def test_nothing_of_the_machine_is_in_reach_but_python_and_its_libraries(episode, tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("sesame")
    monkeypatch.setenv("SOME_KEY", "sesame")
    hidden = [str(each) for each in (secret, Path(__file__), Path(sys.prefix, "bin/pytest"))]
    with socket.create_server(("127.0.0.1", 0)) as server:
        files, variables, network, writing, library, user = episode(
            f"import os; [each for each in {hidden} if os.path.exists(each)]",
            "import os; 'sesame' in str(os.environ) + open('/proc/self/environ').read()",
            f"import socket; socket.create_connection({server.getsockname()})",
            f"import os; [each for each in ['/', '/dev', '/usr/lib', {sys.prefix + '/lib'!r}] if os.access(each, 2)]",
            "import psutil, subprocess, sys; subprocess.call([sys.executable, '-c', 'import cloudpickle'])",
            "import os; os.getuid() == 0",
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (files, variables, writing, library, user) == ("[]", "False", "[]", "0", "False")
    assert "ConnectionRefusedError" in network


@as_each_user
def test_processes_are_limited_and_none_outlasts_its_program(episode):
    assert episode(FORK, PROCESSES, FORK, max_processes=5) == ["4", "2", "4"]


@pytest.mark.slow
@as_each_user
def test_memory_is_limited_for_one_process_and_for_all_together(episode):
    small, large, shared = episode("len(b'x' * 40_000_000)", "b'x' * 200_000_000", FOUR_TIMES_40_MB, memory_mb=100)
    assert small == "40000000"
    assert "MemoryError" in large
    assert shared == "The program was ended at its limit of 100 MB of memory."


@as_each_user
def test_files_are_limited_and_a_full_folder_can_be_emptied(episode):
    fills = [FILL.format(folder=folder) for folder in (".", "/dev/shm")]
    unseen = "import ctypes; libc = ctypes.CDLL(None); libc.memfd_create(b'x', 0), libc.unshare(0x10000000)"
    results = episode(*fills, "import os; os.remove('0'); open('new', 'w').write('x')", unseen, folder_mb=2)
    assert results == ["No space left on device", "No space left on device", "1", "(-1, -1)"]


@pytest.mark.slow
@as_each_user
def test_time_is_limited_whether_a_program_works_or_sleeps(episode):
    programs = ["import time; print('so far'); time.sleep(60)", "sum(range(3 * 10**9))"]
    ended = "The program was ended at its limit of 0.3 s."
    assert episode(*programs, timeout_s=0.3) == [f"so far\n{ended}", ended]


def test_a_long_output_keeps_its_start_and_its_end():
    (output,) = users.episode("print('a' * 500_000 + 'z' * 499_999)", max_output_bytes=100)
    assert output == "a" * 50 + "\n[999900 bytes left out]\n" + "z" * 49


@pytest.mark.slow
def test_each_sandbox_has_its_own_count_of_processes():
    holding = "import subprocess, time; [subprocess.Popen(['sleep', '60']) for _ in range(4)]; time.sleep(60)"
    with subprocess.Popen(users.command(holding, timeout_s=60)) as other:
        try:
            until(lambda: sleepers(other.pid) == 4)
            assert users.episode(FORK, max_processes=5) == ["4"]
        finally:
            other.kill()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [list, users.unprivileged])
def test_a_sandbox_dies_with_a_parent_that_is_killed(wrap):
    command = users.command("import subprocess; subprocess.run(['sleep', '60'], start_new_session=True)", timeout_s=60)
    with subprocess.Popen(wrap(command), cwd="/") as started:
        until(lambda: sleepers(started.pid))
        family = [top := psutil.Process(started.pid), *top.children(recursive=True)]
        parent = next(each for each in family if each.cmdline() == command)
        os.kill(parent.pid, 9)
        until(lambda: all(is_gone(each.pid) for each in family), timeout_s=30)


def sleepers(pid):
    children = psutil.Process(pid).children(recursive=True)
    try:
        return sum(each.name() == "sleep" for each in children)
    except psutil.NoSuchProcess:
        return 0


def test_a_suspension_is_left_out_of_a_programs_time_but_no_wait_for_a_cpu_and_not_without_end(monkeypatch):
    from tidemill.sandbox.inside import supervisor

    seconds = SimpleNamespace(system=0.0, own=0.0)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: seconds.system))
    monkeypatch.setattr(supervisor, "_own_seconds", lambda: seconds.own)
    usage = supervisor.Usage()

    def after(system_s, own_s=0):
        seconds.system, seconds.own = seconds.system + system_s, seconds.own + own_s
        return usage._clock()

    assert [after(0.5), after(3600), after(5, own_s=5)] == [0.5, 0.5, 5.5]
    assert [after(2) for _ in range(10)][-2:] == [5.5, 7.5]


def test_a_long_request_outlasts_the_sockets_own_timeout(monkeypatch):
    monkeypatch.setattr(sandbox, "_LOOK_S", 0.001)
    with sandbox.Sandbox(SandboxConfig()) as box:
        assert box.run(code=f"print(len({'x' * 2**20!r}))").stdout == f"{2**20}\n"
