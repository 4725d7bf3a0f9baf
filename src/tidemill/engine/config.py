"""The options of `[engine]`."""

from dataclasses import dataclass

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Options):
    """How much the engine generates at once. None of these changes a result beyond rounding."""

    max_sequences: int = option(256, "The most answers in one batch.", resumable=True, ge=1)
    max_step_tokens: int = option(
        2048, "The most tokens in one forward pass. Longer prompts take several passes.", resumable=True, ge=1
    )
    cache_tokens: int | None = option(
        None,
        "The size of the KV cache. By default, what fits in 2 GiB, or in 15% of a CUDA device's memory.",
        resumable=True,
        ge=2,
    )
