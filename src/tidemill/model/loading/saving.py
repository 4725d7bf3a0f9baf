"""Saving a whole model in transformers' format. Beyond the model itself, that takes the memory of one file."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tidemill.model.files import FILE_BYTES, GENERATION_CONFIG, INDEX, WEIGHTS
from tidemill.model.loading.placing import CPU, placeholder
from tidemill.model.loading.pretrained import load_module, updates_of
from tidemill.model.loading.reading import read_module

NamedWeights = Iterable[tuple[str, Tensor]]
Change = Callable[[str, nn.Parameter], None]
"""Gets a parameter with its name, and may replace its `data`."""


def checkpoint_weights(module: Any, gather: Callable[[Tensor], Tensor] = Tensor.detach) -> Iterator[tuple[str, Tensor]]:
    """The module's weights, with the names and the layout of the checkpoint that it was loaded from.

    `gather` gives a weight's values, and is called for a layer's weights at a time.
    """
    state = sorted(_to_save(module).items(), key=lambda entry: _layer_of(entry[0]))
    for _, layer in groupby(state, key=lambda entry: _layer_of(entry[0])):
        yield from revert_weight_conversion(module, {name: gather(weight) for name, weight in layer}).items()


def save_module(module: Any, folder: Path, dtype: torch.dtype, weights: NamedWeights | None = None) -> None:
    """`weights` are as from `checkpoint_weights`. `dtype` is the one that the folder is to be loaded in."""
    files = _WeightFiles(folder)
    files.add(checkpoint_weights(module) if weights is None else weights)
    files.finish()
    _save_configs(module, folder, dtype)


def save_merged(module: Any, base: Path, adapter: Path, folder: Path) -> None:
    """Merge into the base as it is on disk, and in float32: rounding would lose much of the adapter."""
    rewrite_model(module, base, adapter, folder, torch.float32)


def rewrite_model(
    module: Any,
    base: Path,
    adapter: Path | None,
    folder: Path,
    dtype: torch.dtype,
    change: Change | None = None,
    convert: Callable[[NamedWeights], NamedWeights] = iter,
) -> None:
    """Save `base` again, with the adapter merged in and then the `change` made. `convert` gets the weights in float32.

    `module` has been loaded from `base`, and so knows how its checkpoint names the weights.
    """
    updates = updates_of(base, adapter) if adapter else None
    if adapter and not updates:
        whole = load_module(base, adapter)
        if change:
            for name, parameter in whole.named_parameters():
                change(name, parameter)
        save_module(whole, folder, dtype, convert(checkpoint_weights(whole)))
        return
    files, layer = _WeightFiles(folder), dict[str, Tensor]()

    def write_layer() -> None:
        files.add(convert(revert_weight_conversion(module, layer).items()))
        layer.clear()

    def take(loading: Any, name: str, parameter: nn.Parameter) -> None:
        if _layer_of(name) != _layer_of(next(iter(layer), name)):
            write_layer()
        if name not in (loading._keys_to_ignore_on_save or ()):
            for each in filter(None, [updates.add_to if updates else None, change]):
                each(name, parameter)
            layer[name] = parameter.data.float() if parameter.is_floating_point() else parameter.data
        parameter.data = placeholder(parameter, CPU, parameter.dtype)

    emptied = read_module(base, take)
    layer |= {name: buffer for name, buffer in _to_save(emptied).items() if not isinstance(buffer, nn.Parameter)}
    write_layer()
    files.finish()
    _save_configs(emptied, folder, dtype)


def _to_save(module: Any) -> dict[str, Tensor]:
    """Of tied weights, only the one that the others are tied to."""
    state = module.state_dict(keep_vars=True)
    names = {state[name]: name for name in sorted(state, key=module.all_tied_weights_keys.__contains__)[::-1]}
    kept = set(names.values()) - set(module._keys_to_ignore_on_save or ())
    return {name: weight for name, weight in state.items() if name in kept}


def _layer_of(name: str) -> str:
    """Empty for a weight outside the numbered layers."""
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""


class _WeightFiles:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("model*.safetensors*"):  # which would be loaded in place of these
            earlier.unlink()
        self._folder = folder
        self._held: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._held_bytes = self._bytes = 0

    def add(self, weights: NamedWeights) -> None:
        for name, weight in weights:
            if self._held and self._held_bytes + weight.nbytes > FILE_BYTES:
                self._write()
            # The pieces of a split weight are views of one tensor, which safetensors refuses.
            is_view = weight.untyped_storage().nbytes() > weight.nbytes
            self._held[name] = weight.to(CPU, copy=is_view).contiguous()
            self._held_bytes += weight.nbytes

    def finish(self) -> None:
        self._write()
        if (count := len(self._written)) == 1:
            self._part(0).replace(self._folder / WEIGHTS)
            return
        places: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = self._part(number).replace(self._folder / f"model-{number + 1:05d}-of-{count:05d}.safetensors")
            places |= dict.fromkeys(names, file.name)
        index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
        (self._folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))

    def _write(self) -> None:
        save_file(self._held, self._part(len(self._written)), {"format": "pt"})
        self._written.append(list(self._held))
        self._held, self._held_bytes, self._bytes = {}, 0, self._bytes + self._held_bytes

    def _part(self, number: int) -> Path:
        return self._folder / f"model-{number}.partial"


def _save_configs(module: Any, folder: Path, dtype: torch.dtype) -> None:
    # Many models come with sampling options that transformers loads, but whose `save_pretrained` it refuses.
    module.generation_config.to_json_file(folder / GENERATION_CONFIG)
    module.config.architectures = [type(module).__name__]
    for config in (module.config, *(getattr(module.config, name) for name in module.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
    module.config.save_pretrained(folder)
