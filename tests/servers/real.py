"""The real servers, as `make vllm` and `make sglang` build them for a CPU."""

import asyncio
import json
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests import tiny
from tests.waiting import is_gone, unavailable, until
from tidemill.cluster.runtime import reaper
from tidemill.engine.config import EngineConfig
from tidemill.engine.servers.backend import Launch
from tidemill.serving.actors.server_client import ServerClient
from tidemill.serving.actors.server_process import ServerProcess, free_port

ROOT = Path(__file__).parents[2]
KEY = "sesame"
# Only vLLM is in the short tier.
SGLANG = pytest.param("sglang", marks=pytest.mark.slow)
KINDS = ["vllm", SGLANG]
AS_ON_A_GPU = {"vllm": ["--worker-extension-cls", "as_on_a_gpu.Extension"], "sglang": []}


def save_model(folder, context=1024, **options):
    """This build of vLLM serves no smaller heads, and SGLang on a CPU would pad a narrower MLP."""
    return tiny.save(folder, "qwen3", head_dim=64, intermediate_size=64, max_position_embeddings=context, **options)


def command(kind, *flags):
    if not (program := ROOT / f".venv-{kind}/bin/{kind}-cpu").exists():
        unavailable(f"needs the real server, which `make {kind}` builds")
    variables = [f"PYTHONPATH={Path(__file__).with_name('extension')}", "VLLM_WORKER_MULTIPROC_METHOD=fork"]
    return ["env", *variables, str(program), "serve", *flags]


def overrides(kind, *flags, replicas=1):
    """For a run that starts its own servers."""
    return [f"engine.kind={kind}", f"engine.replicas={replicas}", f"engine.command={json.dumps(command(kind, *flags))}"]


def processes_of(model):
    """The servers of that model which this process has started, itself or through Ray. Each may have children."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if {str(model), "--port"} <= set(process.cmdline()):
                found.append(process)
    return found


def kill(process):
    process.kill()
    until(lambda: is_gone(process.pid))


def url_of(process):
    words = process.cmdline()
    return f"http://127.0.0.1:{words[words.index('--port') + 1]}"


@contextmanager
def started(kind, model, scratch, *flags, context=1024, **settings):
    """A server as a run would start it. Yields its `kind`, its `url` and its `processes`."""
    usual = {"dtype": "float32", "context_length": context, "gpus": 1, "lora_rank": 0}
    launch = Launch(model=model, port=free_port(), key=KEY, scratch=scratch, **usual | settings)
    config = EngineConfig(kind=kind, command=command(kind, *flags))
    server = ServerProcess(config, launch, "127.0.0.1", scratch / "server.log")
    first, url = psutil.Process(server._process.pid), f"http://127.0.0.1:{launch.port}"
    try:
        asyncio.run(server.until_ready(ServerClient(kind, url, KEY, None).check_ready))
        yield SimpleNamespace(kind=kind, url=url, processes=[first, *first.children(recursive=True)])
    finally:
        with suppress(psutil.NoSuchProcess):
            reaper.kill([*first.children(recursive=True), first])
        server._process.wait()
