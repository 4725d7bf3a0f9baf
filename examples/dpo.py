"""DPO with a LoRA adapter. From pairs of answers, the model learns to prefer the one that is just the number.

python examples/dpo.py [MODEL] [STEPS]
"""

import random
import sys

import torch

import tidemill

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if sys.argv[2:] else 20
BETA, QUESTION = 0.1, "My parcel {} has not arrived. What is its number?"


def pair(number):
    """The chosen answer, and then the rejected one."""
    replies = [f"{number}", f"The number of your parcel is {number}."]
    return [policy.demonstration(QUESTION.format(number), reply) for reply in replies]


def dpo(experiences, logprobs):
    reference = policy.logprobs(experiences, reference=True)
    ratios = torch.stack([(new - old).sum() for new, old in zip(logprobs, reference, strict=True)])
    margins = BETA * (ratios[0::2] - ratios[1::2])
    return -torch.nn.functional.logsigmoid(margins).mean(), {"margin": margins.mean()}


random.seed(0)
policy = tidemill.Policy(MODEL, lora={"rank": 16}, train={"learning_rate": 1e-4})
for step in range(1, STEPS + 1):
    experiences = [each for _ in range(4) for each in pair(random.randrange(1000, 10_000))]
    metrics = policy.forward_backward(experiences, loss=dpo)
    policy.optim_step()

    (answer,) = policy.sample(QUESTION.format(4304), temperature=0, max_new_tokens=16)
    print(f"step {step:2}  loss {metrics['loss']:.3f}  margin {metrics['margin']:.2f}  {answer.response_text!r}")
print("Saved to", policy.save("runs/dpo-example"))
