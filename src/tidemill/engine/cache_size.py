"""How much memory an embedded engine's KV cache may take by default, unless one request needs more. No torch."""

CACHE_BYTES_ON_CPU = 2**31
PLAIN_CACHE_TOKENS = 32_768
"""On the plain path, which decodes each request apart, so more would gain nothing."""
RESERVED_STATES = 2
"""That which a sequence starts from, and one for padding."""

_FEWEST_STATES, _STATES_PER_SEQUENCE = 6, 4
_SHARE_OF_A_SHARED_GPU = 0.15


def headroom(total: int) -> int:
    """What the cache leaves free on a GPU, for a forward pass, its logits and the allocator's waste."""
    return max(total // 10, 2**31)


def cache_bytes_on_gpu(total: int, used: int, *, is_shared: bool) -> int:
    """A GPU is shared if another of the run's processes is on it, which may be yet to load its model."""
    free = max(0, total - used - headroom(total))
    return min(free, int(_SHARE_OF_A_SHARED_GPU * total)) if is_shared else free


def stored_states(room: int, state_bytes: int, max_sequences: int) -> int:
    """How many states of a model's recurrent layers the cache has. They take up to half of its room."""
    return RESERVED_STATES + max(_FEWEST_STATES, min(room // 2 // state_bytes, _STATES_PER_SEQUENCE * max_sequences))


def sequences_with_states(states: int) -> int:
    """How many requests can run at once. Each needs two states, and an eighth is left for shared prefixes."""
    return (states - RESERVED_STATES) * 7 // 16
