"""The `README.md` of an exported model. It has only what the run has measured, and no path of this machine."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from tidemill.core.numbers import decimal_text, mean
from tidemill.run.evaluation.accuracy import compare
from tidemill.run.folder.manifest import FROM_PYTHON
from tidemill.run.folder.weights import RunWeights
from tidemill.run.result import held_out_completions

Table = Mapping[str, Any]


def model_card(weights: RunWeights, title: str, form: str, *, is_adapter: bool, lists_tools: bool) -> str:
    """`form` is a sentence on what the folder holds. `lists_tools` is whether its chat template does."""
    config = weights.manifest["config"]
    base, algorithm = config["model"]["name"], config["train"]["algorithm"]
    header = ModelCardData(
        base_model=None if Path(base).is_absolute() else base,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["tidemill", algorithm],
    )
    steps = f"{weights.step:,} step{'s' * (weights.step > 1)}"
    about = f"{_code(_short(base))}, trained with Tidemill by {_code(algorithm)} for {steps}. {form}"
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_code(title)}", about, "The base model's licence applies."]
    parts += ["## Results", *_results(weights), "## Training", _table(["Setting", "Value"], [*_settings(config)])]
    prompts = [*_prompts(config, lists_tools)]
    return "\n\n".join([*parts, *(["## Prompts", *prompts] if prompts else [])]) + "\n"


def _results(weights: RunWeights) -> Iterator[str]:
    run, step, config = weights.run, weights.step, weights.manifest["config"]
    lines = {line["step"]: line for line in run.metrics.read()}
    rows = [row for label, source in _sources(config).items() if (row := _result_row(weights, label, source))]
    if rows:
        headings = ["Held-out tasks", "Scored", "Reward before", "After", "Difference (95% interval)", "Won", "Lost"]
        yield _table(headings, rows)
        method = "The run measured these on one greedy rollout of each task, with its weights before any rounding."
        if config["train"]["algorithm"] == "sft":
            method += " Where it had no reward, that is the mean log-probability of the held-out completion's tokens."
        yield method
        if step == run.best_step():
            yield "This step was chosen by its reward on these same tasks, so its figure is an optimistic one."
    elif lines.get(step, {}).get("eval/kl") is None:
        yield f"The run has no held-out reward for step {step}."
    if None not in (kl := [lines.get(each, {}).get("eval/kl") for each in (0, step)]):
        yield f"The held-out reverse KL to the teacher was {kl[0]:.3f} a token before, and {kl[1]:.3f} after."
    if step > 1 and None not in (rewards := [lines.get(each, {}).get("reward/mean") for each in (1, step)]):
        yield f"The training batch's mean reward was {rewards[0]:.3f} at step 1, and {rewards[1]:.3f} at step {step}."
    if changed := weights.manifest.get("code_changed_at"):
        yield f"The code of the reward or the workflow was changed at step {changed}, so later rewards may not compare."
    for leak in weights.manifest.get("held_out_in_training", []):
        yield f"{leak['rows']:,} of {leak['of']:,} held-out tasks were also trained on."


def _result_row(weights: RunWeights, label: str, source: Table) -> list[str] | None:
    evaluations = [held_out_completions(weights.run, step, label) for step in (0, weights.step)]
    before, after = ({row: [reward] for row, (_, reward) in each.items() if reward is not None} for each in evaluations)
    if not (paired := compare(before, after)):
        return None
    rows, (difference, low, high) = [*paired.won, *paired.lost, *paired.tied], paired.difference
    means = [decimal_text(mean(each[row][0] for row in rows), 3) for each in (before, after)]
    scored = f"{len(rows):,} of {max(map(len, evaluations)):,}"
    interval = f"{difference:+.3f} ({low:+.3f} to {high:+.3f})"
    return [
        _code(label or _short(source["data"]["eval"])),
        scored,
        *means,
        interval,
        str(len(paired.won)),
        str(len(paired.lost)),
    ]


def _settings(config: Table) -> Iterator[list[str]]:
    train, lora = config["train"], config["model"].get("lora", {})
    values = {f"train.{key}": train.get(key) for key in ("algorithm", "advantage", "loss", "learning_rate", "schedule")}
    values |= {f"train.{key}": train.get(key) for key in ("kl_coefficient", "tasks_per_step", "seed")}
    values |= {f"rollout.{key}": config["rollout"][key] for key in ("group_size", "max_new_tokens", "temperature")}
    values |= {f"model.lora.{key}": lora[key] for key in ("rank", "alpha") if lora.get("rank")}
    values |= {f"teacher.{key}": config.get("teacher", {}).get(key) for key in ("name", "context")}
    for label, source in _sources(config).items():
        own = {"data.train": source["data"]["train"], "reward.name": source["reward"]["name"]}
        own |= {f"reward.parts.{name}": part["name"] for name, part in source["reward"].get("parts", {}).items()}
        own |= {f"workflow.{key}": source.get("workflow", {}).get(key) for key in ("name", "environment", "agent")}
        own["workflow.tools"] = ", ".join(map(_short, source.get("workflow", {}).get("tools", []))) or None
        values |= {f"{label and f'mixture.{label}.'}{key}": value for key, value in own.items()}
    return ([_code(key), _code(_short(value))] for key, value in values.items() if value is not None)


def _prompts(config: Table, lists_tools: bool) -> Iterator[str]:
    workflows = [source.get("workflow", {}) for source in _sources(config).values()]
    may_offer_tools = ("tools", "mcp_servers", "environment", "agent", "command")
    if not lists_tools and any(each.get(key) for each in workflows for key in may_offer_tools):
        yield (
            "The chat template leaves out `tools`, so in training any tools were described in the first message. "
            "Do the same to use them: `tidemill try` prints such a prompt."
        )
    for label, source in _sources(config).items():
        data, whose = source["data"], f"Every prompt of {_code(label)}" if label else "Every prompt"
        if data.get("apply_chat_template") is False:
            yield f"{whose} was raw text, with no chat template."
        for key, use in (("chat_template_kwargs", "gave the chat template"), ("messages", "began with")):
            if data.get(key):  # as an indented block, which no text can close
                text = json.dumps(data[key], indent=2, ensure_ascii=False).replace("\n", "\n    ")
                yield f"{whose} {use}:\n\n    {text}"


def _sources(config: Table) -> Mapping[str, Table]:
    return config.get("mixture") or {"": config}


def _short(value: Any) -> str:
    text = str(value)
    return "from Python" if text == FROM_PYTHON else Path(text).name if Path(text).is_absolute() else text


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])
