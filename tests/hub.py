"""Stand-ins for the Hugging Face hub: a cache in which a folder's model has the names of real ones, and a mirror."""

import hashlib
import http.server
import shutil
import threading
from contextlib import contextmanager

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REVISION = "0" * 40


def cache_with(cache, model, *names):
    for name in names:
        repository = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(model, repository / "snapshots" / _REVISION)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(_REVISION)
    return cache


class Mirror(http.server.ThreadingHTTPServer):
    """Serves the main branch of `models`, which are folders by name, file by file. All else is 404, listings too.

    With `says_why`, a 404 has the hub's own headers. `faults` are statuses by file name, and `revisions` commits. The
    bytes of the file `stalls` never come.
    """

    request_queue_size = 128  # files are asked for at once, and a connection that finds no room waits a second

    def __init__(self, models, says_why):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.says_why, self.faults, self.revisions, self.asked = models, says_why, {}, {}, []
        self.url, self.stalls = f"http://127.0.0.1:{self.server_port}", None

    def environment(self, cache):
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        mirror, (name, _, file) = self.server, self.path[1:].partition("/resolve/main/")
        mirror.asked.append(file or self.path)
        folder, commit = mirror.models.get(name), {"X-Repo-Commit": mirror.revisions.get(file, _REVISION)}
        status, headers, body = 404, {}, b""
        if file in mirror.faults:
            status = mirror.faults[file]
        elif folder and (folder / file).is_file():
            status, body = 200, (folder / file).read_bytes()
            headers = commit | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        elif mirror.says_why:
            headers = commit | {"X-Error-Code": "EntryNotFound"} if folder else {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if self.server.stalls == self.path.rpartition("/")[2]:
            self.rfile.read()
        else:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mirror(models, says_why=False):
    with Mirror(models, says_why) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
