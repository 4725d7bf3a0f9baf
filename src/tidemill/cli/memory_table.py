"""An estimate of a run's memory as lines of text: a row for each part, and a column for each process and place."""

from collections.abc import Iterator

from tidemill.run.memory.estimate import CACHE, GB, Estimate
from tidemill.run.memory.job import Job

_ORDER = ["weights", "gradients", "optimiser", "reference model", "activations", "buffers", CACHE]


def memory_lines(job: Job, found: Estimate) -> Iterator[str]:
    columns = [
        (process, place, parts)
        for process in found.processes
        for place, parts in (("GPU", process.device), ("host", process.host))
        if parts
    ]
    present = {part for _, _, parts in columns for part, amount in parts.items() if amount}
    names = [*(part for part in _ORDER if part in present), *sorted(present - {*_ORDER, "runtime"}), "runtime"]
    rows = [
        ["", *(each.name + (f" x {each.count}" if each.count > 1 else "") for each, _, _ in columns)],
        ["", *(place for _, place, _ in columns)],
        *([name, *(f"{parts[name] / GB:.2f}" if parts.get(name) else "" for _, _, parts in columns)] for name in names),
        ["peak", *(f"{process.peak(parts) / GB:.2f}" for process, _, parts in columns)],
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"Memory of each process in GB, for sequences of up to {job.sequence_tokens:,} tokens:"
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
    trainer = found.processes[0]
    if CACHE in trainer.device | trainer.host:
        yield "The trainer's KV cache takes turns with its gradients, activations and buffers."
    if any(process.device.get(CACHE, 0) > process.least_cache > 0 for process in found.processes):
        yield "A KV cache on a GPU takes what is free, and can do with less."
    if job.has_episodes and not job.config.model.context_length:
        yield "If episodes can be longer than that, set model.context_length to the longest."
