"""Finding what an estimate starts from: each model is built on the meta device, so no weights are needed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from tidemill.chat.context import ContextExceeded
from tidemill.chat.options import ChatOptions
from tidemill.core.errors import InputError, first_line
from tidemill.model.attention.spans import common_length
from tidemill.model.device import choose_device, choose_dtype
from tidemill.model.language_model import unsupported_feature
from tidemill.model.loading.architecture import text_model
from tidemill.model.loading.lora_targets import adapter_shapes
from tidemill.model.loading.pretrained import blank_module
from tidemill.model.source import Pretrained
from tidemill.model.text import Tokenizer
from tidemill.run.inputs.prompt_lengths import Chat
from tidemill.run.memory.job import LayerShape, Machine, Measures, ModelShape, RecurrentShape

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# What recurrent layers call the width of their keys.
_KEY_WIDTHS = ("head_k_dim", "ssm_state_size", "head_dim")
# Enough to fill any context, without tokenising a row of many megabytes.
_CHARACTERS_PER_TOKEN = 8


def measure_job(
    tokenizer: Tokenizer,
    folder: Path,
    targets: list[str],
    others: Mapping[str, Pretrained],
    prompts: Sequence[Chat | str],
) -> Measures:
    """`targets` are the adapter's, and `prompts` are from `sample_prompts`."""
    encoded: list[list[int]] = []
    for prompt in prompts:
        with suppress(InputError, ContextExceeded):  # which the run reports for its task
            if isinstance(prompt, str):
                encoded.append(tokenizer.encode_text(prompt[: _CHARACTERS_PER_TOKEN * tokenizer.context_length]))
            else:
                encoded.append(
                    tokenizer.chat.prompt(prompt.messages, ChatOptions.pop_from(dict(prompt.options))).tokens
                )
    longest, common = max(map(len, encoded), default=0), _common_length(encoded)
    shapes = {section: model_shape(other.folder, []) for section, other in others.items()}
    return model_shape(folder, targets), shapes, longest, common, tokenizer.context_length


def this_machine(device_name: str) -> Machine:
    host = psutil.virtual_memory().total
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            host = min(host, int(Path(file).read_text()))
    if (device := choose_device(device_name)).type != "cuda":
        return Machine(0, host_bytes=host)
    memory = torch.cuda.get_device_properties(device).total_memory
    return Machine(torch.cuda.device_count(), memory, host, choose_dtype("auto", device) == torch.bfloat16)


def model_shape(folder: Path, targets: list[str]) -> ModelShape:
    try:
        module = blank_module(folder, torch.device("meta"))
        (vocabulary, width), is_plain = module.get_input_embeddings().weight.shape, bool(unsupported_feature(module))
    except Exception as error:  # transformers raises many kinds for a config that it can't build
        raise InputError(f"transformers can't build the model of {folder}: {first_line(error)}") from None
    config, parts = module.config.get_text_config(), nn.ModuleList(text_model(module).values())
    blocks: list[nn.Module] = [each for each in parts.modules() if isinstance(each, GradientCheckpointingLayer)]
    blocks = blocks or [parts]
    heads = _setting(config, "num_attention_heads")
    layers = [_layer_shape(block, config, width) for block in blocks]
    counts = {"parameters": _count(module), "trainable": _count(parts)}
    largest, cached = (
        max(each.numel() for each in module.parameters()),
        width + sum(_cached(each, config, heads) for each in blocks),
    )
    adapter = adapter_shapes(module, targets)
    return ModelShape(
        **counts,
        adapter_per_rank=sum(shape[:-2].numel() * sum(shape[-2:]) for shape in adapter),
        adapts_experts=any(len(shape) == 3 for shape in adapter),
        largest_weight=largest,
        width=width,
        vocabulary=vocabulary,
        layers=layers,
        cached=cached,
        heads=heads,
        holds_scores=is_plain and not module._supports_sdpa,
        is_plain=is_plain,
    )


def _common_length(sequences: list[list[int]]) -> int:
    return common_length(np.array(min(sequences)), np.array(max(sequences))) if sequences else 0


def _setting(config: Any, name: str) -> int:
    """0 if there is none. Of one that layers may override, the model's own value."""
    return vars(config).get(config.attribute_map.get(name, name)) or 0


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _linear_layers(block: nn.Module) -> dict[str, tuple[int, int]]:
    """Each one's input and output width, by its path."""
    layers = {name: each for name, each in block.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    return {name: tuple(each.weight.shape[:: 1 if type(each) is Conv1D else -1]) for name, each in layers.items()}  # type: ignore[misc]


def _output_width(block: nn.Module, *names: str) -> int:
    return sum(output for name, (_, output) in _linear_layers(block).items() if name.rpartition(".")[2] in names)


def _cached(block: nn.Module, config: Any, heads: int) -> int:
    """The widths of its keys and values, also where it takes them from another layer."""
    recurrent = _recurrent_layers(block)
    block = nn.ModuleDict({name: each for name, each in block.named_children() if each not in recurrent})
    if latent := _output_width(block, "kv_b_proj"):
        return latent + heads * _setting(config, "qk_rope_head_dim")
    if keys := _output_width(block, "k_proj"):
        return keys + (_output_width(block, "v_proj") or keys)
    share = 2 * (_setting(config, "num_key_value_heads") or heads) / max(1, heads)  # of the queries' width
    fused = _output_width(block, "qkv_proj", "query_key_value", "c_attn", "Wqkv")
    return round(share * (fused / (1 + share) or _output_width(block, "q_proj")))


def _recurrent_layers(block: nn.Module) -> list[Any]:
    return [each for each in block.modules() if any(isinstance(child, nn.Conv1d) for child in each.children())]


def _recurrent_shape(block: nn.Module) -> RecurrentShape:
    convolved = scanned = state = 0
    decays_by_channel = False
    for layer in _recurrent_layers(block):
        for each in layer.children():
            if isinstance(each, nn.Conv1d):
                convolved, state = convolved + each.in_channels, state + each.in_channels * (each.kernel_size[0] - 1)
        if depth := next((getattr(layer, name) for name in _KEY_WIDTHS if hasattr(layer, name)), 0):
            width = sum(input for path, (input, _) in _linear_layers(layer).items() if path.startswith("o"))
            scanned, state = scanned + width, state + depth * width
            decays_by_channel = hasattr(layer, "forget_gate") or hasattr(layer, "dt_proj")  # Kimi's and Mamba's
    return RecurrentShape(convolved, scanned, state, decays_by_channel)


def _layer_shape(block: nn.Module, config: Any, width: int) -> LayerShape:
    linear = _linear_layers(block).values()
    widest = max((input for input, _ in linear), default=width)
    # Each one's output, the inputs that are no other's output, and the activation function's.
    kept = sum(output + (input if input != width else 0) for input, output in linear) + widest

    stacks = [each for name, each in block.named_parameters() if each.ndim == 3 and "expert" in name]
    if stacks:
        active = _setting(config, "num_experts_per_tok") or _setting(config, "top_k_experts") or 1
        inner = min(each[0].numel() for each in stacks) // width
        kept, widest = kept + active * (4 * inner + 3 * width), max(widest, active * max(inner, width // 2))

    normalized = 0
    for name, each in block.named_modules():
        if type(each).__name__.endswith("Norm"):
            normalized += _output_width(block, name.rpartition(".")[2].replace("_norm", "_proj")) or width
    return LayerShape(
        _count(block),
        sum(each.numel() for each in stacks),
        kept,
        _output_width(block, "gate_proj"),
        normalized,
        widest,
        _recurrent_shape(block),
    )
