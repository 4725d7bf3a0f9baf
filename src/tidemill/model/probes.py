"""Short passes through a model's own forward method, which find out what its config doesn't say."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tidemill.core.errors import InputError, first_line

Cache = dict[str, Any]
"""A model's own cache, under the name that its forward method takes it by. Empty before the first pass."""


def probe_tokens(module: Any) -> Tensor:
    """Eight tokens from all over the vocabulary."""
    return torch.arange(1, 9, device=module.device) * module.get_input_embeddings().weight.shape[0] // 9


@torch.no_grad()
def all_logits(module: Any, tokens: Tensor) -> Tensor:
    """[tokens, vocabulary]"""
    return module(input_ids=tokens[None], use_cache=False).logits[0]


@torch.no_grad()
def last_logits(module: Any, tokens: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
    """The logits after `tokens`, which follow those in the cache, and the cache with them."""
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(module.forward).parameters else {}
    output = module(input_ids=tokens[None], use_cache=True, **cache, **options)
    names = {"cache", "past_key_values", "cache_params", "state"} & set(output.keys())
    return output.logits[0, -1], {name: output[name] for name in sorted(names)[:1]}


def agree(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).abs().max() <= 1e-3 * expected.abs().max())


def check_causal(module: Any) -> None:
    tokens, name = probe_tokens(module), type(module).__name__
    try:
        start, whole = all_logits(module, tokens[:4]), all_logits(module, tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any architecture may come here, and fail in its own way
        raise InputError(f"model.name: {name} doesn't run on text alone: {first_line(error)}") from None
    if whole.isfinite().all() and not agree(start, whole[:4]):
        raise InputError(f"model.name: this {name} is not a causal language model: its logits depend on later tokens.")


def has_exact_cache(module: Any) -> bool:
    """Whether decoding from the model's own cache gives the logits of one pass over all the tokens."""
    tokens = probe_tokens(module)
    try:
        logits, cache = last_logits(module, tokens[:6], {})
        for token in tokens[6:]:
            logits, cache = last_logits(module, token[None], cache)
    except Exception:
        return False
    return agree(logits, all_logits(module, tokens)[-1])
