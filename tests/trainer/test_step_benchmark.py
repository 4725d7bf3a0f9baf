"""A benchmark is fair only if every side does the same work."""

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
from tidemill.model.text import Tokenizer
from tidemill.trainer.config import TrainerConfig

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def gpu_step(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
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


@pytest.fixture
def step(gpu_step):
    return importlib.import_module("step")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "given", "sampled"), [("reasoning", 44, 256), ("agent", 44 + 5 * 64, 6 * 24)])
def test_the_slow_cases_have_the_stated_tokens_and_no_answer_can_end(step, real_model, tmp_path, name, given, sampled):
    run = step.prepare(name, tmp_path, None, is_tiny=False)
    assert step.token_counts(run.tokenizer, run.case) == {"prompt_tokens": 16 * given, "response_tokens": 16 * sampled}
    assert step.encode(run.tokenizer, run.case.chats[0]) == step.encode(Tokenizer(real_model), run.case.chats[0])
    assert min(run.tokenizer.end_ids) >= json.loads((real_model / "config.json").read_text())["vocab_size"]


@pytest.fixture
def compare_agents(step, model_folder, monkeypatch):
    """Compares two sides that report the stated work of `agent`, but for these figures of the peer's."""
    monkeypatch.setattr(step, "peak_speed", lambda _: 1e11)
    tokenizer = Tokenizer(model_folder)
    run = step.Run(step.CASES["agent"](tokenizer), model_folder, tokenizer, steps=2)
    ours = step.token_counts(tokenizer, run.case) | {"seconds": 2, "seconds_in_model": 1, "grad_norm": 1}
    ours |= {"tokens_through_engine": 1, "tokens_through_trainer": 1, "peak_gb": 4, "model_peak_gb": 3}

    def compare(**peer):
        sides = {"ours": ("Tidemill", lambda _: [{}, ours]), "peer": ("TRL", lambda _: [{}, ours | peer])}
        return step.compare("agent", run, sides, runs=1)

    return compare


def test_the_step_benchmark_gives_memory_beside_time(compare_agents):
    expected = {"ours": 2, "peer": 6, "ratio": 3, "ours_gb": 4, "ours_model_gb": 3, "peer_gb": 5}
    assert compare_agents(seconds=6, peak_gb=5).items() >= expected.items()


@pytest.mark.parametrize("wrong", [{"response_tokens": 2303}, {"prompt_tokens": 1}, {"grad_norm": 0}], ids=str)
def test_the_step_benchmark_gives_no_result_for_a_side_that_did_other_work(compare_agents, wrong):
    with pytest.raises(SystemExit, match="No result: peer"):
        compare_agents(**wrong)
