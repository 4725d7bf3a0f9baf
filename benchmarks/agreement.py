"""The same batch through Tidemill and TRL, for each method that both have: how far apart are the gradients?

    make bench-env
    .venv/bin/python benchmarks/agreement.py [--cases grpo gspo ...] [--json]

TRL samples the batch, and each side works out its own advantages and loss from the token ids and the rewards. The
weights are perturbed before the sampling and again after it, so the KL is not 0 and some ratios are clipped. The figure
is the norm of the difference over the norm of TRL's gradient. The command fails if one is above 1e-4.
"""

import json
import os
import sys
import tempfile
import zlib
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from parts.harness import MODEL, PEER_PYTHON, Figures, new_parser, show

from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.model.language_model import load_model, load_module
from tidemill.model.source import find_model
from tidemill.trainer.algorithms import overlong_penalty
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.logprobs import sequence_logprobs
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

PROMPTS = ["Name a colour. One word.", "What is the capital of France?"]
REWARDS = [1.0, 0.0, 0.3, 0.0, 0.5, 2.0, -1.0, 0.5]
GROUP, LIMIT, TEMPERATURE, RANK, TOLERANCE = 4, 15, 0.8, 8, 1e-4

KL = {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": False}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # our options, and TRL's
    "grpo": ({}, {"loss_type": "grpo"}),
    "dr_grpo": ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "rloo": ({"algorithm": "rloo"}, {"beta": 0.0}),
    "dapo": ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        {"algorithm": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "kl": ({"kl_coefficient": 0.1}, KL),
    "lora_kl": ({"kl_coefficient": 0.1}, KL),
    "sft": ({"algorithm": "sft"}, {}),
}

Sequences = list[tuple[list[int], list[int]]]
"""Each prompt and completion."""


def trained(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = module.named_parameters()
    return {name.removeprefix("base_model.model."): each for name, each in named if each.requires_grad}


@torch.no_grad()
def perturb(module: torch.nn.Module, number: int) -> None:
    """By the same noise on both sides. The first call also gives both the same adapter."""
    for name, weight in trained(module).items():
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + number))
        if "lora_" in name:
            weight.mul_(number > 0).add_(noise, alpha=4e-3 if number else 1e-2)
        else:
            weight.add_(noise, alpha=2e-3)


def through_trl(case: str, folder: Path, scratch: str) -> tuple[Sequences, dict[str, torch.Tensor]]:
    import peft
    import trl
    from datasets import Dataset
    from trl.rewards import get_soft_overlong_punishment

    common = {"output_dir": scratch, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    common |= {"per_device_train_batch_size": len(REWARDS)}
    sampling = {"num_generations": GROUP, "max_completion_length": LIMIT, "temperature": TEMPERATURE}
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in PROMPTS for _ in range(GROUP)]
    kind, options = (trl.RLOOTrainer, trl.RLOOConfig) if case == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = kind(
        model=load_module(folder),
        reward_funcs=[lambda **_: REWARDS, *[get_soft_overlong_punishment(LIMIT, LIMIT // 5)] * (case == "dapo")],
        args=options(**common, **sampling, num_iterations=2, **CASES[case][1]),
        train_dataset=Dataset.from_list(rows),
        peft_config=adapter if case == "lora_kl" else None,
    )
    model, trainer.current_gradient_accumulation_steps = trainer.model.train(), 1
    perturb(model, 0)
    batch = trainer._generate_and_score_completions(rows)
    sides = [zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True) for part in ("prompt", "completion")]
    sequences = list(zip(*([ids[mask.bool()].tolist() for ids, mask in side] for side in sides), strict=True))
    perturb(model, 1)
    if case == "sft":
        rows = [{"input_ids": p + a, "completion_mask": [0] * len(p) + [1] * len(a)} for p, a in sequences]
        options = trl.SFTConfig(**common, completion_only_loss=True)
        trainer = trl.SFTTrainer(model=model, args=options, train_dataset=Dataset.from_list(rows))
        batch = trainer.data_collator(list(trainer.train_dataset))
    trainer.compute_loss(model, batch).backward()
    return sequences, {name: each.grad for name, each in trained(model).items()}


def through_tidemill(case: str, folder: Path, sequences: Sequences) -> tuple[Figures, dict[str, torch.Tensor]]:
    lora, config = LoraConfig(rank=RANK * (case == "lora_kl")), TrainerConfig(**CASES[case][0])
    model = load_model(folder, ModelConfig(name=MODEL, device="cpu", lora=lora))
    trainer, temperature = Trainer(model, config), 1.0 if case == "sft" else TEMPERATURE
    penalties = [overlong_penalty(len(completion), LIMIT, config.overlong_share) for _, completion in sequences]
    groups = (np.array(REWARDS) - penalties).reshape(-1, GROUP).tolist()
    advantages = [each for group in groups for each in trainer.algorithm.group_advantages(group)]
    samples = [
        Sample(np.array(p + a), np.arange(len(p), len(p + a)), temperature, np.zeros(0), advantages[number], number)
        for number, (p, a) in enumerate(sequences)
    ]
    for number, fields in enumerate([["reference_logprobs"], ["sampling_logprobs", "old_logprobs"]]):
        samples = [
            replace(each, **dict.fromkeys(fields, sequence_logprobs(model, [each])[0].numpy())) for each in samples
        ]
        perturb(model.module, number)
    (update,) = plan_updates(samples, config, LIMIT)
    return trainer.backward(samples, update), {name: each.grad for name, each in trained(model.module).items()}


def compare(case: str, folder: Path) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        sequences, theirs = through_trl(case, folder, scratch)
    metrics, ours = through_tidemill(case, folder, sequences)
    if ours.keys() != theirs.keys():
        sys.exit(f"{case}: the sides train different weights.")
    difference, norm = (
        float(torch.nn.utils.get_total_norm(each))
        for each in ([ours[name] - theirs[name] for name in ours], theirs.values())
    )
    seen = {name: metrics[name] for name in ("tokens", "clip_fraction", "kl") if name in metrics}
    return {"difference": difference / norm, "gradient_norm": norm} | seen


def main() -> None:
    parser = new_parser(__doc__, cases=CASES)
    arguments = parser.parse_args()
    if not find_spec("trl"):
        if not PEER_PYTHON.exists() or sys.executable == str(PEER_PYTHON):
            sys.exit("No result: run `make bench-env` first")
        os.execv(PEER_PYTHON, [PEER_PYTHON, *sys.argv])

    folder, results = find_model(MODEL, weights=True), {}
    for case in arguments.cases:
        results[case] = figures = compare(case, folder)
        show(case, figures, ".3g")
    if arguments.json:
        print(json.dumps(results))
    if differing := [case for case, figures in results.items() if not figures["difference"] <= TOLERANCE]:
        sys.exit(f"Further apart than {TOLERANCE:g}: {', '.join(differing)}")


if __name__ == "__main__":
    main()
