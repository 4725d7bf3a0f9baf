"""Recurrent layers over a packed batch, against each sequence alone through plain transformers."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.waiting import unavailable
from tidemill.model import language_model
from tidemill.model.attention.interface import ForwardContext
from tidemill.model.attention.layout import Layout
from tidemill.model.cpu.self_check import why_no_kernels
from tidemill.model.language_model import LanguageModel
from tidemill.model.recurrent import interface, rules
from tidemill.trainer.packing import TokenSequence, pack

# Slow decays, so that a state that went astray would still show many tokens later.
_SLOW_DECAY = {"A_log": -3.0, "dt_bias": 0.0}
ALL_WAYS = pytest.mark.parametrize("with_kernels", [False, True], ids=["torch", "kernels"])


def module(kind):
    built = tiny.module(kind)
    for name, weight in built.named_parameters():
        if (value := _SLOW_DECAY.get(name.rpartition(".")[2])) is not None:
            weight.data.normal_(value, 0.5)
    return built


def fast_model(kind, with_kernels=False):
    if with_kernels and (reason := why_no_kernels(torch.float32)):
        unavailable(reason)
    with patch.object(language_model, "has_recurrent_kernels", return_value=with_kernels):
        model = LanguageModel(module(kind))
    assert model.plain_reason is None, model.plain_reason
    return model


@cache
def both(kind, with_kernels):
    return fast_model(kind, with_kernels), module(kind)


def packed(model, sequences):
    """The hidden states of each sequence."""
    (batch,) = pack([TokenSequence(np.array([*each, 0]), np.array([len(each)]), 1.0) for each in sequences], 10**6)
    hidden = model.hidden(torch.from_numpy(batch.tokens), ForwardContext(Layout(batch.spans, model.device)))
    found = {member: hidden[span.path] for member, span in zip(batch.members, batch.spans, strict=True)}
    return [found[index] for index in range(len(sequences))]


def assert_as_alone(model, reference, sequences):
    ours = torch.cat(packed(model, sequences))
    alone = torch.cat([reference.base_model(torch.tensor([each]), use_cache=False)[0][0] for each in sequences])
    torch.testing.assert_close(ours, alone, atol=2e-4, rtol=0)
    direction = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    found, expected = (
        torch.autograd.grad(hidden, [*each.base_model.parameters()], direction)
        for hidden, each in ((ours, model.module), (alone, reference))
    )
    floor = 1e-3 * max(each.norm() for each in expected)
    for (name, _), own, gradient in zip(reference.base_model.named_parameters(), found, expected, strict=True):
        assert (own.to_dense() - gradient).norm() <= 1e-3 * max(gradient.norm(), floor), name


@ALL_WAYS
@pytest.mark.parametrize("kind", tiny.RECURRENT)
def test_no_state_passes_between_packed_samples(kind, with_kernels):
    """Rows are in sorted order, so the kept sample has a sibling and an unrelated sample on each side."""
    model, kept = both(kind, with_kernels)[0], [20, 21, 22, 30, 31, 32, 33]

    def with_neighbours(token):
        others = [[10, *[token] * 5], [20, 21, 22, 25, token, token], [20, 21, 22, 35, token], [40, token, token]]
        return packed(model, [kept, *others])[0]

    hidden = with_neighbours(5)
    assert torch.equal(hidden, with_neighbours(50))
    (gradient,) = torch.autograd.grad(hidden[-1, 0], model.module.get_input_embeddings().weight)
    assert gradient.to_dense().any(1).nonzero()[:, 0].tolist() == kept


@ALL_WAYS
@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(3, 4), min_size=1, max_size=7), min_size=1, max_size=5))
def test_any_tree_of_prefixes_gives_the_states_and_gradients_of_its_sequences(with_kernels, sequences):
    assert_as_alone(*both("qwen3_5_text", with_kernels), sequences)


def long_and_many():
    random = np.random.default_rng(0)
    prompt = random.integers(3, 61, 70).tolist()
    answers = [[3 + index, *random.integers(3, 61, size)] for index, size in enumerate([75, 66, 20, 0, 0, *[2] * 4])]
    return [*([*prompt, *answer] for answer in answers), [*prompt[:33], 1], [1] * 17]


@pytest.mark.parametrize("way", ["torch", "kernels", pytest.param("fused", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "qwen3_5_text")) for kind in tiny.RECURRENT]
)
def test_segments_may_take_several_calls(kind, way, monkeypatch):
    """With no GPU kernel here, transformers' torch function gets the arguments that the kernel would."""
    monkeypatch.setattr(rules, "CALL_TOKENS", 64)
    monkeypatch.setattr(rules, "CALL_TOKENS_BY_CHANNEL", 64)
    monkeypatch.setattr("tidemill.model.recurrent.scan.CALL_SEGMENTS", 3)
    monkeypatch.setattr(interface, "_may_fuse", lambda _: way == "fused")
    monkeypatch.setattr(interface, "_is_installed", lambda _: True)
    assert_as_alone(*both(kind, way == "kernels"), long_and_many())


def test_a_layer_that_does_something_else_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(rules, "EPSILON", 10.0)
    assert LanguageModel(module("qwen3_5_text")).plain_reason == "it gives other logits on a packed batch"


def test_a_recurrence_of_an_unknown_kind_takes_the_plain_path():
    assert LanguageModel(tiny.module("minimax")).plain_reason.startswith("its recurrent layers are of an unknown kind")


def test_a_kernel_that_fails_in_the_model_s_own_type_leads_to_the_plain_path(monkeypatch):
    def refuse(rule, tokens, state, run=rules.DeltaRule.run):
        if tokens.value.dtype == torch.bfloat16:
            raise RuntimeError("no such kernel")
        return run(rule, tokens, state)

    monkeypatch.setattr(rules.DeltaRule, "run", refuse)
    model = LanguageModel(module("qwen3_5_text"), torch.bfloat16)
    assert model.plain_reason == "it fails on a packed batch (no such kernel)"
    assert len(tiny.generate(tiny.engine(model), [tiny.request([5, 6, 7])])[0].completion) == 8


@pytest.mark.parametrize("forgets", [False, True])
def test_a_fused_kernel_that_ignores_its_first_state_leads_to_the_plain_path(monkeypatch, forgets):
    def run(rule, tokens, state, run=rules.DeltaRule.run):
        return run(rule, tokens, state * (not (forgets and rule.is_fused)))

    monkeypatch.setattr(rules.DeltaRule, "run", run)
    monkeypatch.setattr("tidemill.model.recurrent.scan._checked", set())
    monkeypatch.setattr(interface, "_may_fuse", lambda input: input.dtype == torch.bfloat16)
    monkeypatch.setattr(interface, "_is_installed", lambda _: True)
    reason = LanguageModel(tiny.module("qwen3_5_text"), torch.bfloat16).plain_reason
    assert "gives a wrong result" in reason if forgets else reason is None


def test_a_caller_s_own_packed_sequences_still_reach_transformers_function():
    def own(input, cu_seqlens=None):
        return "kept apart"

    own.__wrapped__ = lambda input, **_: "in torch"
    switch = interface._Switch(own, None, "fla")
    assert [switch(torch.ones(1), cu_seqlens=each) for each in (None, [0, 1])] == ["in torch", "kept apart"]
