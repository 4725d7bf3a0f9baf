"""Choosing each request's next token from its logits.

A token depends only on the request's logits and seed: not on the rest of the batch, nor on the device.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.engine.request import Request, Sampling

# The nucleus nearly always lies among this many tokens, which spares sorting the vocabulary.
_LIKELY_NUCLEUS = 256


def sample(logits: Tensor, requests: Sequence[Request]) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each row of `logits`, [requests, vocabulary]."""
    temperatures = logits.new_tensor([request.sampling.temperature for request in requests])
    greedy = temperatures == 0
    logprobs = (logits / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)

    weights = logprobs.exp()
    rows_by_filter: dict[Sampling, list[int]] = {}
    for row, request in enumerate(requests):
        if request.sampling.top_k or request.sampling.top_p < 1:
            only = Sampling(top_k=request.sampling.top_k, top_p=request.sampling.top_p)
            rows_by_filter.setdefault(only, []).append(row)
    for only, rows in rows_by_filter.items():
        chosen = weights[rows]
        weights[rows] = chosen * (chosen >= _least_kept(chosen, only.top_k, only.top_p))

    tokens = _draw(weights, requests)
    if any(request.sampling.temperature == 0 for request in requests):
        tokens = torch.where(greedy, logits.argmax(-1), tokens)
    return tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist()


def _least_kept(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """The smallest probability [rows, 1] that survives top-k, and then top-p of what is left."""
    vocabulary = probabilities.shape[1]
    top = probabilities.topk(min(top_k or _LIKELY_NUCLEUS, vocabulary)).values
    if top_p == 1:
        return top[:, -1:]
    if top_k:
        wanted = top_p * top.sum(-1, keepdim=True)
    else:
        wanted = top.new_tensor(top_p)
        if (top.sum(-1) < top_p).any():
            top = probabilities.sort(descending=True).values
    last = (top.cumsum(-1) < wanted).sum(-1, keepdim=True).clamp(max=top.shape[1] - 1)
    return top.gather(1, last)


def _draw(weights: Tensor, requests: Sequence[Request]) -> Tensor:
    """One index for each row, in proportion to its weights.

    An exponential race, first between blocks of the vocabulary and then within the winner, so that it needs few
    random numbers. Inverting the cumulative sum needs fewer, but there a rounding error in one logit moves every
    later boundary, and a resumed run would soon sample other tokens. A race changes only on a near tie.
    """
    count, vocabulary = weights.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(weights, (0, side * side - vocabulary)).view(count, side, side)
    times = np.stack([request.random.standard_exponential((2, side), dtype=np.float32) for request in requests])
    delays = torch.from_numpy(times).to(weights.device).clamp(min=1e-20)
    block = (blocks.sum(-1) / delays[:, 0]).argmax(-1)
    within = (blocks[torch.arange(count, device=weights.device), block] / delays[:, 1]).argmax(-1)
    return block * side + within
