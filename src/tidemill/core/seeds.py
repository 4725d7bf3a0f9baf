"""Seeds that depend on what is being sampled, never on when or where."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same for the same parts in every process and release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
