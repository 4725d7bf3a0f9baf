"""Updating a server's weights, and comparing what it samples with plain transformers."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM

from tests import tiny

PROMPT = [1, 40, 41, 42]


async def update(client, folder, version):
    """Returns the log-probabilities of `PROMPT`."""
    probe = await client.load(folder, version, PROMPT, is_adapter=False)
    client.open()
    return probe


@cache
def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_exact(request, folders, tolerance=1e-4):
    """Each token has the log-probability that the weights of its version give it."""
    models = map(plain_model, folders)
    plain = [tiny.plain_logprobs(model, request.tokens, request.sampling.temperature) for model in models]
    expected = [plain[version][request.prompt_length - 1 + place] for place, version in enumerate(request.versions)]
    assert (torch.tensor(request.logprobs) - torch.stack(expected)).abs().mean() < tolerance
