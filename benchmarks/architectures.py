"""A GRPO step of each family of models against that of a Llama of the same size, in float32 on the CPU.

    .venv/bin/python benchmarks/architectures.py [--cases qwen3.5 lfm2] [--runs 3] [--width 512] [--tokens 128] [--json]

The weights are random, so every answer has its full length: 2 prompts of 44 tokens, with 8 answers each. Each run is a
fresh process with the engine and the trainer, and no Ray: a short step to warm up, then the timed one. The models
alternate, and the figure is the median over the runs. The peer is the Llama, so a ratio of 0.5 is twice its time.

Sizes count all the parameters. A mixture of experts uses 4 of its 32 for a token, so it has less to compute.
"""

import json
import os

from parts.harness import KEEP_PAGES, Figures, comparison, measure_part, medians, new_parser, require, show

FAMILIES = {
    "qwen3.5": "qwen3_5_text",
    "qwen3-next": "qwen3_next",
    "kimi-linear": "kimi_linear",
    "lfm2": "lfm2",
    "gpt-oss": "gpt_oss",
    "deepseek-v3": "deepseek_v3",
    "granite-4": "granitemoehybrid",
    "jamba": "jamba",
}
PEER = "llama"


def run(name: str, width: int, tokens: int) -> Figures:
    job = json.dumps({"family": FAMILIES.get(name, name), "width": width, "tokens": tokens})
    figures, memory = measure_part("parts.architectures.side", job, env={"GLIBC_TUNABLES": KEEP_PAGES, **os.environ})
    require(figures["logprob_gap"] < 1e-3, f"{name}: the sampler and the trainer disagree")
    require(0 < figures["grad_norm"] < 1e6, f"{name}: no gradient")
    show(name, figures | memory)
    return figures | memory


def main() -> None:
    parser = new_parser(__doc__, cases=FAMILIES, runs=3)
    parser.add_argument("--width", type=int, default=512, choices=[256, 512, 1024, 2048], help="the hidden size")
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    arguments = parser.parse_args()

    measured: dict[str, list[Figures]] = {name: [] for name in [PEER, *arguments.cases]}
    for _ in range(arguments.runs):
        for name, own in measured.items():
            own.append(run(name, arguments.width, arguments.tokens))

    peer, results = medians(measured.pop(PEER)), {}
    for name, own in measured.items():
        ours = medians(own)
        require(ours["response_tokens"] == peer["response_tokens"], f"{name} trained other tokens")
        require(abs(ours["parameters"] / peer["parameters"] - 1) < 0.05, f"{name} has another size")
        memory = {"ours_peak_gb": ours["peak_gb"], "peer_peak_gb": peer["peak_gb"]}
        results[name] = comparison(ours["seconds"], peer["seconds"]) | memory
        print(
            f"{name}: {ours['seconds']:.2f} s, of which {ours['seconds_sampling']:.2f} s sampling: "
            f"{ours['seconds'] / peer['seconds']:.2f} times the Llama's. "
            f"Its peak memory is {ours['peak_gb']:.2f} GB, and the Llama's {peer['peak_gb']:.2f} GB"
        )
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
