import http.client
import json
from urllib.parse import urlsplit

import psutil
import pytest

from tests.dashboard import folders
from tests.project import command


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    folders.make(root / "shown/a", steps=1), folders.make(root / "private", steps=1)
    with folders.serving(root / "shown") as url:
        yield urlsplit(url).port


def get(port, path, host="localhost:9000"):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path, headers={"Host": host})
    with connection.getresponse() as response:
        return response.status, response.read()


def test_it_listens_on_loopback_alone(port):
    listening = [each for each in psutil.net_connections("tcp") if each.status == "LISTEN" and each.laddr.port == port]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


@pytest.mark.parametrize("path", ["/", "/internal/runs"])
def test_it_answers_only_to_this_machine_s_names(port, path):
    hosts = ["127.0.0.1", f"LOCALHOST:{port}", "[::1]:1", "other.test", "localhost.other.test", "127.0.0.1@other.test"]
    assert [get(port, path, host)[0] for host in hosts] == [200, 200, 200, 403, 403, 403]


def test_it_shows_nothing_beyond_the_folders_that_it_was_given(port):
    assert [run["name"] for run in json.loads(get(port, "/internal/runs")[1])] == ["a"]
    assert [get(port, path)[0] for path in ("/internal/config?run=../private", "/../server.py")] == [404, 404]


@pytest.mark.parametrize(
    "wrong", ["step=x", "row=-1", f"row={2**64}", "split=../x", "search=" + "a" * 1001], ids=lambda wrong: wrong[:12]
)
def test_a_bad_filter_is_refused_by_name(port, wrong):
    status, body = get(port, f"/internal/groups?run=a&{wrong}")
    assert status == 400 and wrong.partition("=")[0] in json.loads(body)["error"]


@pytest.mark.slow
def test_a_wrong_folder_or_port_gets_one_message(port, tmp_path):
    for arguments, message in [([tmp_path / "nowhere"], "There is no folder"), (["--port", port], "can't be used")]:
        finished = command("dashboard", *arguments, cwd=tmp_path)
        assert (finished.returncode, finished.stderr.count("\n"), message in finished.stderr) == (2, 1, True)
