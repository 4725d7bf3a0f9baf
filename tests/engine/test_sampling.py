import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.tiny import request
from tidemill.core.errors import InputError
from tidemill.engine.sampling import sample

DRAWS = 8000


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "top_k", "top_p"),
    [(11, 1.0, 0, 1.0), (11, 0.5, 0, 1.0), (11, 1.0, 3, 1.0), (11, 1.3, 0, 0.7), (11, 1.0, 6, 0.8), (700, 4, 0, 0.8)],
)
def test_tokens_follow_the_distribution_that_transformers_samples_from(vocabulary, temperature, top_k, top_p):
    logits = torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(1))
    filtered = logits
    for warper in [
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 999),
        TopPLogitsWarper(top_p),
    ]:
        filtered = warper(None, filtered)
    expected = filtered.softmax(-1)[0] * DRAWS

    requests = [request([1], temperature=temperature, top_k=top_k, top_p=top_p, seed=seed) for seed in range(DRAWS)]
    tokens, _ = sample(logits.expand(DRAWS, -1), requests)

    counts = torch.bincount(torch.tensor(tokens), minlength=vocabulary)
    assert torch.equal(counts > 0, expected > 0)
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


def test_rounding_in_the_logits_changes_no_token():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 50_000, generator=generator)
    noisy = logits + 1e-4 * torch.randn(logits.shape, generator=generator)
    first, second = (sample(each, [request([1], seed=seed) for seed in range(200)])[0] for each in (logits, noisy))
    assert first == second


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": 0}, {"top_k": -1}, {"max_new_tokens": 0}, {"stop": ("",)}]
)
def test_impossible_options_are_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        request([1], **options)
