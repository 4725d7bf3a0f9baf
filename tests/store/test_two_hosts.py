import shutil
import subprocess
import sys

import pytest

from tests.waiting import unavailable

pytestmark = pytest.mark.slow


def test_rows_cross_a_real_network_and_both_sides_notice_when_it_is_cut():
    tools = ["unshare", "nsenter", "ip"]
    if (
        not all(map(shutil.which, tools))
        or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
    ):
        unavailable(f"needs root, and {', '.join(tools)}")
    hosts = subprocess.run(
        ["unshare", "--net", sys.executable, "-m", "tests.store.two_hosts"], capture_output=True, text=True
    )
    assert hosts.returncode == 0, hosts.stderr[-5000:]
