"""Which of transformers' classes a checkpoint is loaded as, which part of it is trained, and what is refused.

It is the class that the checkpoint names, since that is what a server loads. So a text model inside a vision one keeps
its towers, which are frozen.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from tidemill.core.errors import InputError, quote

_CAUSAL: Any = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
_DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def read_config(folder: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def check_loadable(folder: Path) -> None:
    """Refuse all that the config alone shows can't be loaded."""
    class_name(config := read_config(folder))
    dequantiser_name(config)


def class_name(config: Any) -> str:
    """The class to load. It refuses what the config shows to be no causal language model."""
    refusal = f"model.name: a {quote(config.model_type)} model is not a causal language model"
    classes = [names[config.model_type] for names in (_CAUSAL, _MULTIMODAL) if config.model_type in names]
    if not classes or config.is_encoder_decoder:
        raise InputError(f"{refusal}.")
    text = config.get_text_config()
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or getattr(text, "is_causal", None) is False or "diffusion" in config.model_type:
        raise InputError(f"{refusal} with this config, since its tokens attend to later ones.")
    if config.model_type == "rwkv":
        raise InputError('model.name: an "rwkv" model changes its own weights as it runs, so it can\'t be trained.')

    name = next(iter(config.architectures or []), classes[0])
    if named := [each for each in classes if each.casefold() == name.casefold()]:
        return named[0]
    if getattr(config, "auto_map", None) and name not in dir(transformers):
        raise InputError(f"model.name: {name} is the model's own code, which is never run. Take a built-in class.")
    if not name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")):
        raise InputError(f"model.name: {name} is not a causal language model. Take a {classes[0]}.")
    return classes[0]


def as_taken_by(kind: Any, config: Any) -> Any:
    """A text-only class takes the text model's config."""
    return config.get_text_config() if kind.config_class is config.sub_configs.get("text_config") else config


def dequantiser_name(config: Any) -> str | None:
    """For a quantised checkpoint, the class of the config with which transformers unpacks its weights."""
    stated = getattr(config, "quantization_config", getattr(config.get_text_config(), "quantization_config", None))
    if not stated:
        return None
    method = stated.get("quant_method", "an unnamed method")
    if method not in _DEQUANTISERS:
        raise InputError(f"model.name: its weights are quantised with {method}. Take the model's unquantised weights.")
    return _DEQUANTISERS[method]


def text_model(module: Any) -> dict[str, Any]:
    """The parts that text goes through, by their names in the module, each with a dot at its end."""
    if module.config.get_text_config() is module.config:
        return {"": module}
    parts = [module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()]
    return {f"{name}.": each for name, each in module.named_modules() if name and each in parts} or {"": module}


def decoder(module: Any) -> Any:
    """A vision model's text model, without the output layer."""
    return getattr(module.get_decoder(), "model", module.get_decoder())


def has_text_only_class(module: Any) -> bool:
    """Whether `AutoModelForCausalLM` loads this vision model as another class, which has no towers."""
    return not issubclass(type(module), getattr(transformers, _CAUSAL.get(module.config.model_type, "PreTrainedModel")))


def text_only_names(module: Any, names: Iterable[str]) -> dict[str, str]:
    """What that class calls each of these weights."""
    parts = (
        {decoder(module): "model.", module.get_output_embeddings(): "lm_head."} if has_text_only_class(module) else {}
    )
    prefixes = {f"{name}.": parts[each] for name, each in module.named_modules() if each in parts}
    return {
        name: next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)
        for name in names
    }


def set_untied(module: Any) -> None:
    """Have the config say that the output layer has a weight of its own, or a loader would tie it again."""
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
