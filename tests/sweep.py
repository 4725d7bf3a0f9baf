"""What must hold for every architecture, checked on one checkpoint against plain transformers and peft."""

import json

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file

from tests import tiny
from tidemill.model.adapter import add_adapter
from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.model.language_model import LanguageModel, load_model
from tidemill.model.loading.pretrained import blank_module, load_module
from tidemill.model.loading.saving import save_merged, save_module
from tidemill.model.weights import Buckets, write_bucket
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer

_COMMON = [1, *np.random.default_rng(0).integers(3, 250, 29).tolist()]
# They share prefixes. One is longer than any window, and one outgrows it while it is answered.
PROMPTS = [_COMMON, [*_COMMON[:20], tiny.END, 7], _COMMON[:9]]
TOLERANCE = 2e-4


def plain(folder, like=None, dtype=torch.float32, kind=None):
    """As the class that the checkpoint `like` names."""
    (name,) = json.loads(((like or folder) / "config.json").read_text())["architectures"]
    module, report = (kind or getattr(transformers, name)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return module


def logprobs(module, sample):
    def forward(length):
        return module(input_ids=torch.from_numpy(sample.tokens)[None, :length], use_cache=False).logits[0].float()

    if "longrope" in str(getattr(module.config, "rope_parameters", "")):  # a pass depends on its length
        logits = torch.stack([forward(position)[-1] for position in sample.positions])
    else:
        logits = forward(-1)[sample.positions - 1]
    return logits.log_softmax(-1)[range(len(logits)), sample.tokens[sample.positions]]


def sampled(model):
    requests = [tiny.request(prompt, seed=seed, max_new_tokens=6) for seed, prompt in enumerate(PROMPTS)]
    return [
        Sample(
            np.array(each.tokens), np.arange(each.prompt_length, len(each.tokens)), 1.0, np.array(each.logprobs), 1, i
        )
        for i, each in enumerate(tiny.generate(tiny.engine(model), requests))
    ]


@torch.no_grad()
def gap(module, samples):
    return max(np.abs(logprobs(module, each).numpy() - each.sampling_logprobs).max() for each in samples)


def step(trainer, samples, learning_rate):
    assert trainer.step(samples, [{each.rollout: 1.0 for each in samples}], learning_rate)["grad_norm"] > 0


def trained(folder, lora=None, dtype="float32", learning_rate=1e-3, **options):
    """After a step, so that an adapter is no longer zero."""
    model = load_model(folder, ModelConfig(name=str(folder), device="cpu", dtype=dtype, lora=lora or LoraConfig()))
    trainer = Trainer(model, TrainerConfig(algorithm="sft", **options))
    step(trainer, sampled(model), learning_rate)
    return model, trainer


def assert_gradient_is_plain(trainer, reference, samples, prefix=""):
    trainer.backward(samples, {each.rollout: 1.0 for each in samples})
    (-sum(logprobs(reference, each).sum() for each in samples)).backward()
    expected = {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    floor = 1e-3 * max(each.norm() for each in expected.values())
    for name, gradient in expected.items():
        ours = trainer.optimizer.weights.get(name.removeprefix(prefix))
        ours = 0 if ours is None or ours.grad is None else ours.grad
        assert (ours - gradient).norm() <= 5 * TOLERANCE * max(gradient.norm(), floor), name


def assert_agree(trainer, samples, tolerance=TOLERANCE):
    for ours, each in zip(trainer.logprobs(samples)[0], samples, strict=True):
        assert np.abs(ours - each.sampling_logprobs).max() < tolerance


def replica_of(model, folder, lora=None):
    add_adapter(module := blank_module(folder, torch.device("cpu"), model.dtype), lora or LoraConfig())
    for index in range(len(buckets := Buckets(model.module))):
        write_bucket(module, buckets.read(index))
    return LanguageModel(module.requires_grad_(False), model.dtype)


def assert_same_model(saved, base):
    """The same config and the same weights by name, as a server expects of the base model's successor."""
    assert load_file(saved / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert plain(saved).config.to_dict() | {"_name_or_path": ""} == plain(base).config.to_dict() | {"_name_or_path": ""}


def check_full(base, out):
    model, trainer = trained(base, learning_rate=1e-4, activation_checkpointing=True)
    samples = sampled(model)
    assert_agree(trainer, samples)
    save_module(model.module, out, model.dtype, trainer.checkpoint_weights())
    assert_same_model(out, base)
    assert gap(plain(out, base), samples) < TOLERANCE < gap(plain(base), samples) / 10
    assert_gradient_is_plain(trainer, plain(out), samples)
    assert gap(plain(out), sampled(replica_of(model, base))) < TOLERANCE
    return model


def check_lora(base, out, targets=()):
    model, trainer = trained(base, lora := LoraConfig(rank=4, targets=list(targets)))
    samples = sampled(model)
    assert_agree(trainer, samples)
    model.adapter.save(out / "adapter", trainer.adapter_weights(), str(base))
    reference = peft.PeftModel.from_pretrained(plain(base), out / "adapter", is_trainable=True).eval()
    assert gap(reference, samples) < TOLERANCE
    assert gap(plain(base), samples) > 10 * TOLERANCE
    assert gap(plain(out / "adapter", base), samples) < TOLERANCE
    if type(reference.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and reference.config.sub_configs:
        auto = transformers.AutoModelForCausalLM
        assert gap(peft.PeftModel.from_pretrained(plain(base, kind=auto), out / "adapter"), samples) < TOLERANCE
        assert gap(plain(out / "adapter", base, kind=auto), samples) < TOLERANCE
    assert_gradient_is_plain(trainer, reference, samples, "base_model.model.")
    assert gap(reference, sampled(replica_of(model, base, lora))) < TOLERANCE
    assert gap(reference, sampled(LanguageModel(load_module(base, out / "adapter")))) < TOLERANCE
    save_merged(model.module, base, out / "adapter", out / "merged")
    assert gap(plain(out / "merged", base), samples) < TOLERANCE
    return model


def check_bfloat16(base, out):
    model, trainer = trained(base, dtype="bfloat16", learning_rate=1e-4)
    samples = sampled(model)
    assert (model.plain_reason is None) == (LanguageModel(load_module(base)).plain_reason is None)
    assert model.output_layer and replica_of(model, base).plain_reason == model.plain_reason
    assert model.has_exact_cache and trainer.logprob_gap(samples)["logprob_gap"] < 0.05
    save_module(model.module, out, model.dtype, trainer.checkpoint_weights())
    reloaded = plain(out, base, "auto")
    torch.testing.assert_close(
        dict(reloaded.named_parameters()), dict(model.module.named_parameters()), rtol=0, atol=0, check_dtype=False
    )
