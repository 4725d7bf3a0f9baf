"""Short passes through a model's own forward method, which find out what its config doesn't say."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tidemill.core.errors import InputError, first_line
from tidemill.model.attention.own_cache import append_in_place

Cache = dict[str, Any]
"""A model's own cache, under the name that its forward method takes it by. Empty before the first pass."""
_RANDOM_VALUES = 100_003  # a prime, so that no two rows are alike
_ALIGNMENT = 64


def probe_tokens(module: Any) -> Tensor:
    """Eight tokens from all over the vocabulary."""
    return torch.arange(1, 9, device=module.device) * module.get_input_embeddings().weight.shape[0] // 9


@contextmanager
def stand_in_weights(module: Any, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Within the block, the module computes in `dtype`, though its weights are in another or are sharded.

    Its matrices are then random, and views of one tensor the size of the largest. What a probe finds out is a property
    of the architecture, so that serves as well.
    """
    own = {each: each.data for each in module.parameters() if each.is_floating_point()}
    others = [each for each in own if each.dtype != dtype or each.untyped_storage().nbytes() < each.nbytes]
    # A table that is only looked up may be far larger than the rest, so its rows overlap.
    tables = {each.weight for each in module.modules() if isinstance(each, torch.nn.Embedding)}
    tables -= {getattr(module.get_output_embeddings(), "weight", None)}
    if sizes := [sum(each.shape) if each in tables else each.numel() for each in others if each.ndim >= 2]:
        block = torch.randn(_RANDOM_VALUES, generator=torch.Generator().manual_seed(0))
        block = (block * module.get_input_embeddings().weight.shape[1] ** -0.5).to(module.device, dtype)
        pool = block.repeat((max(sizes) + _ALIGNMENT * len(others)) // len(block) + 1)

    def stand_in(weight: Tensor, start: int) -> Tensor:
        if weight in tables:
            return pool.as_strided(weight.shape, (1, 1), start)
        return pool[start : start + weight.numel()].view(weight.shape) if weight.ndim >= 2 else weight.data.to(dtype)

    try:
        for index, each in enumerate(others):
            each.data = stand_in(each, _ALIGNMENT * index)
        yield
    finally:
        for each in others:
            each.data = own[each]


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
    cache = {name: output[name] for name in sorted(names)[:1]}
    for own in cache.values():
        append_in_place(own)
    return output.logits[0, -1], cache


def agree(logits: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    return bool((logits - expected).abs().max() <= tolerance * expected.abs().max())


def _is_float32(module: Any) -> bool:
    return module.get_input_embeddings().weight.dtype == torch.float32


def some_agree(module: Any, logits: Iterable[Tensor], expected: Tensor) -> bool:
    """A fault shows at every token, where rounding only sends one or another to a different expert."""
    is_exact = module.device.type == "cpu" and _is_float32(module)
    return any(agree(*pair, 1e-3 if is_exact else 0.1) for pair in zip(logits, expected, strict=True))


def check_causal(module: Any) -> None:
    tokens, name = probe_tokens(module), type(module).__name__
    try:
        start, whole = all_logits(module, tokens[:4]), all_logits(module, tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any architecture may come here, and fail in its own way
        fix = "" if _is_float32(module) else ' Try model.dtype = "float32".'
        raise InputError(f"model.name: {name} fails on a short text: {first_line(error)}.{fix}") from None
    if whole.isfinite().all() and not some_agree(module, start, whole[:4]):
        raise InputError(f"model.name: this {name} is not a causal language model: its logits depend on later tokens.")


def has_exact_cache(module: Any) -> bool:
    """Whether decoding from the model's own cache gives the logits of one pass over all the tokens."""
    tokens, config = probe_tokens(module), module.config.get_text_config()
    # Without `layer_types`, the cache keeps to a window in the config even where the model has none. So outgrow it.
    window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    try:
        if window:
            config.sliding_window = len(tokens) // 2
        (_, cache), decoded = last_logits(module, tokens[:5], {}), []
        for token in tokens[5:]:
            logits, cache = last_logits(module, token[None], cache)
            decoded.append(logits)
        return some_agree(module, decoded, all_logits(module, tokens)[5:])
    except Exception:
        return False
    finally:
        if window:
            config.sliding_window = window
