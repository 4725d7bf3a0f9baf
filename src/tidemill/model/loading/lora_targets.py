"""The layers that get an adapter. Each must compute just what it would with the adapter merged into its weight."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from tidemill.core.errors import InputError, listing, quote
from tidemill.model.loading.architecture import decoder, text_model
from tidemill.model.loading.probes import all_logits, last_logits, probe_tokens
from tidemill.model.recurrent.interface import install_switches

_LAYERS = (nn.Linear, Conv1D, nn.Embedding)
# On these, peft refuses an adapter on `out_proj`, which Mamba's fused kernels bypass.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def check_targets(module: Any, targets: list[str]) -> dict[str, list[str]]:
    """The layers that each target names, or else the weights of routers and fused experts. It needs no weights.

    Every target must exist, where peft requires only one of them to.
    """
    layers, weights, found = _layers(module), _other_weights(module), {}
    for target in targets:
        # A path may be one in the text model alone, without the vision model around it.
        for suffix in (target, target.removeprefix("model.")):
            if names := _ending_in(suffix, layers) or _ending_in(suffix, weights):
                found[suffix] = names
                break
        else:
            known = listing(sorted({name.rpartition(".")[2] for name in [*layers, *weights]}), limit=40)
            raise InputError(f"model.lora.targets: the model has no layer {quote(target)}. It has {known}.")
    return found


def peft_targets(module: Any, targets: list[str]) -> dict[str, Any]:
    """The options of peft's config that say where the adapter goes."""
    layers, weights, unfit = _layers(module), _other_weights(module), _unfit(module)
    found, parameters = check_targets(module, targets), []
    for target, names in found.items():
        if name := next((name for name in names if name in unfit), None):
            raise InputError(f"model.lora.targets: {name} can't take an adapter: {unfit[name]}. Leave {target} out.")
        if names[0] in weights:
            parameters.append(f"{target}.weight" if weights[names[0]].endswith(".weight") else target)
    suffixes = [target for target, names in found.items() if names[0] in layers]
    chosen = {name for target in suffixes for name in found[target]}
    if not targets:
        head = module.get_output_embeddings()
        linear = {name for name, each in layers.items() if each is not head and not isinstance(each, nn.Embedding)}
        chosen, suffixes = linear - set(unfit), sorted({name.rpartition(".")[2] for name in linear})

    # Names are given from within the text model, so that they hold with and without a vision model around it.
    everything = dict(module.named_modules())
    inner = module if "" in text_model(module) else decoder(module)
    prefix = next(name and f"{name}." for name, each in everything.items() if each is inner)
    excluded = {name for suffix in suffixes for name in _ending_in(suffix, everything)} - chosen
    is_all_linear = not targets and not prefix  # which peft extends to the experts and routers of some families
    if is_all_linear:
        excluded &= set(layers)
    return {
        "target_modules": "all-linear" if is_all_linear else suffixes,
        "target_parameters": parameters or None,
        "exclude_modules": sorted(name.removeprefix(prefix) for name in excluded) or None,
    }


def adapter_shapes(module: Any, targets: list[str]) -> list[torch.Size]:
    """Of the weights that would get an adapter, with the few that can't take one. It needs no weights."""
    layers, weights = _layers(module), _other_weights(module)
    if targets:
        names = {name for found in check_targets(module, targets).values() for name in found}
        return [module.get_parameter(weights.get(name, f"{name}.weight")).shape for name in names]
    head = module.get_output_embeddings()
    shapes = [each.weight.shape for each in layers.values() if each is not head and not isinstance(each, nn.Embedding)]
    # peft adds the experts of the families whose checkpoints have a linear layer for each.
    has_linear_experts = "" in text_model(module) and any(
        "experts.*." in str(each.source_patterns) for each in get_model_conversion_mapping(module)
    )
    added = [*weights.values(), *_ending_in("gate_up_proj", weights.values())]  # which is two layers in one
    return shapes + [module.get_parameter(name).shape for name in added if has_linear_experts]


