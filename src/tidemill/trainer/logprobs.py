"""The log-probabilities of a micro-batch's scored tokens, with their gradient.

Logits are made only for rows that predict a scored token, once for each row, and a chunk at a time.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tidemill.model.attention.flex import FlexTree
from tidemill.model.attention.interface import ForwardContext
from tidemill.model.attention.layout import Layout
from tidemill.model.attention.spans import Indices
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.config import CHUNK_LOGITS
from tidemill.trainer.packing import MicroBatch, TokenSequence, pack


def token_logprobs(model: LanguageModel, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies, both [scored tokens], sequence after sequence."""
    if model.plain_reason:
        logprobs, entropies = zip(*(_plain(model, sequence) for sequence in batch.sequences), strict=True)
        return torch.cat(logprobs), torch.cat(entropies)
    layout = (FlexTree if model.uses_flex else Layout)(batch.spans, model.device)
    hidden = model.hidden(_tensor(batch.tokens, model), ForwardContext(layout))
    rows = [span.path[sequence.positions - 1] for span, sequence in zip(batch.spans, batch.sequences, strict=True)]
    return _in_chunks(model, model.logits, hidden, np.concatenate(rows), batch.sequences)


@torch.no_grad()
def sequence_logprobs(model: LanguageModel, sequences: Sequence[TokenSequence], budget: int = 1) -> list[Tensor]:
    """The log-probabilities of each sequence's scored tokens, on the CPU and with no gradient."""
    found: dict[int, Tensor] = {}
    for batch in pack(sequences, 1 if model.plain_reason else budget):
        parts = token_logprobs(model, batch)[0].cpu().split([len(each.positions) for each in batch.sequences])
        found.update(zip(batch.members, parts, strict=True))
    return [found[index] for index in range(len(sequences))]


def _plain(model: LanguageModel, sequence: TokenSequence) -> tuple[Tensor, Tensor]:
    output_layer = model.output_layer

    def forward(tokens: Indices) -> Tensor:
        if output_layer:
            return output_layer.inputs(_tensor(tokens, model))
        return model.module(input_ids=_tensor(tokens, model)[None], use_cache=False).logits[0]

    inputs, short = sequence.inputs, model.short_context
    states = forward(inputs[:short])
    # Tokens within the short context were sampled with its frequencies. All ranks must make the same number of passes.
    if short and (len(inputs) > short or model.is_sharded):
        states = torch.cat([states, forward(inputs if len(inputs) > short else inputs[:1])[short:]])
    return _in_chunks(model, model.logits if output_layer else Tensor.float, states, sequence.positions - 1, [sequence])


def _in_chunks(
    model: LanguageModel,
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    rows: Indices,
    sequences: list[TokenSequence],
) -> tuple[Tensor, Tensor]:
    """`head(states[rows[i]])` are the logits for the i-th scored token of `sequences`."""
    targets = np.concatenate([sequence.tokens[sequence.positions] for sequence in sequences])
    temperatures = np.concatenate([np.full(len(each.positions), each.temperature or 1.0) for each in sequences])
    distinct, source = np.unique(np.stack([rows, temperatures]), axis=1, return_inverse=True)
    order = np.argsort(source, kind="stable")
    sorted_source = source[order]

    def score(chunk: Tensor, divisors: Tensor | None, sources: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(chunk)
        logprobs = (logits if divisors is None else logits / divisors).log_softmax(-1)
        with torch.no_grad():
            entropies = -logprobs.exp().mul_(logprobs).nansum(-1)
        return logprobs[sources, tokens], entropies[sources]

    size = max(1, CHUNK_LOGITS[model.device.type] // model.vocab_size)
    chunks = states[_tensor(distinct[0].astype(np.int64), model)].split(size)
    results = []
    for number, chunk in enumerate(chunks):
        start = number * size
        first, last = np.searchsorted(sorted_source, [start, start + size])
        scale = distinct[1, start : start + size, None]
        divisors = None if (scale == 1).all() else torch.tensor(scale, dtype=torch.float32, device=model.device)
        sources, tokens = _tensor(sorted_source[first:last] - start, model), _tensor(targets[order[first:last]], model)
        # The backward pass starts with the last chunk, so only that one is worth keeping.
        if number == len(chunks) - 1 or not torch.is_grad_enabled():
            results.append(score(chunk, divisors, sources, tokens))
        else:
            results.append(checkpoint(score, chunk, divisors, sources, tokens, use_reentrant=False))
    logprobs, entropies = zip(*results, strict=True)
    restore = _tensor(np.argsort(order), model)
    return torch.cat(logprobs)[restore], torch.cat(entropies)[restore]


def _tensor(values: Indices, model: LanguageModel) -> Tensor:
    return torch.from_numpy(values).to(model.device)
