"""The benchmarks' plain loop is a fair peer only if it does the same work."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
import torch

from tidemill.engine.config import EngineConfig
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.config import TrainerConfig


@pytest.fixture
def gpu_step(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu_step")


def test_the_plain_loop_has_tidemills_gradient(gpu_step):
    # Prompts of two lengths and many ids that end an answer, so that there is padding on both sides.
    work = gpu_step.Work([[5, 6, 7, 8], [5, 9]], 4, 6, frozenset(range(1500, 2048)))
    module, twin = (gpu_step.random_module(gpu_step.TINY_SHAPE, torch.device("cpu")) for _ in range(2))
    ours = gpu_step.TidemillLoop(work, LanguageModel(module), EngineConfig(), TrainerConfig())
    answers, advantages = ours.sample(), [1.0, -0.5, 0.25, -2.0, 0.5, 1.5, -1.0, 0.75]
    padded = torch.zeros(8, 10, dtype=torch.long)
    for row, answer in zip(padded, answers, strict=True):
        row[4 - answer.prompt_length :][: len(answer.tokens)] = torch.tensor(answer.tokens)

    expected = ours.train(answers, advantages)
    plain = gpu_step.PlainLoop(work, twin, torch.float32, micro_batch=3).train(padded, advantages)
    assert plain["response_tokens"] == expected["response_tokens"] < 8 * 6
    assert plain["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.fixture
def benchmark(gpu_step, device, monkeypatch):
    """Runs the tiny case, with these figures in place of those that each side's real step reports."""

    def run(**figures):
        for side, loop in {"ours": gpu_step.TidemillLoop, "peer": gpu_step.PlainLoop}.items():
            monkeypatch.setattr(
                loop, "step", lambda self, step=loop.step, side=side: step(self) | figures.get(side, {})
            )
        monkeypatch.setattr(sys, "argv", ["gpu_step.py", "--tiny", "--device", str(device), "--runs", "1", "--json"])
        gpu_step.main()

    return run


def test_the_gpu_benchmarks_ratio_says_how_many_times_as_fast_tidemill_is(benchmark, capsys):
    benchmark(ours={"seconds": 2.0}, peer={"seconds": 6.0})
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"tiny": {"ours": 2, "peer": 6, "ratio": 3}}


@pytest.mark.parametrize("wrong", [{"logprob_gap": 1.0}, {"grad_norm": 0.0}, {"response_tokens": 1}], ids=str)
def test_the_gpu_benchmark_gives_no_result_for_a_step_that_did_other_work(benchmark, wrong):
    with pytest.raises(SystemExit, match="No result"):
        benchmark(ours=wrong)


def test_peers_get_the_allocator_settings_that_tidemill_has(gpu_step):
    from parts.harness import KEEP_PAGES

    from tidemill.serving.actors.shell import MALLOC_TUNABLES

    assert KEEP_PAGES == MALLOC_TUNABLES


def test_a_side_s_result_is_found_among_other_output(gpu_step, tmp_path):
    from parts.harness import run_part

    code = "import sys\nfrom parts.harness import send_result\nprint('{a')\nsend_result(sys.argv[1:])\nprint('[b')"
    (tmp_path / "side.py").write_text(code)
    assert run_part("side", "x", env={"PYTHONPATH": str(tmp_path)}) == ["x"]
    with pytest.raises(SystemExit, match="No result: missing_side failed"):
        run_part("missing_side")


@pytest.mark.parametrize(("estimate", "fails"), [(41, False), (50, True)])
def test_the_gpu_check_fails_on_an_estimate_that_is_far_off(gpu_step, estimate, fails):
    from gpu_check import GB, Report, memory_table

    estimates = {"tokens": 8192, "gpu_estimate": estimate * GB, "host_estimate": GB}
    lines = iter([estimates | {"gpu": 40 * GB, "host": GB, "load_s": 3, "step_s": 9}, estimates])
    report = Report()
    report.run = lambda *_: json.dumps(next(lines))
    *_, measured, left_out = memory_table(report, ["small", "large"])
    assert measured == f"| small | 8,192 | 40.0 | {estimate}.0 | 1.0 | 1.0 | 3 s | 9 s |" and "too much" in left_out
    assert report.has_failed == fails


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_memory_has_a_child_s_past_spike_and_shared_pages_once(gpu_step, tmp_path):
    from parts.peak_memory import PeakMemory

    (tmp_path / "shared").write_bytes(bytes(100_000_000))
    (tmp_path / "hold.py").write_text("""import mmap, subprocess, sys
with open("shared", "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
pages.find(b"x")
if not sys.argv[1:]:
    sys.exit(subprocess.call([sys.executable, "hold.py", "child"]))
b"x" * 200_000_000
print(flush=True)
sys.stdin.read()
""")
    with subprocess.Popen([sys.executable, "hold.py"], cwd=tmp_path, stdin=PIPE, stdout=PIPE) as parent:
        parent.stdout.readline()
        memory = PeakMemory(parent.pid)
        memory.look()
        memory.look()
    assert 0.3 < memory.figures["model_peak_gb"] < memory.figures["peak_gb"] < 0.36