def _ending_in(suffix: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{suffix}")]


def _text_modules(module: Any) -> dict[str, Any]:
    prefixes = tuple(text_model(module))
    return {name: each for name, each in module.named_modules() if name and f"{name}.".startswith(prefixes)}


def _layers(module: Any) -> dict[str, Any]:
    return {name: each for name, each in _text_modules(module).items() if isinstance(each, _LAYERS)}


def _other_weights(module: Any) -> dict[str, str]:
    """The full names of routers' and fused experts' weights, by the names that a target gives them."""
    return {
        f"{owner}.{name}".removesuffix(".weight"): f"{owner}.{name}"
        for owner, each in _text_modules(module).items()
        if not isinstance(each, (*_LAYERS, nn.Conv1d))
        for name, weight in each.named_parameters(recurse=False)
        if (weight.ndim == 3 and "Expert" in type(each).__name__) or (weight.ndim, name) == (2, "weight")
    }


def _unfit(module: Any) -> dict[str, str]:
    """Why each layer or weight that can't take an adapter can't."""
    layers = _layers(module)
    weights = {name: f"{name}.weight" for name in layers} | _other_weights(module)
    install_switches(module)  # for the probe, which is in float32
    bypassed = read_from_outside(module, weights.values())
    unfit = {name: "the model reads its weight directly" for name, full in weights.items() if full in bypassed}
    if module.config.model_type in _MAMBA_TYPES:
        unfit |= dict.fromkeys(_ending_in("out_proj", layers), "Mamba's kernels read its weight directly")
    unfit |= dict.fromkeys(_renamed_by_peft(module, weights), "peft would not find it when it loads the adapter")
    return unfit | {name: "it does more than apply its weight" for name, each in layers.items() if not _is_plain(each)}


def _renamed_by_peft(module: Any, weights: Mapping[str, str]) -> list[str]:
    """peft converts an adapter's names as it would an old checkpoint's, which spoils a few that were right."""
    from peft import LoraConfig
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers as convert

    saved = {name: f"base_model.model.{full.rpartition('.')[0]}.lora_A.weight" for name, full in weights.items()}
    loaded = convert(module, LoraConfig(), dict.fromkeys(saved.values(), torch.zeros(1, 1)))
    return [name for name, key in saved.items() if key not in loaded]


@torch.no_grad()
def _is_plain(layer: Any) -> bool:
    if type(layer) in _LAYERS:
        return True
    weight = layer.weight
    if isinstance(layer, nn.Embedding):
        input = torch.arange(len(weight), device=weight.device)[None, -8:]
        expected = weight[input] * getattr(layer, "embed_scale", 1)  # which peft applies too
    else:
        input = torch.arange(weight.shape[1], device=weight.device).sin()[None, None]
        expected = F.linear(input, weight, layer.bias)
    try:
        output = layer(input)
        return bool(output.shape == expected.shape and torch.allclose(output, expected, atol=1e-4))
    except Exception:  # it takes or gives something else
        return False


class _Watch(TorchFunctionMode):
    """Calls `seen` with each argument of each operation that gives a tensor."""

    def __init__(self, seen: Callable[[Tensor], None]) -> None:
        self._seen = seen

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            for argument in (*args, *(kwargs or {}).values()):
                for each in argument if isinstance(argument, list | tuple) else [argument]:
                    if isinstance(each, nn.Parameter):
                        self._seen(each)
        return result


def read_from_outside(module: Any, names: Iterable[str]) -> set[str]:
    """Those of these weights that the model computes with while their own layer is not being called."""
    owners: dict[Tensor, dict[nn.Module, str]] = {}  # a tied weight has two
    for name in names:
        owners.setdefault(module.get_parameter(name), {})[module.get_submodule(name.rpartition(".")[0])] = name
    running: list[nn.Module] = []
    found: set[str] = set()

    def seen(weight: Tensor) -> None:
        if weight in owners and not any(owner in running for owner in owners[weight]):
            found.update(owners[weight].values())

    with ExitStack() as stack:
        for owner in {owner for each in owners.values() for owner in each}:
            stack.enter_context(owner.register_forward_pre_hook(lambda layer, _: running.append(layer)))
            stack.enter_context(owner.register_forward_hook(lambda layer, *_: running.remove(layer), always_call=True))
        tokens = probe_tokens(module)
        with _Watch(seen), suppress(Exception):  # a model that fails here is refused later, or does without its cache
            all_logits(module, tokens)
            last_logits(module, tokens[-1:], last_logits(module, tokens[:-1], {})[1])
    return found
