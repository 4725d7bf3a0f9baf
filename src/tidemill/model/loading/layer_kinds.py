"""What a model's config says of its layers, and whether the fast path serves them. It needs no weights."""

from typing import Any, NamedTuple

from tidemill.model.recurrent.interface import has_known_functions


class _Kind(NamedTuple):
    attends: bool = False
    states: int = 0
    """One for a convolution, and one for a scan."""


_SERVED = {
    "full_attention": _Kind(attends=True),
    "sliding_attention": _Kind(attends=True),
    "hybrid": _Kind(attends=True, states=2),
    "linear_attention": _Kind(states=2),
    "conv": _Kind(states=1),
    "mlp": _Kind(),
    "moe": _Kind(),
}


def unsupported_feature(module: Any) -> str | None:
    """A reason for the plain path that the probe is too short to find, or would report only as an error."""
    config = module.config.get_text_config()
    if others := set(_layer_types(config)) - set(_SERVED):
        return f"it has {min(others)} layers"
    if state_count(config) and not has_known_functions(module):
        return "its recurrent layers are of an unknown kind"
    # transformers denies this of most models with recurrent layers, whose attention it does let be replaced.
    if not module.is_backend_compatible() and not state_count(config):
        return "its attention can't be replaced"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its rotary embedding depends on the longest sequence in a batch"
    return None


def attention_windows(config: Any) -> list[bool]:
    """For each layer that attends, whether it has a sliding window."""
    return [kind == "sliding_attention" for kind in _layer_types(config) if _SERVED[kind].attends]


def state_count(config: Any) -> int:
    return sum(_SERVED[kind].states for kind in _layer_types(config))


def _layer_types(config: Any) -> list[str]:
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers
