import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from tests.engine.test_embedded import COMMON, PROMPTS, assert_exact
from tests.tiny import engine, generate, request
from tidemill.core.errors import RunError
from tidemill.engine import bursts, decoders
from tidemill.model.attention import decoding
from tidemill.model.language_model import LanguageModel

# GPT-2 and mixtures of experts read tensors on the host.
CAPTURABLE = [kind for kind in tiny.FAST if kind not in ("gpt2", "qwen3_moe", "gpt_oss")]
SAMPLINGS = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.6, "temperature": 0.7}, {"top_k": 9, "top_p": 0.8}]


class Recording(TorchDispatchMode):
    """A CUDA graph's rules on the CPU: a replay runs the same kernels on the same memory, and no Python."""

    def __init__(self, function):
        super().__init__()
        self.calls = []
        with self:
            function()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags)
        is_plain_index = kernel is torch.ops.aten.index.Tensor and all(i.dtype == torch.long for i in args[1])
        assert is_plain_index or not waits, f"{kernel} makes the host wait"
        self.calls.append((kernel, args, kwargs or {}, result := kernel(*args, **kwargs or {})))
        assert kernel is not torch.ops.aten.lift_fresh.default or not result.ndim, "a copy from the host"
        return result

    def replay(self):
        for kernel, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.fixture
def captures(monkeypatch, device):
    """The graphs that get captured: real ones on CUDA, and recordings on the CPU."""
    made, capture = [], bursts.run_and_capture if device == "cuda" else lambda function: Recording(function).replay
    monkeypatch.setattr(bursts, "run_and_capture", lambda function: made.append(capture(function)) or made[-1])
    if device == "cpu":
        monkeypatch.setattr(
            decoders, "BurstSampler", lambda *arguments: bursts.BurstSampler(*arguments[:-1], as_graph=True)
        )
    return made


def mixed():
    """Some of them are equal, so that they sample the same tokens into different slots."""
    return [
        request(prompt, seed=number, max_new_tokens=3 + 4 * number, **sampling)
        for prompt in PROMPTS
        for number, sampling in enumerate(SAMPLINGS)
    ]


def assert_as_one_by_one(requests, kind="llama", device="cpu", vocabulary=None, **options):
    vocabulary = vocabulary or tiny.Letters([tiny.END])
    expected = generate(engine(LanguageModel(tiny.module(kind)), vocabulary), requests())
    serving = engine(LanguageModel(tiny.module(kind).to(device)), vocabulary, burst_tokens=5, **options)
    for answer, alone in zip(generate(serving, requests()), expected, strict=True):
        assert (answer.tokens, answer.finish_reason) == (alone.tokens, alone.finish_reason)
        assert answer.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.parametrize("kind", tiny.FAST)
def test_bursts_give_the_answers_of_single_tokens(kind, device):
    assert_as_one_by_one(mixed, kind, device)


@pytest.mark.parametrize("options", [{"cache_tokens": 40}, {"max_sequences": 2}, {"max_step_tokens": 3}])
def test_bursts_give_the_same_answers_under_any_limit(options):
    assert_as_one_by_one(mixed, **options)


def test_keys_may_be_gathered_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_GATHERED", 1000)
    assert_as_one_by_one(mixed)


@pytest.mark.parametrize("kind", CAPTURABLE)
def test_an_iteration_never_waits_for_the_device_and_can_be_replayed(kind, device, captures):
    assert_as_one_by_one(mixed, kind, device, cuda_graphs=True)
    assert 1 <= len(captures) <= 2 + (kind in tiny.RECURRENT)  # whose states move once, as they grow


def test_a_graph_is_made_again_when_it_no_longer_fits(device, captures):
    serving = engine(LanguageModel(tiny.module().to(device)), burst_tokens=4, cuda_graphs=True)
    long = torch.randint(61, (1000,), generator=torch.Generator().manual_seed(0)).tolist()
    batches = [
        ([request(COMMON)], 1),
        ([request(COMMON[::-1])], 1),
        ([request(COMMON, seed=seed) for seed in range(3)], 2),  # more rows
        ([request(COMMON, seed=seed, top_k=1) for seed in range(3)], 3),  # a filter
        ([request(long, seed=seed, max_new_tokens=4) for seed in range(3)], 4),  # longer paths
        ([request(long[::-1], seed=seed, max_new_tokens=4) for seed in range(3)], 5),  # the cache has moved
        ([request(COMMON)], 6),  # far fewer rows
    ]
    for requests, graphs_so_far in batches:
        for answer in generate(serving, requests):
            assert_exact(answer, tiny.module())
        assert len(captures) == graphs_so_far


def test_a_step_samples_a_whole_burst_but_not_past_the_longest_answer():
    serving, answer = engine(burst_tokens=5), request(COMMON, max_new_tokens=7)
    serving.add(answer)
    assert (serving.step(), len(answer.completion)) == ([], 5)
    assert (serving.step(), serving.computed_tokens) == ([answer], len(COMMON) + 7)


def test_a_row_may_run_past_a_learnt_embedding_s_last_position():
    prompt = torch.randint(3, 61, (1022,), generator=torch.Generator().manual_seed(0)).tolist()
    assert_as_one_by_one(lambda: [request(prompt), request(COMMON)], "gpt2")


def test_a_stop_string_ends_an_answer_within_a_burst():
    (free,) = generate(engine(), [request(COMMON)])
    (answer,) = generate(engine(burst_tokens=8), [request(COMMON, stop=(tiny.Letters().decode(free.completion[1:3]),))])
    assert (answer.finish_reason, answer.completion, len(answer.logprobs)) == ("stop", free.completion[:3], 3)


def test_a_later_turn_reuses_what_a_burst_computed():
    serving = engine(burst_tokens=4)
    (first,) = generate(serving, [request(COMMON)])
    before = serving.computed_tokens
    (second,) = generate(serving, [request([*first.tokens, 4], max_new_tokens=1)])
    assert serving.computed_tokens == before + 1
    assert_exact(second, tiny.module())


def test_logits_that_are_not_finite_are_an_error_in_a_burst_too(device):
    model = LanguageModel(tiny.module().to(device))
    model.module.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(engine(model, burst_tokens=4), [request(COMMON, top_p=0.9)])
