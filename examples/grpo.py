"""GRPO in a loop of your own. The model learns to answer a customer's message with just its order number.

python examples/grpo.py [MODEL] [STEPS]
"""

import random
import sys
from difflib import SequenceMatcher
from statistics import mean, stdev

import tidemill

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if sys.argv[2:] else 20
GROUP_SIZE, ROLLOUT, TRAIN = 8, {"max_new_tokens": 12}, {"learning_rate": 2e-5}
MESSAGES = ["Where is order {}?", "Please cancel order {}.", "Parcel {} came broken.", "I want to return {} today."]


def task(message):
    number = str(random.randrange(1000, 10_000))
    system = {"role": "system", "content": "Repeat the order number in the customer's message."}
    return {"prompt": [system, {"role": "user", "content": message.format(number)}], "answer": number}


def reward(response, answer):
    return SequenceMatcher(None, response.strip(), answer).ratio()


random.seed(0)
policy = tidemill.Policy(MODEL, rollout=ROLLOUT, train=TRAIN)
for step in range(1, STEPS + 1):
    tasks = [task(message) for message in MESSAGES]
    experiences = policy.sample(tasks, n=GROUP_SIZE)
    rewards = [reward(each.response_text, tasks[i // GROUP_SIZE]["answer"]) for i, each in enumerate(experiences)]
    groups = [rewards[start : start + GROUP_SIZE] for start in range(0, len(rewards), GROUP_SIZE)]
    advantages = [(each - mean(group)) / (stdev(group) + 1e-4) for group in groups for each in group]

    policy.forward_backward(experiences, advantages, loss="grpo")
    norm = policy.optim_step()["grad_norm"]
    print(f"step {step:2}  reward {mean(rewards):.2f}  gradient {norm:5.2f}  {experiences[0].response_text!r}")
print("Saved to", policy.save("runs/grpo-example"))
