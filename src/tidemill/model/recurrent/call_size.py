"""How much goes through one call of a recurrence's function, which bounds its memory. No torch."""

CALL_TOKENS = 4096
CALL_TOKENS_BY_CHANNEL = 512
"""For a torch function that holds a decay for each pair of tokens and key channel, or for each element of a state."""
