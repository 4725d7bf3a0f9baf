"""How much memory an embedded engine's KV cache may take by default, unless one request needs more. No torch."""

CACHE_BYTES_ON_CPU = 2**31
PLAIN_CACHE_TOKENS = 32_768
"""On the plain path, which decodes each request apart, so more would gain nothing."""

_SHARE_OF_A_SHARED_GPU = 0.15


def headroom(total: int) -> int:
    """What the cache leaves free on a GPU, for a forward pass, its logits and the allocator's waste."""
    return max(total // 10, 2**31)


def cache_bytes_on_gpu(total: int, used: int, *, is_shared: bool) -> int:
    """A GPU is shared if another of the run's processes is on it, which may be yet to load its model."""
    free = max(0, total - used - headroom(total))
    return min(free, int(_SHARE_OF_A_SHARED_GPU * total)) if is_shared else free
