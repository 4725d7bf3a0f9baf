"""Merging a plain LoRA adapter into each weight as that is read, so that the model is never whole in float32."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from tidemill.model.adapter import load_adapter
from tidemill.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from tidemill.model.loading.lora_targets import read_from_outside
from tidemill.model.loading.placing import CPU, placeholder
from tidemill.model.loading.probes import stand_in_weights


class LowRankUpdates:
    def __init__(self, layers: dict[str, list[Any]]) -> None:
        """`layers` are peft's, by the name of the weight that they change."""
        self._layers = layers

    @torch.no_grad()
    def add_to(self, name: str, parameter: nn.Parameter) -> None:
        for layer in self._layers.get(name, []):
            parameter.data = layer.get_delta_weight("default").float().add_(parameter)

    def check(self, module: Any) -> None:
        """An adapter has no effect on a weight that the model reads from outside its layer, but a merge would."""
        with stand_in_weights(module):
            if read_from_outside(module, self._layers):
                raise ValueError("merging the adapter changes its logits")


def low_rank_updates(blank: Any, folder: Path) -> LowRankUpdates | None:
    """None if the adapter does anything else. `blank` is its base on the meta device, and is used up."""
    from peft.tuners.lora.layer import Linear, LoraLayer, ParamWrapper

    settings = read_json(folder / ADAPTER_CONFIG)
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as saved:
        is_low_rank = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in saved.offset_keys())
    changes_base = settings.get("init_lora_weights", True) not in (True, False, "gaussian")
    if not is_low_rank or settings.get("peft_type") != "LORA" or changes_base or settings.get("layer_replication"):
        return None

    names = {parameter: name for name, parameter in blank.named_parameters()}
    uses = Counter(parameter for _, parameter in blank.named_parameters(remove_duplicate=False))
    layers: dict[str, list[Any]] = {}
    for layer in load_adapter(blank, folder).modules():
        if type(layer) is ParamWrapper:
            weight = layer.get_param()
            # peft makes the update on that weight's device.
            layer.get_param = partial(placeholder, weight, CPU, torch.float32)  # type: ignore[method-assign]
        elif type(layer) is Linear and type(layer.base_layer) is nn.Linear:
            weight = layer.base_layer.weight
        elif isinstance(layer, LoraLayer):
            return None
        else:
            continue
        if layer.lora_variant or uses[weight] != 1:
            return None
        layers.setdefault(names[weight], []).append(layer)
    return LowRankUpdates(layers)
