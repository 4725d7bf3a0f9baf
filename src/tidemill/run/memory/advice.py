"""The smallest changes to a config that make a run fit. No torch, and no I/O."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import combinations, product
from operator import or_
from typing import Any

from tidemill.run.config import OPTIONS
from tidemill.run.config.conflicts import conflicts
from tidemill.run.memory.estimate import GB, Estimate, estimate, gigabytes
from tidemill.run.memory.job import Job, Machine

Settings = dict[str, Any]
"""Values by config key."""

_SHORTEST_CONTEXT = 1024
_MOST_AT_ONCE, _MOST_SHOWN, _MOST_RANKS = 3, 5, 128
_EXCLUSIVE = [frozenset(["separate", "colocated"]), frozenset(["micro-batch", "context"])]
# Advice leaves some of a GPU free, since a card has a little less than it is sold with.
_FULLEST = 0.98
_MORE_GPUS = (1, 2, 4, 8, 16, 32, 64)
# After a run has failed although it was estimated to fit, a change must save at least this share.
_MARGIN = 0.15


def why_it_does_not_fit(job: Job, machine: Machine) -> str | None:
    """With the changes that would make it fit. None if it does."""
    if not (shortfall := estimate(job, machine).shortfall):
        return None
    reason = f"This run doesn't fit: {shortfall}."
    if changes := smallest_changes(job, machine):
        return "\n".join([f"{reason} Each of these would:", *_listed(job, machine, changes)])
    for other in (Machine(count, machine.gpu_bytes or 80 * GB) for count in _MORE_GPUS if count > machine.gpus):
        heading = f"{reason} No setting would be enough, but it fits {described(other)}"
        if not estimate(job, other).shortfall:
            return f"{heading}."
        if changes := smallest_changes(job, other):
            return "\n".join([f"{heading} with each of these:", *_listed(job, other, changes)])
    return f"{reason} Take a smaller model."


def ways_to_save(job: Job, machine: Machine, tokens: int = 0) -> str:
    """For a run that has run out of memory. `tokens` are those of its longest sequence, if that is known."""
    if tokens > job.sequence_tokens:
        job = changed(job, {"model.context_length": tokens, "rollout.max_new_tokens": tokens})
    now = estimate(job, machine)
    heading = f"It is estimated to need {gigabytes(_need(now))}"

    def is_enough(other: Estimate) -> bool:
        return _need(other) <= (1 - _MARGIN) * _need(now)

    if not (changes := smallest_changes(job, machine, is_enough)):
        return f"{heading}, and no setting would save much. See what else takes memory there, or take a smaller model."
    lines = [f"{heading}. Each of these would take less:", *_listed(job, machine, changes)]
    if fixed := sorted({key for each in changes for key in each if not OPTIONS[key].metadata["resumable"]}):
        lines.append(f"A change of {' or '.join(fixed)} needs a new run, in another folder.")
    return "\n".join(lines)


def smallest_changes(job: Job, machine: Machine, is_enough: Callable[[Estimate], bool] | None = None) -> list[Settings]:
    """Sets of changes of which no part would do, with the fewest first, and each taken no further than it must."""

    def will_do(settings: Settings) -> bool:
        found = estimate(other := changed(job, settings), roomy)
        return not found.shortfall and (not is_enough or is_enough(found)) and not any(conflicts(other.config))

    roomy = replace(machine, gpu_bytes=int(_FULLEST * machine.gpu_bytes))
    ways = {name: steps for name, steps in _ways(job, machine).items() if steps}
    found: dict[frozenset[str], Settings] = {}
    for count in range(1, _MOST_AT_ONCE + 1):
        for names in combinations(ways, count):
            if len(found) == _MOST_SHOWN or any(each <= {*names} for each in [*found, *_EXCLUSIVE]):
                continue
            tried = (reduce(or_, steps) for steps in product(*map(ways.__getitem__, names)))
            if settings := next(filter(will_do, tried), None):
                found[frozenset(names)] = settings
    return list(found.values())


def changed(job: Job, settings: Settings) -> Job:
    def with_value(section: Any, key: str, value: Any) -> Any:
        name, _, rest = key.partition(".")
        return replace(section, **{name: with_value(getattr(section, name), rest, value) if rest else value})

    config = job.config
    for key, value in settings.items():
        config = with_value(config, key, value)
    return replace(job, config=config)


def described(machine: Machine) -> str:
    return f"{machine.gpus} GPU{'s' * (machine.gpus > 1)} of {machine.gpu_bytes / GB:.3g} GB"


def _need(found: Estimate) -> int:
    return found.device_need or found.host_need


def _listed(job: Job, machine: Machine, changes: list[Settings]) -> Iterator[str]:
    for settings in changes:
        found = estimate(changed(job, settings), machine)
        needs = [f"{gigabytes(found.device_need)} on a GPU"] if machine.gpus else []
        needs.append(f"{gigabytes(found.host_need)} on the host")
        yield f"  {', '.join(f'{key} = {json.dumps(value)}' for key, value in settings.items())} ({', '.join(needs)})"


def _ways(job: Job, machine: Machine) -> dict[str, list[Settings]]:
    """Each way to take less memory, from its mildest step on. Those that change no result come first."""
    config, device = job.config, "cuda" if machine.gpus else "cpu"
    train, budget = config.train, config.train.micro_batch_tokens_on(device)
    placements = list(_placements(job, machine))
    shorter = [each for each in _halves(job.sequence_tokens) if each > job.prompt_tokens or job.has_episodes]
    is_float32 = config.model.dtype == "float32" or (config.model.dtype == "auto" and not machine.gpus)
    return {
        "checkpointing": [{"train.activation_checkpointing": True}] * (not train.checkpoints_on(device)),
        "micro-batch": [
            {"train.micro_batch_tokens": each} for each in _halves(budget) if 2 * each > job.sequence_tokens
        ],
        "offload": [{"train.offload": True}] * bool(machine.gpus and not train.offload),
        "separate": [each for each in placements if not each.get("engine.colocate", config.engine.colocate)],
        "colocated": [each for each in placements if each.get("engine.colocate", config.engine.colocate)],
        "lora": [{"model.lora.rank": 16}] * (not config.model.lora.rank),
        "context": [
            {"model.context_length": each} | ({"train.micro_batch_tokens": each} if each < budget else {})
            for each in shorter
        ],
        "bfloat16": [{"model.dtype": "bfloat16"}] * (is_float32 and machine.has_bfloat16),
    }


def _halves(tokens: int) -> Iterator[int]:
    """The powers of two below it, from the largest down."""
    return (2**power for power in range((tokens - 1).bit_length() - 1, 0, -1) if 2**power >= _SHORTEST_CONTEXT)


def _placements(job: Job, machine: Machine) -> Iterator[Settings]:
    """Other ways to divide the GPUs between ranks and engines, with the fewest ranks first."""
    config, engine = job.config, job.config.engine
    now: Settings = {"train.ranks": config.train.ranks, "engine.replicas": engine.replicas, "engine.gpus": engine.gpus}
    now |= {"engine.kind": engine.kind, "engine.colocate": engine.colocate}
    kind = "vllm" if engine.kind == "embedded" else engine.kind

    def options(ranks: int) -> Iterator[Settings]:
        if engine.urls or config.fleet.provider or (ranks == 1 and engine.kind == "embedded"):
            yield {"engine.replicas": 0}
        for each in (count for count in (1, 2, 4, 8) if count >= engine.gpus and not job.model.heads % count):
            own = {"engine.gpus": each, "engine.kind": kind if each > 1 else engine.kind}
            if replicas := min(engine.replicas or 1, (machine.gpus - ranks) // each):
                yield own | {"engine.replicas": replicas, "engine.colocate": False}
            if not ranks % each:
                yield own | {"engine.kind": kind, "engine.replicas": ranks // each, "engine.colocate": True}

    for ranks in (count for count in range(1, min(machine.gpus, _MOST_RANKS) + 1) if count <= 16 or not count % 8):
        for option in options(ranks):
            if changes := {key: value for key, value in ({"train.ranks": ranks} | option).items() if value != now[key]}:
                yield changes
