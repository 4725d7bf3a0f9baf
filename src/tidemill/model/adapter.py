"""LoRA, through peft. Its layers take the place of the model's own, so engine and trainer run them unchanged.

peft is imported only by a run that uses it, since that takes seconds.
"""

import copy
import re
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from tidemill.core.errors import InputError, first_line
from tidemill.model.config import LoraConfig
from tidemill.model.files import ADAPTER_WEIGHTS
from tidemill.model.loading.architecture import decoder, has_text_only_class, set_untied, text_only_names
from tidemill.model.loading.lora_targets import peft_targets
from tidemill.model.loading.probes import agree, all_logits, probe_tokens, stand_in_weights

__all__ = ["Adapter", "add_adapter", "load_adapter", "merged"]

_PREFIX = "base_model.model."
# With resized embeddings, peft saves copies that it never loads.
_SPARE_COPY = re.compile(r"\.modules_to_save\.weight$|\.lm_head\.token_adapter\.")


class Adapter:
    """A LoRA adapter that has been added to a module."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def disabled(self) -> AbstractContextManager[None]:
        """Within the block, the model computes as its base model."""
        return self._wrapped.disable_adapter()

    def save(self, folder: Path, weights: Mapping[str, Tensor], base: str, *, for_server: bool = False) -> None:
        """`weights` are the adapter's, by their names in the module. `base` is a hub name or a folder.

        peft goes by names alone. So unless only a server is to read it, each weight is also saved under its name in the
        text-only class, which `AutoModelForCausalLM` loads for some vision models.
        """
        self._wrapped.peft_config["default"].base_model_name_or_path = base
        state = {_PREFIX + name: weight.detach() for name, weight in weights.items()}
        # Left to decide about the embeddings, peft would ask the hub.
        self._wrapped.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
        if for_server:
            return
        saved = load_file(folder / ADAPTER_WEIGHTS)
        if copies := _text_only_copies(self._wrapped.get_base_model(), saved):
            save_file(saved | copies, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def add_adapter(module: Any, config: LoraConfig) -> Adapter | None:
    """Add an adapter in place, and freeze all other weights. It is seeded, and starts as no change to the model."""
    if not config.rank:
        return None
    import peft

    with stand_in_weights(module), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        targets = peft_targets(module.eval(), config.targets)
        options = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, task_type="CAUSAL_LM", **targets)  # type: ignore[arg-type]
        _ignore_what_is_handled()
        torch.default_generator.manual_seed(0)
        try:
            return Adapter(peft.get_peft_model(module, options))
        except (ValueError, TypeError) as error:
            raise InputError(f"model.lora: peft can't adapt this model: {first_line(error)}") from None


def load_adapter(module: Any, folder: Path) -> Any:
    """Put a saved adapter into the module, all of it or none. Returns peft's handle on it."""
    import peft

    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise ValueError(f"it is a {config.peft_type.value} adapter, which changes no layer")
    saved = load_file(folder / ADAPTER_WEIGHTS)
    copies = _text_only_copies(module, saved)
    host = _text_only(module) if has_text_only_class(module) and not copies else module
    with warnings.catch_warnings():
        _ignore_what_is_handled()
        wrapped = peft.PeftModel(host, config)
    for name, layer in wrapped.named_modules():
        if module.device.type == "meta" and name.endswith((".lora_A", ".lora_B")):
            layer.to_empty(device="cpu")
    _fill(wrapped, {name: saved[name] for name in saved.keys() - copies})
    module.set_output_embeddings(host.get_output_embeddings())
    return wrapped.eval()


def merged(module: Any, folder: Path) -> Any:
    """The module with a saved adapter added into its own weights."""
    own = module.get_input_embeddings(), module.get_output_embeddings()
    is_tied, wrapped, tokens = own[0].weight is own[1].weight, load_adapter(module, folder), probe_tokens(module)
    expected = all_logits(module, tokens)
    if is_untied := is_tied and own != (module.get_input_embeddings(), module.get_output_embeddings()):
        _copy_weight(own[1])  # what is added to one of the two must not reach the other
        set_untied(module)
    with warnings.catch_warnings():
        _ignore_what_is_handled()
        module.set_output_embeddings(wrapped.merge_and_unload().get_output_embeddings())
    if is_untied:  # peft may have tied its own copies, and of tied weights only one is saved
        _copy_weight(module.get_output_embeddings())
    # Most tokens suffice, since rounding may send one to another expert.
    if sum(map(agree, all_logits(module, tokens), expected)) <= len(tokens) / 2:
        raise ValueError("merging the adapter changes its logits")
    return module.requires_grad_()


def _copy_weight(layer: Any) -> None:
    layer.weight = nn.Parameter(layer.weight.detach().clone())


def _fill(wrapped: Any, saved: dict[str, Tensor]) -> None:
    import peft

    own = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    is_plain_lora = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in own)
    if is_plain_lora and {name: each.shape for name, each in saved.items()} == {k: v.shape for k, v in own.items()}:
        for name, weight in own.items():  # peft's conversion of names could only spoil these
            weight.copy_(saved[name])
        return
    result: Any = peft.set_peft_model_state_dict(wrapped, saved)
    # peft would only warn of these.
    if unexpected := [name for name in result.unexpected_keys if not _SPARE_COPY.search(name)]:
        raise ValueError(f"its base model has no place for {unexpected[0]}")
    if missing := [name for name in result.missing_keys if wrapped.base_model.prefix in name]:
        raise ValueError(f"it lacks {missing[0]}")


def _text_only_copies(module: Any, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of an adapter's weights that have another name in the text-only class, by that name."""
    names = text_only_names(module, (name.removeprefix(_PREFIX) for name in saved))
    return {_PREFIX + other: saved[_PREFIX + name].clone() for name, other in names.items() if other != name}


def _text_only(module: Any) -> Any:
    """The text-only class, around the module's own layers."""
    with torch.device("meta"):
        view = AutoModelForCausalLM.from_config(copy.deepcopy(module.config))
    view.model, view.lm_head = decoder(module), module.get_output_embeddings()
    return view


def _ignore_what_is_handled() -> None:
    warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft then sets for itself
    warnings.filterwarnings("ignore", ".*tie_word_embeddings=True")  # a merge unties them
