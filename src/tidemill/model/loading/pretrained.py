"""Loading and saving a whole model in transformers' format. No weight that text goes through is left random."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from tidemill.core.errors import InputError, first_line
from tidemill.model.adapter import load_adapter, merged
from tidemill.model.files import ADAPTER_CONFIG, GENERATION_CONFIG, adapter_vocab_size
from tidemill.model.loading.architecture import class_name, dequantiser_name, read_config, set_untied, text_model


def load_module(folder: Path, adapter: Path | None = None, *, merges: bool = True) -> Any:
    """Load the module in float32 on the CPU, with the saved adapter in it. Only its text model is trainable."""
    place = folder
    try:
        with _without_adapter(folder) as base:
            module = _load(base)
        if adapter:
            place = adapter
            if size := adapter_vocab_size(adapter):
                module.resize_token_embeddings(size, mean_resizing=False)
            (merged if merges else load_adapter)(module, adapter)
    except InputError:
        raise
    except Exception as error:  # transformers and safetensors raise many kinds for damaged files
        raise InputError(f"model.name: the weights in {place} can't be loaded: {first_line(error)}") from None
    prefixes = tuple(text_model(module))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(parameter.is_floating_point() and name.startswith(prefixes))
    return module


def blank_module(folder: Path, device: torch.device) -> Any:
    """The model that `folder` describes, in float32, with weights that are yet to be filled in."""
    with device:
        config = read_config(folder)
        kind = getattr(transformers, class_name(config))
        return kind._from_config(_as_taken_by(kind, config), dtype=torch.float32)


def save_module(module: Any, folder: Path, dtype: torch.dtype, weights: Mapping[str, Tensor] | None = None) -> None:
    """`weights` take the place of the module's own. `dtype` is the one that the folder is to be loaded in."""
    # Many models come with sampling options that transformers loads, but refuses to save.
    generation, module.generation_config = module.generation_config, GenerationConfig()
    try:
        module.save_pretrained(folder, state_dict=weights)
    finally:
        module.generation_config = generation
    generation.to_json_file(folder / GENERATION_CONFIG)
    for config in (module.config, *(getattr(module.config, name) for name in module.config.sub_configs)):
        if config is not None:
            config.dtype = dtype
    module.config.save_pretrained(folder)


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would put in an adapter that lies beside the model, and from then on save only that."""
    if not (folder / ADAPTER_CONFIG).is_file():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="tidemill-") as scratch:
        for file in folder.absolute().iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(scratch, file.name).symlink_to(file)
        yield Path(scratch)


def _as_taken_by(kind: Any, config: Any) -> Any:
    return config.get_text_config() if kind.config_class is config.sub_configs.get("text_config") else config


def _load(folder: Path) -> Any:
    config = read_config(folder)
    kind, options = getattr(transformers, class_name(config)), {}
    own = _as_taken_by(kind, config)
    if dequantiser := dequantiser_name(config):
        own.quantization_config = getattr(config, "quantization_config", None) or own.quantization_config
        options["quantization_config"] = getattr(transformers, dequantiser)(dequantize=True)
    module, report = kind.from_pretrained(
        folder, config=own, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
    )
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
    return module.float()
