import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.waiting import until
from tidemill.cluster.providers.job_script import job_script
from tidemill.cluster.runtime.own_job import LISTEN

ECHO = [sys.executable, "-S", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]


def run(*arguments):
    return subprocess.run(["bash", "-c", job_script(*arguments)], capture_output=True, text=True)


@settings(max_examples=25)
@given(st.lists(st.text(st.sampled_from(list("a \n\t'\"`$(){};&|<>*?~#!\\%é"))), max_size=5), st.booleans())
def test_any_argument_arrives_as_it_is(arguments, has_others):
    assert json.loads(run([], [*ECHO, *arguments], [["true"]] if has_others else []).stdout) == arguments


def test_set_up_lines_share_a_shell_with_the_command():
    setup = ["export A='one two' # a comment", "if true; then\n  cd /\nfi"]
    assert run(setup, ["sh", "-c", 'echo "$A in $PWD"']).stdout == "one two in /\n"


@pytest.mark.parametrize(("line", "status"), [("false && true", 1), ("no-such-command '%s'", 127), ("echo 'open", 2)])
def test_a_set_up_line_that_fails_is_named_and_nothing_runs_after_it(line, status):
    finished = run(["true", line, "echo later"], ["echo", "command"])
    assert (finished.returncode, finished.stdout) == (1, "")
    assert finished.stderr.endswith(f"failed with status {status}: {line}\n")


def test_a_job_of_several_nodes_passes_sigterm_to_the_first_and_waits_for_the_others(tmp_path):
    first = ["sh", "-c", "trap 'touch drained; exit' TERM; touch started; while sleep 0.02; do :; done"]
    other = ["sh", "-c", "until test -e drained; do sleep 0.02; done; sleep 0.2; touch left"]
    job = subprocess.Popen(["bash", "-c", job_script([], first, [other])], cwd=tmp_path)
    until((tmp_path / "started").exists)
    job.send_signal(signal.SIGTERM)
    assert job.wait() == 0 and (tmp_path / "left").exists()


@pytest.mark.parametrize(("last", "status"), [("goodbye", 0), ("0: SIGTERM", -signal.SIGTERM)])
def test_only_a_signals_name_from_the_listener_drains_a_single_node(tmp_path, monkeypatch, last, status):
    """It says more than a pipe holds, so its first lines have been read when it ends."""
    (srun := tmp_path / "srun").write_text(f"#!/bin/sh\nyes {'welcome' * 100} | head -200\necho {last}\ntouch said\n")
    srun.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    node = ["sleep", "60"] if status else ["sh", "-c", "until test -e said; do sleep 0.02; done"]
    assert run([], node, [], LISTEN).returncode == status
