"""Reading a checkpoint through transformers, which renames, joins and dequantises its weights, one weight at a time.

No weight that text goes through is left random.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import GenerationConfig

from tidemill.core.errors import InputError
from tidemill.model.files import GENERATION_CONFIG, WEIGHTS, shard_names
from tidemill.model.loading.architecture import (
    as_taken_by,
    class_name,
    dequantiser_name,
    read_config,
    set_untied,
    text_model,
)

Take = Callable[[Any, str, nn.Parameter], None]
"""Gets the module, and the name of a parameter that holds its values on the CPU. It may replace their `data`."""


def read_module(folder: Path, take: Take) -> Any:
    """The module, with its buffers in float32. `take` gets each parameter once, as a rule before the next is read."""
    config = read_config(folder)
    kind, options = getattr(transformers, class_name(config)), {}
    own = as_taken_by(kind, config)
    if dequantiser := dequantiser_name(config):
        own.quantization_config = getattr(config, "quantization_config", None) or own.quantization_config
        options["quantization_config"] = getattr(transformers, dequantiser)(dequantize=True)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would read ahead, through the whole model
    with _Arrivals(kind, take) as arrivals:
        module, report = kind.from_pretrained(
            None,
            config=own,
            state_dict=stored_tensors(folder),
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    if dequantiser:  # transformers 5.17 would undo the dequantising's renames as it saves
        module._weight_conversions = None

    prefixes = tuple(text_model(module))
    if missing := sorted(name for name in report["missing_keys"] if name.startswith(prefixes)):
        raise InputError(
            f"model.name: {folder} lacks {len(missing)} of the weights of a {kind.__name__}, such as {missing[0]}, "
            "and they would be random. Take a complete checkpoint of a causal language model."
        )
    # Towers that the folder lacks are random too, but are neither used nor saved.
    module._keys_to_ignore_on_save = {*(module._keys_to_ignore_on_save or ()), *report["missing_keys"]}
    is_said_to_be_tied = getattr(module.config, "tie_word_embeddings", False)
    if is_said_to_be_tied and module.get_input_embeddings().weight is not module.get_output_embeddings().weight:
        set_untied(module)  # as transformers has left them, since the files have two that differ
    if (folder / GENERATION_CONFIG).is_file():
        module.generation_config = GenerationConfig.from_pretrained(folder)
    for name, parameter in module.named_parameters():
        if parameter not in arrivals.taken:
            take(module, name, parameter)
    for buffer in module.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.float()
    return module


class StoredTensor:
    """One tensor of a file, as safetensors' own slices are, but its pages are mapped only while it is in use."""

    def __init__(self, file: Path, name: str, dtype: str) -> None:
        self._file, self._name, self._dtype = file, name, dtype

    def get_dtype(self) -> str:
        return self._dtype

    def __getitem__(self, index: Any) -> Tensor:
        with safe_open(self._file, "pt") as file:
            return file.get_tensor(self._name)[index]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in [folder / WEIGHTS] if (folder / WEIGHTS).is_file() else map(folder.joinpath, shard_names(folder)):
        with safe_open(path, "pt") as file:
            tensors |= {name: StoredTensor(path, name, file.get_slice(name).get_dtype()) for name in file.offset_keys()}
    return tensors


class _Arrivals(ExitStack):
    """Within the block, `take` gets each parameter that transformers has read as it is put into its layer.

    One that may be tied is left out, since transformers compares the two afterwards.
    """

    def __init__(self, kind: Any, take: Take) -> None:
        super().__init__()
        self.taken: set[Tensor] = set()
        self._kind, self._take = kind, take
        self._module: Any = None
        self._prefixes: dict[nn.Module, str] = {}
        self.enter_context(register_module_module_registration_hook(self._on_module))
        self.enter_context(register_module_parameter_registration_hook(self._on_parameter))

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if type(parent) is self._kind:
            self._module = parent

    def _on_parameter(self, layer: nn.Module, own_name: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta or parameter in self.taken or not getattr(parameter, "_is_hf_initialized", False):
            return
        self._prefixes = self._prefixes or {each: name and f"{name}." for name, each in self._module.named_modules()}
        name, tied = self._prefixes[layer] + own_name, self._module.all_tied_weights_keys
        if name not in tied and name not in tied.values():
            self.taken.add(parameter)
            self._take(self._module, name, parameter)
