"""Loading a model in transformers' format. Beyond what it comes to, that takes the memory of one weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tidemill.core.errors import InputError, first_line, is_out_of_memory
from tidemill.model.adapter import load_adapter, merged
from tidemill.model.files import adapter_vocab_size
from tidemill.model.loading.architecture import as_taken_by, class_name, read_config
from tidemill.model.loading.merging import LowRankUpdates, low_rank_updates
from tidemill.model.loading.placing import CPU, Destination, dtype_of, placeholder
from tidemill.model.loading.reading import read_module


def load_module(
    folder: Path, adapter: Path | None = None, destination: Destination | None = None, *, merges: bool = True
) -> Any:
    """Load the module, by default in float32 on the CPU, with the saved adapter in it.

    Only its text model is trainable. To merge more than low-rank updates, peft needs the whole model in float32.
    """
    destination = destination or Destination()
    if adapter and merges and (updates := updates_of(folder, adapter)):

        def take(module: Any, name: str, parameter: nn.Parameter) -> None:
            updates.add_to(name, parameter)
            destination.place(module, name, parameter)

        with _loading(folder):
            module = read_module(folder, take).to(destination.device)
        with _loading(adapter):
            updates.check(module)
        return module

    first = Destination() if adapter and merges else destination
    with _loading(folder):
        module = read_module(folder, first.place).to(first.device)
    if adapter:
        with _loading(adapter):
            if size := adapter_vocab_size(adapter):
                module.resize_token_embeddings(size, mean_resizing=False)
            (merged if merges else load_adapter)(module, adapter)
    if first is not destination:
        for name, parameter in module.named_parameters():
            destination.place(module, name, parameter)
    return module.to(destination.device)


def outline_of(folder: Path) -> Any:
    """The module as it is read from the folder, with no values in its parameters."""

    def empty(module: Any, name: str, parameter: nn.Parameter) -> None:
        parameter.data = placeholder(
            parameter, CPU, torch.float32 if parameter.is_floating_point() else parameter.dtype
        )

    with _loading(folder):
        return read_module(folder, empty).eval()


def updates_of(folder: Path, adapter: Path) -> LowRankUpdates | None:
    """What the adapter adds to the model's weights, if that is all it does."""
    with _loading(adapter):
        return low_rank_updates(blank_module(folder, torch.device("meta")), adapter)


def blank_module(folder: Path, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """The model that `folder` describes, with weights that are yet to be filled in. Its buffers are in float32."""

    def cast(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.ndim >= 2 and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)

    config = read_config(folder)
    kind = getattr(transformers, class_name(config))
    with device, register_module_parameter_registration_hook(cast):
        module = kind._from_config(as_taken_by(kind, config), dtype=torch.float32)
    for name, parameter in module.named_parameters():
        parameter.data = parameter.data.to(dtype_of(module, name, parameter, dtype))
    return module


@contextmanager
def _loading(place: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and safetensors raise many kinds for damaged files
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"model.name: the weights in {place} can't be loaded: {first_line(error)}") from None
