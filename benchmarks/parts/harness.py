"""What the benchmarks share: their flags, starting each side in its own process, and printing figures.

It imports only the standard library, since the peers' environment and a bare GPU machine use it too.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from parts.peak_memory import PeakMemory

BENCHMARKS = Path(__file__).absolute().parents[1]
PEER_PYTHON = BENCHMARKS.parent / ".venv-bench/bin/python"
TIDEMILL = [sys.executable, "-m", "tidemill"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The GLIBC_TUNABLES that Tidemill gives its model processes. Peers get them too, where that helps them.
KEEP_PAGES = ":".join(
    f"glibc.malloc.{each}"
    for each in ("arena_max=1", "mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1", "tcache_count=0", "mxfast=0")
)
_RESULT = "The result as JSON: "

Figures = dict[str, float]


def new_parser(description: str, *, cases: Iterable[str] = (), runs: int = 0) -> argparse.ArgumentParser:
    """A parser with `--json`, and with `--cases` and `--runs` if their defaults are given."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if cases := list(cases):
        parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    if runs:
        parser.add_argument("--runs", type=int, default=runs)
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    return parser


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"No result: {fault}")


def require_peers() -> None:
    require(PEER_PYTHON.exists(), "run `make bench-env` first")


def run_part(
    module: str, *arguments: str, is_peer: bool = False, env: Mapping[str, str] | None = None, cwd: str | None = None
) -> Any:
    """Run that module in a fresh process, with `env` added to its environment. Returns what it gives `send_result`."""
    with _start_part(module, arguments, is_peer, env, cwd) as process:
        return _result_of(module, process)


def measure_part(
    module: str, *arguments: str, is_peer: bool = False, env: Mapping[str, str] | None = None
) -> tuple[Any, Figures]:
    """As `run_part`, and with the part's peak memory."""
    with _start_part(module, arguments, is_peer, env, None) as process, PeakMemory(process.pid) as memory:
        result = _result_of(module, process)
    return result, memory.figures


def measure_command(command: Sequence[str | Path]) -> Figures:
    """Run a command, such as `tidemill train`, without its output. Returns its peak memory."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process, PeakMemory(process.pid) as memory:
        require(process.wait() == 0, f"{shlex.join(map(str, command))} failed")
    return memory.figures


def _start_part(
    module: str, arguments: Sequence[str], is_peer: bool, env: Mapping[str, str] | None, cwd: str | None
) -> subprocess.Popen[str]:
    added = dict(env or {})
    paths = added.get("PYTHONPATH"), str(BENCHMARKS), os.environ.get("PYTHONPATH")
    added["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [PEER_PYTHON if is_peer else sys.executable, "-P", "-m", module, *arguments]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | added, cwd=cwd, stdout=pipe, stderr=pipe, text=True)


def _result_of(module: str, process: subprocess.Popen[str]) -> Any:
    try:
        output, errors = process.communicate()
    finally:
        process.kill()  # if the wait was interrupted
    require(process.returncode == 0, f"{module} failed:\n{errors[-3000:]}")
    return json.loads(output.partition(_RESULT)[2].splitlines()[0])


def send_result(result: object) -> None:
    """Print it for `run_part`, marked so that it is found among the libraries' own output."""
    print(_RESULT + json.dumps(result), flush=True)


def train(command: Sequence[str | Path], out: Path, settings: Iterable[str]) -> list[dict[str, Any]]:
    """Run a training command of Tidemill's, with its output on stderr. Returns the run's metrics."""
    options = [f"--set={each}" for each in settings]
    subprocess.run([*TIDEMILL, *command, "--out", out, *options], stdout=sys.stderr, check=True)
    return read_lines(out / "metrics.jsonl")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def means(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.fmean(each[name] for each in runs) for name in runs[0]}


def medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(each[name] for each in runs) for name in runs[0]}


def comparison(ours: float, *peers: float, is_rate: bool = False) -> Figures:
    """Our figure against the best of the peer's. A ratio above 1 means that Tidemill is better."""
    peer = max(peers) if is_rate else min(peers)
    return {"ours": ours, "peer": peer, "ratio": ours / peer if is_rate else peer / ours}


def show(label: str, figures: Figures, number_format: str = ".4g") -> None:
    print(f"{label}:", ", ".join(f"{name} {value:{number_format}}" for name, value in figures.items()), flush=True)
