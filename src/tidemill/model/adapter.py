"""LoRA, through peft. Its layers take the place of the model's own, so engine and trainer run them unchanged.

peft is imported only by a run that uses it, since that takes seconds.
"""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tidemill.core.errors import InputError, first_line, listing, quote
from tidemill.model.config import LoraConfig


class Adapter:
    """A LoRA adapter that has been added to a module."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def disabled(self) -> AbstractContextManager[None]:
        """Within the block, the model computes as its base model."""
        return self._wrapped.disable_adapter()

    def save(self, folder: Path, weights: Mapping[str, Tensor], base: str) -> None:
        """`weights` are the adapter's, by their names in the module. `base` is a hub name or a folder."""
        self._wrapped.peft_config["default"].base_model_name_or_path = base
        state = {f"base_model.model.{name}": weight.detach() for name, weight in weights.items()}
        # Left to decide about the embeddings, peft would ask the hub.
        self._wrapped.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card


def add_adapter(module: Any, config: LoraConfig) -> Adapter | None:
    """Add an adapter in place, and freeze all other weights. It is seeded, and starts as no change to the model."""
    if not config.rank:
        return None
    import peft

    check_targets(module, config.targets)
    targets = config.targets or "all-linear"
    options = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets, task_type="CAUSAL_LM")  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft then sets for itself
        torch.default_generator.manual_seed(0)
        try:
            return Adapter(peft.get_peft_model(module, options))
        except (ValueError, TypeError) as error:
            raise InputError(f"model.lora: peft can't adapt this model: {first_line(error)}") from None


def merged(module: Any, adapter: Path) -> Any:
    """The module with a saved adapter added into its own weights."""
    import peft

    return peft.PeftModel.from_pretrained(module, adapter).merge_and_unload().requires_grad_()


def check_targets(module: nn.Module, targets: list[str]) -> None:
    """Check that every target exists. peft requires only one of them to."""
    layers = [name for name, layer in module.named_modules() if getattr(getattr(layer, "weight", None), "ndim", 0) == 2]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = listing(sorted({name.rpartition(".")[2] for name in layers}))
            raise InputError(f"model.lora.targets: the model has no layer {quote(target)}. It has {known}.")
