"""A transformers model as the engine and the trainer use it.

The model stays in evaluation mode, also while it trains: dropout would make the trainer disagree with the sampler.
It takes the fast path only if that path has just reproduced the model's own forward pass.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tidemill.core.errors import first_line
from tidemill.model.acceleration import accelerate, has_recurrent_kernels
from tidemill.model.adapter import Adapter, add_adapter
from tidemill.model.attention.interface import IMPLEMENTATION, ForwardContext
from tidemill.model.attention.layout import Layout, PathTable
from tidemill.model.attention.spans import Span
from tidemill.model.config import ModelConfig
from tidemill.model.device import choose_device, choose_dtype
from tidemill.model.loading.layer_kinds import attention_windows, state_count, unsupported_feature
from tidemill.model.loading.placing import Destination, Shard, dtype_of
from tidemill.model.loading.pretrained import blank_module, load_module
from tidemill.model.loading.probes import (
    agree,
    check_causal,
    has_exact_cache,
    probe_tokens,
    some_agree,
    stand_in_weights,
)
from tidemill.model.output_layer import find_output_layer
from tidemill.model.recurrent.interface import install_switches, packed_pass
from tidemill.model.recurrent.segments import Recurrence, Segments, StateStore, Steps
from tidemill.model.source import find_adapter

__all__ = ["LanguageModel", "blank_module", "load_frozen", "load_model", "load_module", "unsupported_feature"]

# Three sequences, as the rows that they take. The last parts from the second for one token.
_PROBE_PATHS = np.array([[0, 1, 2, 3, 4], [0, 1, 5, 6, 7], [0, 1, 5, 6, 8]])
_PROBE_SPANS = [Span(path, new) for path, new in zip(_PROBE_PATHS, [5, 3, 1], strict=True)]


class LanguageModel:
    """Takes over `module`, which is on its device, and has it compute in `dtype`.

    `adapter` is one that has been put into the module. `loaded` is where the module was loaded to. If that is a shard,
    its weights are left for FSDP to fill in and to cast.
    """

    def __init__(
        self,
        module: Any,
        dtype: torch.dtype = torch.float32,
        adapter: Adapter | None = None,
        loaded: Destination | None = None,
    ) -> None:
        self.module = module.eval()
        self.adapter = adapter
        self.device: torch.device = module.device
        self.dtype = dtype
        self.is_sharded = bool(loaded and loaded.shard)
        beside = loaded.beside if loaded else {}
        self.shards = beside if self.is_sharded else {}
        """This rank's rows of the parameters that have no values yet."""
        self._config = module.config.get_text_config()
        self.vocab_size: int = module.get_input_embeddings().weight.shape[0]
        rope = getattr(self._config, "rope_parameters", None) or {}
        self.short_context: int | None = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        )
        """Under LongRoPE, the length beyond which a pass gives all its tokens other rotary frequencies."""
        self.uses_flex = False
        """Whether passes that have no cache go through FlexAttention."""

        self.slot_shapes: list[tuple[int, ...]] = []
        """What a cache holds for one token: each layer's key and value, and then the final hidden state."""
        self.state_shapes: list[tuple[int, ...]] = []
        """What recurrent layers hold for one sequence, in float32: the state of each convolution and scan."""
        self._has_recurrent_kernels = False
        install_switches(module)
        with stand_in_weights(module, dtype) if self.is_sharded else nullcontext():
            self.output_layer = find_output_layer(module)
        self.plain_reason = unsupported_feature(module) or self._try_fast_path()
        """Why the fast path can't serve this model, or None if it does."""

        self.full_precision: dict[str, Tensor] = {}
        """The trained weights in float32, if the model computes in another type."""
        if dtype != torch.float32 and not self.is_sharded:
            for name, parameter in module.named_parameters():  # buffers, such as rotary frequencies, stay in float32
                own = dtype_of(module, name, parameter, dtype)
                if parameter.requires_grad and own != torch.float32:
                    self.full_precision[name] = beside.get(parameter, parameter.data).float()
                parameter.data = parameter.data.to(own)
        key_shapes = [] if self.plain_reason else self.slot_shapes[:-1]
        self.acceleration = accelerate(module, dtype, key_shapes, is_sharded=self.is_sharded)
        self.has_kernels = self.acceleration.has_kernels

        self.has_exact_cache = True
        """Whether the plain path can decode from the model's own cache."""
        # After the cast, since some layers' GPU kernels take no float32. A sharded model leaves this to its engines.
        if self.plain_reason and not self.is_sharded:
            check_causal(module)
            self.has_exact_cache = has_exact_cache(module)
        if not self.has_exact_cache:
            self.plain_reason = f"{self.plain_reason}. Its own cache gives other logits, so it does without one"

    def hidden(self, tokens: Tensor, forward: ForwardContext, recurrence: Recurrence | None = None) -> Tensor:
        """Final hidden states [rows, width] for the tokens [rows] of a layout. Only on the fast path.

        Recurrent layers need `recurrence`, unless every sequence starts in the batch.
        """
        positions = forward.layout.positions
        if self.state_shapes and not recurrence:
            assert not isinstance(forward.layout, PathTable)
            recurrence = self.recurrence(Segments(forward.layout.spans, self.device))
        with packed_pass(recurrence):
            output = self.module.base_model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, tidemill_pass=forward
            )
        return output.last_hidden_state.squeeze(0)

    def recurrence(self, layout: Segments | Steps, store: StateStore | None = None) -> Recurrence:
        return Recurrence(layout, store, self._has_recurrent_kernels)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits [rows, vocabulary]. Only with an `output_layer`, which the fast path has."""
        assert self.output_layer
        return self.output_layer.logits(hidden)

    def _try_fast_path(self) -> str | None:
        if not self.output_layer:
            return "its logits can't be made apart from its forward pass"
        original = self.module.config._attn_implementation
        try:
            self._has_recurrent_kernels = bool(state_count(self._config)) and has_recurrent_kernels(self.module)
            with stand_in_weights(self.module):
                reason = self._probe()
            if not reason and self.state_shapes and self.dtype != torch.float32:
                with stand_in_weights(self.module, self.dtype):
                    reason = self._probe_rounded()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any architecture may come here, and fail in its own way
            reason = f"it fails on a packed batch ({first_line(error)})"
        if reason is not None:
            self.module.set_attn_implementation(original)
            self.state_shapes = []
        return reason

    @torch.no_grad()
    def _probe(self) -> str | None:
        """Run sequences that share prefixes as one packed batch, and compare with running them separately."""

        def record_shapes(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            self.slot_shapes += [keys.shape[1:], values.shape[1:]]
            return keys, values

        def record_state(shape: tuple[int, ...]) -> Tensor:
            self.state_shapes.append(shape)
            return torch.zeros(1, *shape, device=self.device)

        recurrence = self.recurrence(Segments(_PROBE_SPANS, self.device), record_state)
        forward = ForwardContext(Layout(_PROBE_SPANS, self.device), record_shapes)
        hidden, expected = self._both_ways(forward, recurrence)
        self.slot_shapes.append(hidden.shape[1:])

        if forward.ignored:
            return f"its attention takes {min(forward.ignored)}"
        if attention_windows(self._config) != [bool(window) for window in forward.windows]:
            return "its layers don't attend as its config says"
        if len(self.state_shapes) != state_count(self._config):
            return "its recurrent layers are of an unknown kind"
        if not agree(self.logits(hidden)[_PROBE_PATHS], expected):
            return "it gives other logits on a packed batch"
        return None

    @torch.no_grad()
    def _probe_rounded(self) -> str | None:
        """Recurrent layers take other kernels in the model's own type, so compare the branches in that too."""
        hidden, expected = self._both_ways(ForwardContext(Layout(_PROBE_SPANS, self.device)))
        is_close = some_agree(self.module, self.logits(hidden)[_PROBE_PATHS[1, 2:]], expected[1, 2:])
        return None if is_close else "its recurrent layers give other logits on a packed batch"

    def _both_ways(self, forward: ForwardContext, recurrence: Recurrence | None = None) -> tuple[Tensor, Tensor]:
        """The probe's hidden states from a packed pass, and its logits from the model's own."""
        tokens = probe_tokens(self.module)
        tokens = torch.cat([tokens, tokens[:1]])
        self.module.set_attn_implementation("eager")
        expected = self.module(input_ids=tokens[_PROBE_PATHS], use_cache=False).logits
        if attention_windows(self._config):
            self.module.set_attn_implementation(IMPLEMENTATION)
        return self.hidden(tokens, forward, recurrence), expected


def load_model(
    folder: Path, config: ModelConfig, shard: Shard | None = None, *, offloads: bool = False
) -> LanguageModel:
    """With `offloads`, the float32 weights that the optimiser steps stay on the host."""
    device = choose_device(config.device)
    destination = Destination(device, choose_dtype(config.dtype, device), bool(config.lora.rank), shard, offloads)
    module = load_module(folder, find_adapter(config.name), destination)
    return LanguageModel(module, destination.dtype, add_adapter(module, config.lora), destination)


def load_frozen(folder: Path, config: ModelConfig) -> LanguageModel:
    """Load a model that is never trained, and so keeps no float32 copy."""
    device, adapter = choose_device(config.device), find_adapter(config.name)
    dtype = choose_dtype(config.dtype, device)
    # Merged into a weight and rounded to bfloat16, much of an adapter would be lost.
    module = load_module(folder, adapter, Destination(device, dtype, is_frozen=True), merges=dtype == torch.float32)
    return LanguageModel(module.requires_grad_(False), dtype)
